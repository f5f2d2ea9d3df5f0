"""Pixel accuracy and intersection over union."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..core.objectives.segmentation import VOID_REMEDY
from .budgets import format_budget
from .report import Evaluation
from .samples import SampleResults


@dataclass(frozen=True)
class SegmentationEvaluation(Evaluation):
    """Accuracies are over all labeled pixels, and `class_samples` counts pixels. The counts of
    samples treat an image as correct while at least half of its labeled pixels are."""

    clean_pixel_accuracy: float = 0.0
    pixel_accuracy: dict[float, float] = field(default_factory=dict)
    clean_miou: float = 0.0
    class_iou: dict[float, dict[int, float]] = field(default_factory=dict)

    @property
    def miou(self) -> dict[float, float]:
        """The mean over the classes that occur in the labels or in the predictions."""
        return {eps: fmean(iou.values()) for eps, iou in self.class_iou.items()}

    @property
    def clean_accuracy(self) -> float:
        return self.clean_pixel_accuracy

    @property
    def accuracy(self) -> dict[float, float]:
        return self.pixel_accuracy

    @property
    def accuracy_range(self) -> dict[float, tuple[float, float]]:
        """The low end assumes that masked samples, which keep their predictions, lose them all."""
        return {
            eps: (max(accuracy - self.masked[eps] / self.samples, 0.0), accuracy)
            for eps, accuracy in self.accuracy.items()
        }

    def summarize_clean(self) -> dict[str, Any]:
        return super().summarize_clean() | {"clean_miou": self.clean_miou}

    def summarize_budget(self, eps: float) -> dict[str, Any]:
        figures = {"miou": self.miou[eps], "class_iou": self.class_iou[eps]}
        return super().summarize_budget(eps) | figures

    def format_rows(self) -> list[list[str]]:
        rows = [["budget", "pixel accuracy", "mIoU", "masked"]]
        rows.append(["clean", f"{self.clean_accuracy:.1%}", f"{self.clean_miou:.1%}", ""])
        for eps, (low, high) in self.accuracy_range.items():
            accuracy = f"{low:.1%} - {high:.1%}" if self.masked[eps] else f"{high:.1%}"
            rows.append(
                [format_budget(eps), accuracy, f"{self.miou[eps]:.1%}", str(self.masked[eps])]
            )
        return rows


def count_pixels(results: SampleResults) -> Tensor:
    """Return [1 + B, 3, C]: correct, predicted and labeled pixels, clean and at each budget."""
    is_labeled = results.labels >= 0
    labels, rows = results.labels[is_labeled], []
    for predictions in (results.clean_predictions, *results.predictions.unbind(1)):
        predictions = predictions[is_labeled]
        groups = labels[predictions == labels], predictions, labels
        rows.append(torch.stack([each.bincount(minlength=results.class_count) for each in groups]))
    return torch.stack(rows)


def add_pixel_metrics(
    evaluation: Evaluation, pixel_counts: Tensor, has_void: bool
) -> SegmentationEvaluation:
    """`has_void` is whether pixels were ignored although no `ignore_index` was given."""
    correct, predicted, labeled = pixel_counts.double().unbind(1)
    if not labeled.any():
        raise ValueError("every pixel of the labels is ignored: check the masks and ignore_index")
    if has_void and not labeled[:, 1:].any():
        raise ValueError(f"The masks hold only class 0 and ignored pixels. {VOID_REMEDY}")
    accuracy = (correct.sum(1) / labeled.sum(1)).tolist()
    iou, recall = (
        [_index_by_class(row) for row in correct / total]
        for total in (predicted + labeled - correct, labeled)
    )

    def index_by_budget(values: list[Any]) -> dict[float, Any]:
        return dict(zip(evaluation.budgets, values[1:], strict=True))

    fields: dict[str, Any] = vars(evaluation) | {
        "class_samples": {k: int(count) for k, count in enumerate(labeled[0].tolist()) if count},
        "class_accuracy": index_by_budget(recall),
    }
    return SegmentationEvaluation(
        **fields,
        clean_pixel_accuracy=accuracy[0],
        pixel_accuracy=index_by_budget(accuracy),
        clean_miou=fmean(iou[0].values()),
        class_iou=index_by_budget(iou),
    )


def _index_by_class(ratios: Tensor) -> dict[int, float]:
    return {k: ratios[k].item() for k in ratios.isfinite().nonzero()[:, 0].tolist()}
