"""Per-sample results of an evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from ..core.batch import select_rows
from ..core.objectives import OBJECTIVES


class Verdict(IntEnum):
    """From the worst to the best, so that a sample's worst case is its minimum."""

    WRONG = 0  # Misclassified before any attack.
    FOOLED = 1
    MASKED = 2  # Not fooled, but no attack had a usable gradient or a finite output.
    ROBUST = 3


@dataclass(eq=False)
class SampleResults:
    """Results for N samples at B budgets. All tensors except `adversarial` are on the CPU."""

    indices: Tensor
    """[N] positions in the data set."""
    labels: Tensor
    clean_predictions: Tensor
    confidence: Tensor
    """[N] probability of the clean prediction; NaN for tasks other than classification."""
    verdicts: Tensor
    """[N, B] values of `Verdict`."""
    predictions: Tensor
    """[N, B] the adversarial prediction where fooled, otherwise the clean one."""
    attacks: list[str | None]
    """The attack that succeeded at each sample's smallest budget, or None."""
    adversarial: Any
    """The example at each sample's smallest fooled budget, otherwise the last candidate.
    A tensor, or a list of tensors if the inputs differ in shape."""
    distance: Tensor
    """[N] norm of the successful perturbation: 0 if misclassified, inf if never fooled."""
    gradient_passes: Tensor
    forward_passes: Tensor
    task: str = "classification"
    class_count: int = 0
    notes: tuple[str, ...] = ()
    """Defenses that the attacks detected, and how they were handled."""
    is_independent: bool = True
    """Whether a sample's output is independent of the rest of its batch."""

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, rows: Tensor) -> SampleResults:
        columns = {k: v for k, v in vars(self).items() if isinstance(v, Tensor)}
        attacks = [self.attacks[row] for row in rows.tolist()]
        return replace(self, attacks=attacks, **select_rows(columns, rows))

    def copy_to_cpu(self) -> SampleResults:
        return replace(self, adversarial=self.adversarial.cpu())


def select_worst_case(all_results: Sequence[SampleResults]) -> SampleResults:
    """Join several norms' results on the same samples into one budget, for `VerdictCounts`. It has
    each sample's lowest verdict and, in segmentation, the prediction with the most wrong pixels."""
    first = all_results[0]
    verdicts = torch.cat([each.verdicts for each in all_results], 1).amin(1, keepdim=True)
    worst_case = replace(first, verdicts=verdicts)
    if OBJECTIVES[first.task].is_dense:
        predictions = torch.cat([each.predictions for each in all_results], 1)
        correct_counts = (predictions == first.labels[:, None]).flatten(2).sum(2)
        rows = torch.arange(len(first))[:, None]
        worst_case.predictions = predictions[rows, correct_counts.argmin(1, keepdim=True)]
    return worst_case


def concatenate_results(parts: Sequence[SampleResults]) -> SampleResults:
    """Merge results in data set order."""
    order = torch.cat([part.indices for part in parts]).argsort(stable=True)
    merged: dict[str, Any] = {
        "task": parts[0].task,
        "class_count": max(part.class_count for part in parts),
        "is_independent": all(part.is_independent for part in parts),
        "notes": tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    }
    for field in fields(SampleResults):
        if field.name not in merged:
            merged[field.name] = _merge_rows([getattr(part, field.name) for part in parts], order)
    return SampleResults(**merged)


def _merge_rows(columns: list[Any], order: Tensor) -> Any:
    if isinstance(columns[0], Tensor) and len({(c.shape[1:], c.dtype) for c in columns}) == 1:
        return torch.cat(columns)[order]
    rows = [row for column in columns for row in column]
    return [rows[index] for index in order.tolist()]
