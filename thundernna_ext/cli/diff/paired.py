"""Inference on the difference of two proportions that were measured on the same samples."""

import math
from statistics import NormalDist

from scipy.special import bdtr

from thundernna_ext.evaluation.report import Z_95

POWER = 0.8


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


def estimate_sample_count(change: float, discordance: float, level: float) -> int:
    """Return the samples with which a one-sided McNemar test at `level` has `POWER` to detect
    `change`, if the fraction `discordance` of the pairs differ.

    This is the normal approximation, with a continuity correction for the exact test. It errs high
    when few pairs differ.
    """
    z_level, z_power = (NormalDist().inv_cdf(p) for p in (1 - level, POWER))
    spread = z_level * math.sqrt(discordance) + z_power * math.sqrt(discordance - change**2)
    return math.ceil((spread / change) ** 2 + 2 / change)
