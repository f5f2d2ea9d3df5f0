"""Compares two runs' detections on the same images, and decides whether AP fell."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from thundernna_ext.core.boxes import SCORE_COLUMN
from thundernna_ext.evaluation.budgets import format_budget
from thundernna_ext.evaluation.detection import compute_metrics

from ...diff.changes import SIGNIFICANCE_LEVEL
from ...diff.paired import POWER
from ...diff.regression import FALSE_ALARM_RATE, round_image_count
from ..matching import match_detections
from .jackknife import estimate_change
from .runs import Run


class Comparison:
    """At the budget `eps`, or None for the clean images. A masked image's objects count as missed,
    so that a model cannot pass by masking its gradient; the ranges cover either outcome."""

    def __init__(
        self, runs: Sequence[Run], objects: dict[str, np.ndarray], eps: float | None
    ) -> None:
        self.eps, self.name = eps, "clean" if eps is None else format_budget(eps)
        labels, min_score = list(objects.values()), runs[0].summary["settings"]["score_threshold"]
        old, new = (run.load_detections(eps, objects) for run in runs)

        def compute_change(indices: np.ndarray) -> float:
            subset, before, after = ([e[i] for i in indices] for e in (labels, old[0], new[0]))
            return compute_metrics(subset, after).ap - compute_metrics(subset, before).ap

        has_objects = np.array([(rows[:, SCORE_COLUMN] > 0).any() for rows in labels])
        self.estimate = estimate_change(compute_change, has_objects)
        self.ranges = [sorted(compute_metrics(labels, e).ap for e in each) for each in (old, new)]
        self.found_counts = np.array(  # [2, N]
            [
                [
                    len(match_detections(*pair, min_score).found)
                    for pair in zip(labels, each, strict=True)
                ]
                for each in (old[1], new[1])
            ]
        )

    def summarize(self) -> dict[str, Any]:
        (old_low, old_high), (new_low, new_high) = self.ranges
        least, most = (
            self.estimate._replace(change=e) for e in (new_low - old_high, new_high - old_low)
        )
        p_value = least.p_value if least.change > 0 else most.p_value if most.change < 0 else 1.0
        differences = self.found_counts[1] - self.found_counts[0]
        return {
            "name": self.name,
            **({} if self.eps is None else {"eps": self.eps}),
            **{"before": old_low, "after": new_low, "change": self.estimate.change},
            **{"before_range": self.ranges[0], "after_range": self.ranges[1]},
            "interval": (least.interval[0], most.interval[1]),
            **{"p_value": p_value, "significant": p_value < SIGNIFICANCE_LEVEL},
            **{"gained": int((differences > 0).sum()), "lost": int((differences < 0).sum())},
        }


def assess_changes(comparisons: Sequence[Comparison], image_count: int) -> dict[str, Any]:
    """A one-sided test on each comparison, with Bonferroni's correction for their number."""
    level = FALSE_ALARM_RATE / len(comparisons)
    falls = [each for each in comparisons if each.estimate.change < 0]
    rises = [each for each in comparisons if each.estimate.change > 0]
    fell = [each.name for each in falls if each.estimate.p_value < 2 * level]
    rose = [each.name for each in rises if each.summarize()["p_value"] < 2 * level]
    estimates: list[dict[str, Any]] = []
    for each in [] if fell else falls or ([] if rose else rises):
        count = image_count * each.estimate.compute_sample_factor(level, POWER)
        if image_count < count < math.inf:
            estimate = {"name": each.name, "change": each.estimate.change}
            estimates.append(estimate | {"images": round_image_count(count)})
    to_settle = min(estimates, key=lambda each: each["images"], default=None)
    return {"fell": fell, "rose": rose, "level": level, "to_settle": to_settle}
