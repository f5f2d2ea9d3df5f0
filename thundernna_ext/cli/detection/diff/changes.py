"""Compares two runs' detections on the same images, and decides whether AP fell."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from thundernna_ext.evaluation.budgets import format_budget
from thundernna_ext.evaluation.detection import compute_metrics

from ...diff.changes import SIGNIFICANCE_LEVEL
from ...diff.paired import POWER
from ...diff.regression import round_image_count
from ..matching import match_detections
from .permutation import Estimate, estimate_change
from .precision import PairedDetections
from .runs import Run


class Comparison:
    """At the budget `eps`, or None for the clean images. A masked image's objects count as missed,
    so that a model cannot pass by masking its gradient. A rise must also hold if the earlier
    run's masked images keep their detections. The ranges, the interval and the reported p-value
    cover either outcome."""

    def __init__(
        self, runs: Sequence[Run], objects: dict[str, np.ndarray], eps: float | None, level: float
    ) -> None:
        self.eps, self.name = eps, "clean" if eps is None else format_budget(eps)
        labels, min_score = list(objects.values()), runs[0].summary["settings"]["score_threshold"]
        old, new = (run.load_detections(eps, objects) for run in runs)

        def estimate(before: list[np.ndarray], after: list[np.ndarray]) -> Estimate:
            paired = PairedDetections(labels, before, after)
            return estimate_change(paired.compute_changes, paired.priorities, level)

        self.estimate = estimate(old[0], new[0])
        self.rise_estimates = [self.estimate, *(estimate(each, new[0]) for each in old[1:])]
        self.fall_estimates = [self.estimate, *(estimate(old[0], each) for each in new[1:])]
        self.aps = [[compute_metrics(labels, e).ap for e in each] for each in (old, new)]
        self.fall_p_value = self.estimate.compute_p_value(-1)
        self.rise_p_value = max(each.compute_p_value(1) for each in self.rise_estimates)
        self.found_counts = np.array(  # [2, N]
            [
                [
                    len(match_detections(*pair, min_score).found)
                    for pair in zip(labels, each, strict=True)
                ]
                for each in (old[0], new[0])
            ]
        )

    def summarize(self) -> dict[str, Any]:
        old, new = self.aps
        fall_p_value = max(each.compute_p_value(-1) for each in self.fall_estimates)
        p_value = min(1.0, 2 * fall_p_value, 2 * self.rise_p_value)
        low = min(each.interval[0] for each in self.rise_estimates)
        differences = self.found_counts[1] - self.found_counts[0]
        return {
            "name": self.name,
            **({} if self.eps is None else {"eps": self.eps}),
            **{"before": old[0], "after": new[0], "change": new[0] - old[0]},
            **{"before_range": [min(old), max(old)], "after_range": [min(new), max(new)]},
            "interval": (low, max(each.interval[1] for each in self.fall_estimates)),
            **{"p_value": p_value, "significant": p_value < SIGNIFICANCE_LEVEL},
            **{"gained": int((differences > 0).sum()), "lost": int((differences < 0).sum())},
        }


def assess_changes(
    comparisons: Sequence[Comparison], image_count: int, level: float
) -> dict[str, Any]:
    """A one-sided test at `level` on each comparison."""
    falls = [each for each in comparisons if each.estimate.change < 0]
    rises = [each for each in comparisons if each.estimate.change > 0]
    fell = [each.name for each in comparisons if each.fall_p_value < level]
    rose = [each.name for each in comparisons if each.rise_p_value < level]
    estimates: list[dict[str, Any]] = []
    for each in [] if fell else falls or ([] if rose else rises):
        count = image_count * each.estimate.compute_sample_factor(level, POWER)
        if image_count < count < math.inf:
            estimate = {"name": each.name, "change": each.estimate.change}
            estimates.append(estimate | {"images": round_image_count(count)})
    to_settle = min(estimates, key=lambda each: each["images"], default=None)
    return {"fell": fell, "rose": rose, "level": level, "to_settle": to_settle}
