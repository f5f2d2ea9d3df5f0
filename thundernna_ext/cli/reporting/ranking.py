"""The classes that are measurably weaker under attack than the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.report import compute_wilson_interval

# With fewer images, a class's 95% interval spans more than half of the scale.
MIN_CLASS_SIZE = 10
# With enough images, even 99% is significantly below 100%, so the gap must be large too.
MAX_ACCURACY_RATIO = 0.9


class WeakClass(NamedTuple):
    name: str
    image_count: int
    clean_accuracy: float
    accuracy_range: tuple[float, float]
    other_accuracy: float  # Of the images of all other classes.


def list_weak_classes(
    labels: np.ndarray, verdicts: np.ndarray, names: Sequence[str]
) -> list[WeakClass]:
    """A class is weak if its 95% interval is below that of the other images and its accuracy is
    under MAX_ACCURACY_RATIO of theirs, even if its masked images are robust.

    `labels` and `verdicts` are [N]; the weakest come first."""
    sizes = np.bincount(labels)
    clean, low, high = (
        np.bincount(labels, verdicts >= minimum)
        for minimum in (Verdict.FOOLED, Verdict.ROBUST, Verdict.MASKED)
    )
    other_counts, other_sizes = low.sum() - low, (len(labels) - sizes).clip(1)
    others = other_counts / other_sizes
    classes = [
        WeakClass(names[k], size, clean[k] / size, (low[k] / size, high[k] / size), others[k])
        for k, size in enumerate(sizes.tolist())
        if size >= MIN_CLASS_SIZE
        and high[k] / size < MAX_ACCURACY_RATIO * others[k]
        and compute_wilson_interval(high[k], size)[1]
        < compute_wilson_interval(other_counts[k], int(other_sizes[k]))[0]
    ]
    return sorted(
        classes, key=lambda each: (each.accuracy_range, -each.clean_accuracy, -each.image_count)
    )
