"""Verdict counts, and their conversion to an `Evaluation`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..core.objectives import OBJECTIVES
from .checks import Evidence, run_checks
from .detection import ImageDetections, add_detection_metrics, list_detections
from .diagnostics import diagnose_attack, diagnose_labels
from .report import Evaluation
from .samples import SampleResults, Verdict
from .segmentation import add_pixel_metrics, count_pixels

if TYPE_CHECKING:
    from .driver import Evaluator


@dataclass
class VerdictCounts:
    """Additive totals. Except for a detector, their size does not depend on the sample count."""

    class_count: int = 0
    notes: Counter[str] = field(default_factory=Counter)
    attacks: Counter[str] = field(default_factory=Counter)  # Fooled samples, by `attacks`.
    gradient_passes: int = 0
    forward_passes: int = 0
    labels: Counter[int] = field(default_factory=Counter)
    label_offsets: Counter[int] = field(default_factory=Counter)  # label - clean prediction
    # Keyed by (budget index, verdict, label).
    verdicts: Counter[tuple[int, int, int]] = field(default_factory=Counter)
    pixel_counts: Tensor | int = 0  # For segmentation; see `count_pixels`.
    ignored_pixel_count: int = 0
    detections: list[ImageDetections] = field(default_factory=list)  # AP ranks them all together.

    def add_samples(self, labels: Any, clean_predictions: Any, verdicts: Any) -> None:
        """Count tensors or arrays of shapes [N], [N] and [N, B]."""
        label_list = labels.tolist()
        self.labels.update(label_list)
        self.label_offsets.update((labels - clean_predictions).tolist())
        for index in range(verdicts.shape[1]):
            self.verdicts.update(zip(repeat(index), verdicts[:, index].tolist(), label_list))

    def add_results(self, results: SampleResults) -> None:
        self.class_count = max(self.class_count, results.class_count)
        self.notes.update(results.notes)
        self.attacks.update(filter(None, results.attacks))
        self.gradient_passes += int(results.gradient_passes.sum())
        self.forward_passes += int(results.forward_passes.sum())
        objective = OBJECTIVES[results.task]
        if objective.is_dense:
            self.pixel_counts += count_pixels(results)
            self.ignored_pixel_count += int((results.labels < 0).sum())
        if objective.output_kind == "detection":
            self.detections += list_detections(results)
        labels, predictions = results.labels, results.clean_predictions
        if not objective.is_classifier:  # All samples are counted under one label.
            labels = predictions = torch.zeros_like(results.indices)
        self.add_samples(labels, predictions, results.verdicts)

    def __add__(self, other: VerdictCounts) -> VerdictCounts:
        totals = {name: value + getattr(other, name) for name, value in vars(self).items()}
        totals["class_count"] = max(self.class_count, other.class_count)
        return VerdictCounts(**totals)

    def create_evaluation(
        self,
        evaluator: Evaluator,
        budgets: Sequence[float],
        evidence: Evidence,
        per_sample: SampleResults | None = None,
    ) -> Evaluation:
        labels = dict(sorted(self.labels.items()))
        if not labels:
            raise ValueError("loader yielded no samples; a generator can be read only once")
        indexed = list(enumerate(budgets))
        robust, fooled, masked = (
            {eps: sum(self.verdicts[index, verdict, k] for k in labels) for index, eps in indexed}
            for verdict in (Verdict.ROBUST, Verdict.FOOLED, Verdict.MASKED)
        )
        class_accuracy = {
            eps: {k: self.verdicts[index, Verdict.ROBUST, k] / count for k, count in labels.items()}
            for index, eps in indexed
        }
        options = evaluator.attack.options
        is_classifier = options.objective_type.is_classifier
        label_notes = diagnose_labels(self.label_offsets, self.class_count) if is_classifier else ()
        evaluation = Evaluation(
            samples=self.labels.total(),
            correct=self.labels.total() - sum(self.verdicts[0, Verdict.WRONG, k] for k in labels),
            robust=robust,
            fooled=fooled,
            masked=masked,
            class_samples=labels if is_classifier else {},
            class_accuracy=class_accuracy if is_classifier else {},
            notes=(
                *label_notes,
                *sorted(self.notes),
                *diagnose_attack(evaluator.options, self.labels, robust, masked),
            ),
            settings=evaluator.settings,
            gradient_passes=self.gradient_passes,
            forward_passes=self.forward_passes,
            per_sample=per_sample,
            audit=evidence.audit,
            checks=run_checks(
                options,
                evaluator.settings["method"],
                self.attacks,
                self.labels.total(),
                evidence,
            ),
        )
        if isinstance(self.pixel_counts, Tensor):
            has_void = self.ignored_pixel_count > 0 and options.ignore_index is None
            return add_pixel_metrics(evaluation, self.pixel_counts, has_void)
        return add_detection_metrics(evaluation, self.detections) if self.detections else evaluation
