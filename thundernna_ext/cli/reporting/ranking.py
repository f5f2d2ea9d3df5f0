"""The classes that are measurably weaker under attack than the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.report import compute_wilson_interval

# With fewer images, a class's 95% interval spans more than half of the scale.
MIN_CLASS_SIZE = 10


class WeakClass(NamedTuple):
    name: str
    image_count: int
    clean_accuracy: float
    accuracy_range: tuple[float, float]
    other_accuracy: float  # Of the images of all other classes.


def list_weak_classes(
    labels: np.ndarray, verdicts: np.ndarray, names: Sequence[str]
) -> list[WeakClass]:
    """A class is weak if its whole 95% interval is below the accuracy of the other images, even
    if its masked images are robust. `labels` and `verdicts` are [N]; the weakest come first."""
    sizes = np.bincount(labels)
    clean, low, high = (
        np.bincount(labels, verdicts >= minimum)
        for minimum in (Verdict.FOOLED, Verdict.ROBUST, Verdict.MASKED)
    )
    others = (low.sum() - low) / (len(labels) - sizes).clip(1)
    classes = [
        WeakClass(names[k], size, clean[k] / size, (low[k] / size, high[k] / size), others[k])
        for k, size in enumerate(sizes.tolist())
        if size >= MIN_CLASS_SIZE and compute_wilson_interval(high[k], size)[1] < others[k]
    ]
    return sorted(
        classes, key=lambda each: (each.accuracy_range, -each.clean_accuracy, -each.image_count)
    )
