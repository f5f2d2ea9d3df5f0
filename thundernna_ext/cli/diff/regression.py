"""Decides whether accuracy fell, and how many images an inconclusive comparison needs."""

import math
from typing import Any

from .paired import compute_mcnemar_p_value, estimate_sample_count

FALSE_ALARM_RATE = 0.05
DETECTABLE_CHANGE = 0.01  # Assumed when no accuracy changed.


def list_comparisons(summary: dict[str, Any]) -> list[dict[str, Any]]:
    return [summary["clean"], *summary["budgets"], *filter(None, [summary.get("worst_case")])]


def get_masked_fraction(comparison: dict[str, Any], run: str) -> float:
    """Return the width of the range that masked images leave in `run`: "before" or "after"."""
    low, high = comparison[f"{run}_range"]
    return high - low


def has_masked_images(comparison: dict[str, Any]) -> bool:
    return any(get_masked_fraction(comparison, run) for run in ("before", "after"))


def list_masked_falls(summary: dict[str, Any]) -> list[str]:
    """Return the names of the falls that are significant only because masked images count as not
    robust. A comparison's `p_value` allows for either verdict."""
    verdict = summary["verdict"]
    return [
        each["name"]
        for each in list_comparisons(summary)
        if each["name"] in verdict["fell"]
        and get_masked_fraction(each, "after")
        and each["p_value"] >= 2 * verdict["level"]
    ]


def is_masking_regression(summary: dict[str, Any]) -> bool:
    """Whether there is a regression, and every fall depends on masked images."""
    return 0 < len(summary["verdict"]["fell"]) == len(list_masked_falls(summary))


def assess_changes(summary: dict[str, Any]) -> dict[str, Any]:
    """Run a one-sided test on each comparison, with Bonferroni's correction for their number.

    A masked image counts as not robust in a fall, as under `--fail-under`, so that a model cannot
    pass by masking its gradient. A rise must hold whatever the masked images' true verdicts are.
    """
    comparisons = list_comparisons(summary)
    level = FALSE_ALARM_RATE / len(comparisons)
    falls = [each for each in comparisons if each["change"] < 0]
    rises = [each for each in comparisons if each["change"] > 0]
    fell = [e["name"] for e in falls if compute_mcnemar_p_value(e["gained"], e["lost"]) < 2 * level]
    rose = [each["name"] for each in rises if each["p_value"] < 2 * level]
    candidates = []
    # More images cannot show a change that masked images may account for.
    if not fell and (falls or rises):
        candidates = [
            each for each in falls if each["after_range"][1] < each["before_range"][0]
        ] + [each for each in rises if not rose and not get_masked_fraction(each, "before")]
    elif not fell and not any(map(has_masked_images, comparisons)):
        candidates = comparisons
    estimates = [_estimate_images(each, summary["samples"], level) for each in candidates]
    # Without a change, the count must suffice for every comparison.
    estimate = (min if falls or rises else max)(estimates, key=lambda e: e["images"], default=None)
    is_needed = estimate is not None and estimate["images"] > summary["samples"]
    return {
        "fell": fell,
        "rose": rose,
        "level": level,
        "to_settle": estimate if is_needed else None,
    }


def _estimate_images(comparison: dict[str, Any], sample_count: int, level: float) -> dict[str, Any]:
    change = comparison["change"] or -DETECTABLE_CHANGE
    discordance = max((comparison["gained"] + comparison["lost"]) / sample_count, abs(change))
    count = estimate_sample_count(abs(change), discordance, level)
    name = comparison["name"] if comparison["change"] else None
    return {"name": name, "change": change, "images": round_image_count(count)}


def round_image_count(count: float) -> int:
    unit = 10 ** max(len(str(math.ceil(count))) - 2, 0)  # Two significant digits.
    return math.ceil(count / unit) * unit
