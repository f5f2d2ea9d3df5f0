"""The geometry of the charts, which chart.html draws as SVG.

Budgets lie on a linear axis. Measured points are markers with no line between them; only a curve
that is known at every budget is a line.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget

LEFT, RIGHT, TOP, BOTTOM = 58, 378, 12, 222  # the plot area, in SVG units


@dataclass(frozen=True)
class Point:
    eps: float
    value_range: Sequence[float]  # Its ends differ if some samples are masked.
    interval: Sequence[float] | None = None


@dataclass(frozen=True)
class Curve:
    name: str
    points: list[Point] = field(default_factory=list)
    distances: np.ndarray | None = None  # [N], for a continuous curve
    verdicts: np.ndarray | None = None  # [N], at an unlimited budget


def create_chart(
    curves: Sequence[Curve], x_label: str, y_label: str, y_min: float = 0.0, norm: str = "linf"
) -> dict[str, Any]:
    budgets = [point.eps for curve in curves for point in curve.points]
    distances = [curve.distances for curve in curves if curve.distances is not None]
    largest = max([*budgets, *(each[np.isfinite(each)].max(initial=0) for each in distances)]) or 1
    in_levels = any("/" in format_budget(eps) for eps in budgets) or (distances and norm == "linf")
    unit = 255 if in_levels else 1
    x_ticks = [tick / unit for tick in choose_ticks(largest * unit)]
    y_ticks = [1 - tick for tick in choose_ticks(max(1 - y_min, 0.05))]

    def scale_x(eps: Any) -> Any:
        return np.round(LEFT + (RIGHT - LEFT) * eps / x_ticks[-1], 1)

    def scale_y(value: Any) -> Any:
        return np.round(TOP + (BOTTOM - TOP) * (1 - value) / (1 - y_ticks[-1]), 1)

    def trace_steps(curve: Curve, counted: Sequence[Verdict]) -> str:
        """Return the path of the fraction of images that are in `counted` at each budget."""
        assert curve.distances is not None and curve.verdicts is not None
        drops = scale_x(curve.distances[curve.verdicts == Verdict.FOOLED])
        positions, drop_counts = np.unique(drops, return_counts=True)
        start_count, image_count = np.isin(curve.verdicts, counted).sum(), len(curve.verdicts)
        heights = scale_y((start_count - drop_counts.cumsum()) / image_count)
        steps = "".join(f"H{x:g}V{y:g}" for x, y in zip(positions, heights, strict=True))
        return f"M{LEFT} {scale_y(start_count / image_count):g}{steps}H{RIGHT}"

    def lay_out_curve(curve: Curve) -> dict[str, Any]:
        paths = []
        if curve.verdicts is not None:
            paths.append(trace_steps(curve, [Verdict.FOOLED, Verdict.ROBUST]))
            if (curve.verdicts == Verdict.MASKED).any():
                paths.append(trace_steps(curve, [Verdict.FOOLED, Verdict.ROBUST, Verdict.MASKED]))
        points = [
            {
                "x": scale_x(point.eps),
                "range": [scale_y(value) for value in point.value_range],
                "interval": [scale_y(value) for value in point.interval or ()],
            }
            for point in curve.points
        ]
        return {"name": curve.name, "points": points, "paths": paths}

    return {
        "area": (LEFT, RIGHT, TOP, BOTTOM),
        "x_label": x_label,
        "y_label": y_label,
        "x_ticks": [(scale_x(eps), _format_tick(eps, unit)) for eps in x_ticks],
        "y_ticks": [(scale_y(value), f"{round(value * 100, 1):g}%") for value in y_ticks],
        "curves": [lay_out_curve(curve) for curve in curves],
    }


def choose_ticks(largest: float) -> list[float]:
    """Return up to six evenly spaced round values from 0 to at least `largest`."""
    magnitude = 10 ** math.floor(math.log10(largest / 5))
    steps = (factor * magnitude for factor in (1, 2, 4, 5, 10))
    step = next(step for step in steps if largest / step - 1e-9 <= 5)
    return [index * step for index in range(math.ceil(largest / step - 1e-9) + 1)]


def _format_tick(eps: float, unit: int) -> str:
    return f"{eps * unit:g}" + ("/255" if eps and unit == 255 else "")
