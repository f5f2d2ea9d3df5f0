"""Statistics of each image's smallest perturbation."""

import math
from collections.abc import Sequence

import numpy as np

from thundernna_ext.evaluation import Verdict


def compute_median_distance(distances: np.ndarray, verdicts: np.ndarray) -> float | None:
    """Return the smallest budget that fools half of the correctly classified images, if any."""
    ordered = np.sort(distances[verdicts != Verdict.WRONG])
    median = ordered[(len(ordered) - 1) // 2] if len(ordered) else math.inf
    return float(median) if math.isfinite(median) else None


def choose_budgets(distances: np.ndarray, norm: str) -> list[float]:
    """Return up to six round budgets, each twice the last, that span most of the distances."""
    unit = 255 if norm == "linf" else 1
    found = distances[np.isfinite(distances) & (distances > 0)] * unit
    largest = 2.0 ** math.ceil(math.log2(np.quantile(found, 0.9))) if len(found) else 8.0
    return sorted({min(largest / 2**k / unit, 1.0 if unit > 1 else math.inf) for k in range(6)})


def compute_verdicts(
    distances: np.ndarray, verdicts: np.ndarray, budgets: Sequence[float]
) -> np.ndarray:
    """Return [N, B] verdicts at `budgets` from the [N] verdicts at an unlimited budget."""
    is_beyond_budget = (verdicts == Verdict.FOOLED)[:, None] & (distances[:, None] > budgets)
    return np.where(is_beyond_budget, int(Verdict.ROBUST), verdicts[:, None])
