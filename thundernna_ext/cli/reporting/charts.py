"""The geometry of the charts, which chart.html draws as SVG.

Budgets lie on a linear axis. Measured points are markers with no line between them; only a curve
that is known at every budget is a line.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget

from .distances import Distances

LEFT, RIGHT, TOP, BOTTOM = 58, 378, 12, 222  # the plot area, in SVG units


class Axes:
    """They span the measured `budgets`, or else the `distances`, and the fractions from `y_min`."""

    area = LEFT, RIGHT, TOP, BOTTOM

    def __init__(
        self,
        budgets: Sequence[float],
        distances: Sequence[Distances] = (),
        norm: str = "linf",
        y_min: float = 0.0,
    ) -> None:
        self.is_continuous = bool(distances)
        if distances:
            budgets = [each.values[np.isfinite(each.values)].max(initial=0) for each in distances]
        in_levels = (
            THREAT_MODELS[norm].is_elementwise
            if distances
            else any("/" in format_budget(e) for e in budgets)
        )
        unit = 255 if in_levels else 1
        ticks = choose_ticks((max(budgets) or 1) * unit, THREAT_MODELS[norm].is_discrete)
        self.x_ticks = {  # The text of each tick, by budget.
            tick / unit: f"{tick:g}" + ("/255" if tick and in_levels else "") for tick in ticks
        }
        self.y_ticks = [1 - tick for tick in choose_ticks(max(1 - y_min, 0.05))]

    def scale_x(self, eps: Any) -> Any:
        return np.round(LEFT + (RIGHT - LEFT) * eps / max(self.x_ticks), 1)

    def scale_y(self, value: Any) -> Any:
        return np.round(TOP + (BOTTOM - TOP) * (1 - value) / (1 - self.y_ticks[-1]), 1)

    def trace_steps(self, distances: Distances) -> Iterator[str]:
        """Yield the SVG path of the accuracy, then of its upper bound if any image is masked."""
        verdicts = distances.verdicts
        drops = self.scale_x(distances.values[verdicts == Verdict.FOOLED])
        positions, drop_counts = np.unique(drops, return_counts=True)
        correct_count = (verdicts != Verdict.WRONG).sum()
        for count in sorted({correct_count - (verdicts == Verdict.MASKED).sum(), correct_count}):
            heights = self.scale_y((count - drop_counts.cumsum()) / len(verdicts))
            steps = "".join(f"H{x:g}V{y:g}" for x, y in zip(positions, heights, strict=True))
            yield f"M{LEFT} {self.scale_y(count / len(verdicts)):g}{steps}H{RIGHT}"


def choose_ticks(largest: float, is_discrete: bool = False) -> list[float]:
    """Return up to six evenly spaced round values from 0 to at least `largest`."""
    magnitude = 10 ** math.floor(math.log10(largest / 5))
    steps = (factor * magnitude for factor in (1, 2, 4, 5, 10))
    step = next(step for step in steps if largest / step - 1e-9 <= 5)
    step = max(step, 1) if is_discrete else step
    return [index * step for index in range(math.ceil(largest / step - 1e-9) + 1)]
