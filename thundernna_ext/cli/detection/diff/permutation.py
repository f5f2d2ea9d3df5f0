"""A paired permutation test of a change, and the interval that inverts it.

If two models are equivalent, swapping their outputs on any images leaves the distribution of the
change as it is. That holds for AP with rare categories, which a resample of the images would drop.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

MIN_RESAMPLE_COUNT = 1024
TAIL_PROBABILITY = 0.025  # On each side of the interval.


class Estimate(NamedTuple):
    change: float
    subset_changes: np.ndarray  # Ascending: what the images of each nonempty swap estimate.

    @property
    def interval(self) -> tuple[float, float]:
        """At 95%. It excludes 0 exactly if a p-value is below `TAIL_PROBABILITY`."""
        values = np.concatenate([[-1], self.subset_changes.clip(-1, 1), [1]])
        index = math.ceil(TAIL_PROBABILITY * (len(values) - 1)) - 1
        return float(values[index]), float(values[-1 - index])

    def compute_p_value(self, sign: int) -> float:
        """One-sided: for a rise with `sign` 1, and for a fall with -1."""
        return (1 + int((sign * self.subset_changes <= 0).sum())) / (1 + len(self.subset_changes))

    def compute_sample_factor(self, level: float, power: float) -> float:
        """By which to multiply the images, for a one-sided test to detect a change of this size."""
        return float(ndtri([1 - level, power]).sum() * self.subset_changes.std() / self.change) ** 2


def compute_min_image_count(level: float) -> int:
    """The smallest p-value on n images is 2^-n, which must be below `level`."""
    return math.floor(-math.log2(level)) + 1


def create_swaps(priorities: np.ndarray, level: float) -> np.ndarray:
    """[R, N] booleans, the first row empty. The rows are closed under XOR, which makes the test
    exact, and they hold every subset of the log2(R) images of highest priority equally often."""
    bit_count = min(len(priorities), math.ceil(math.log2(max(MIN_RESAMPLE_COUNT, 8 / level))))
    rows, basis = np.arange(2**bit_count), 2 ** np.arange(bit_count)
    others = np.random.default_rng(0).permutation(np.setdiff1d(rows[1:], basis))
    masks = np.empty(len(priorities), int)
    masks[np.argsort(-priorities, stable=True)] = np.resize([*basis, *others], len(priorities))
    return np.bitwise_count(rows[:, None] & masks) % 2 == 1


def estimate_change(
    compute_changes: Callable[[np.ndarray], np.ndarray], priorities: np.ndarray, level: float
) -> Estimate:
    """`compute_changes` maps [R, N] booleans, which mark the swapped images, to R changes.
    `priorities` has a value for each image, which a swap must not change."""
    swaps = create_swaps(priorities, level)
    changes = compute_changes(swaps)
    # A swap reverses its images' contribution. Scaled to all images, that is the hypothetical
    # change at which this resample ties with the observed one. Rounding keeps exact ties.
    contributions = (changes[0] - changes[1:]).round(12) / 2
    return Estimate(float(changes[0]), np.sort(contributions / swaps[1:].mean(1)))
