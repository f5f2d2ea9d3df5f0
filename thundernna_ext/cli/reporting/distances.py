"""Statistics of each image's smallest perturbation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation import Verdict


@dataclass(frozen=True)
class Distances:
    values: np.ndarray  # [N]
    verdicts: np.ndarray  # [N], at an unlimited budget

    def compute_median(self) -> float | None:
        """Return the smallest budget that fools half of the correctly classified images, if any."""
        ordered = np.sort(self.values[self.verdicts != Verdict.WRONG])
        median = ordered[(len(ordered) - 1) // 2] if len(ordered) else math.inf
        return float(median) if math.isfinite(median) else None

    def compute_verdicts(self, budgets: Sequence[float]) -> np.ndarray:
        """Return the [N, B] verdicts at `budgets`."""
        verdicts = self.verdicts[:, None]
        is_beyond_budget = (verdicts == Verdict.FOOLED) & (self.values[:, None] > budgets)
        return np.where(is_beyond_budget, int(Verdict.ROBUST), verdicts)


def choose_budgets(distances: np.ndarray, norm: str) -> list[float]:
    """Return up to six round budgets, each twice the last, that span most of the distances."""
    unit = 255 if THREAT_MODELS[norm].is_elementwise else 1
    found = distances[np.isfinite(distances) & (distances > 0)] * unit
    largest = 2.0 ** math.ceil(math.log2(np.quantile(found, 0.9))) if len(found) else 8.0
    if THREAT_MODELS[norm].is_discrete:
        return sorted({max(largest / 2**k, 1.0) for k in range(6)})
    return sorted({min(largest / 2**k / unit, 1.0 if unit > 1 else math.inf) for k in range(6)})
