"""Inference on the difference of two proportions that were measured on the same samples."""

import math

from scipy.special import bdtr

from thundernna_ext.evaluation.report import Z_95


def compute_mcnemar_p_value(gained: int, lost: int) -> float:
    """Return the two-sided exact p-value: a binomial test on the discordant pairs."""
    return min(1.0, 2 * float(bdtr(min(gained, lost), gained + lost, 0.5)))


def compute_tango_interval(gained: int, lost: int, sample_count: int) -> tuple[float, float]:
    """Return Tango's 95% score interval of (gained - lost) / sample_count.

    Unlike the Wald interval, it keeps its coverage when few pairs or none are discordant.
    """
    lower = _find_upper_limit(lost, gained, sample_count)
    return -lower, _find_upper_limit(gained, lost, sample_count)


def _find_upper_limit(gained: int, lost: int, sample_count: int) -> float:
    inside, outside = (gained - lost) / sample_count, 1.0
    for _ in range(60):
        difference = (inside + outside) / 2
        # The maximum-likelihood probability of a loss under this difference solves a quadratic.
        linear = (2 * sample_count - gained + lost) * difference - gained - lost
        discriminant = linear**2 + 8 * sample_count * lost * difference * (1 - difference)
        loss_probability = (math.sqrt(max(discriminant, 0)) - linear) / (4 * sample_count)
        variance = sample_count * (2 * loss_probability + difference * (1 - difference))
        if (gained - lost - sample_count * difference) ** 2 <= Z_95**2 * variance:
            inside = difference
        else:
            outside = difference
    return inside
