"""Inference on a change in AP, which is no mean over images, by the grouped jackknife."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

GROUP_COUNT = 20
MIN_IMAGE_COUNT = 5  # With objects. Fewer can all agree by chance, which leaves no variance.


class Estimate(NamedTuple):
    change: float
    standard_error: float
    degrees_of_freedom: int

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%."""
        margin = float(stdtrit(self.degrees_of_freedom, 0.975)) * self.standard_error
        return max(self.change - margin, -1.0), min(self.change + margin, 1.0)

    @property
    def p_value(self) -> float:
        """Two-sided."""
        statistic = abs(self.change) / max(self.standard_error, 1e-9)
        return 2 * float(stdtr(self.degrees_of_freedom, -statistic))

    def compute_sample_factor(self, level: float, power: float) -> float:
        """By which to multiply the images, for a one-sided test to detect a change of this size."""
        quantiles = stdtrit(self.degrees_of_freedom, [1 - level, power])
        return float(quantiles.sum() * self.standard_error / self.change) ** 2


def estimate_change(
    compute_change: Callable[[np.ndarray], float], has_objects: np.ndarray
) -> Estimate:
    """`compute_change` takes ascending image indices. Each group of images is left out in turn."""
    indices = np.arange(len(has_objects))
    if has_objects.sum() < MIN_IMAGE_COUNT:
        return Estimate(compute_change(indices), math.inf, 1)
    # Random groups, since consecutive images may show one scene. Each gets its share of those
    # with objects, so that no sample is without one.
    order = np.lexsort((np.random.default_rng(0).random(len(indices)), has_objects))
    count = min(GROUP_COUNT, len(indices))
    changes = [compute_change(np.setdiff1d(indices, order[group::count])) for group in range(count)]
    return Estimate(compute_change(indices), math.sqrt((count - 1) * np.var(changes)), count - 1)
