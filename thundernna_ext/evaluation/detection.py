"""Average precision and recall by COCO's protocol, which faster-coco-eval computes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..core.boxes import CLASS_COLUMN, CROWD_SCORE, SCORE_COLUMN
from .budgets import format_budget
from .report import Evaluation
from .samples import SampleResults, Verdict

MIN_CLEAN_AP50 = 0.1  # Below it, the model or its inputs are probably misconfigured.


class ImageDetections(NamedTuple):
    """Arrays [K, 6] of packed objects (core/boxes.py), without padding."""

    index: int  # type: ignore[assignment]
    labels: np.ndarray
    detections: list[np.ndarray]  # Clean, and at each budget.
    is_masked: list[bool]  # At each budget.


class Metrics(NamedTuple):
    ap: float  # The mean over the IoU thresholds from 0.5 to 0.95.
    ap50: float
    recall: float  # The same mean, with up to 100 detections of each class in an image.
    class_ap: dict[int, float]


@dataclass(frozen=True)
class DetectionEvaluation(Evaluation):
    """`accuracy` and `class_accuracy` are average precisions, and `class_samples` counts objects.
    The counts of samples treat an image as correct while any of its objects is detected."""

    clean_ap: float = 0.0
    clean_ap50: float = 0.0
    clean_recall: float = 0.0
    ap: dict[float, float] = field(default_factory=dict)
    ap50: dict[float, float] = field(default_factory=dict)
    recall: dict[float, float] = field(default_factory=dict)
    unmasked_ap: dict[float, float] = field(default_factory=dict)
    """`ap` without the detections in masked images, which no attack could move."""

    @property
    def clean_accuracy(self) -> float:
        return self.clean_ap

    @property
    def accuracy(self) -> dict[float, float]:
        return self.ap

    @property
    def accuracy_range(self) -> dict[float, tuple[float, float]]:
        return {eps: (min(self.unmasked_ap[eps], ap), ap) for eps, ap in self.ap.items()}

    def summarize_clean(self) -> dict[str, Any]:
        names = "clean_ap", "clean_ap50", "clean_recall"
        return super().summarize_clean() | {name: getattr(self, name) for name in names}

    def summarize_budget(self, eps: float) -> dict[str, Any]:
        figures = {name: getattr(self, name)[eps] for name in ("ap", "ap50", "recall")}
        return super().summarize_budget(eps) | figures

    def format_rows(self) -> list[list[str]]:
        clean = self.clean_ap, self.clean_ap50, self.clean_recall
        rows = [["budget", "AP", "AP50", "recall", "masked"]]
        rows.append(["clean", *(f"{value:.1%}" for value in clean), ""])
        for eps, (low, high) in self.accuracy_range.items():
            ap = f"{low:.1%} - {high:.1%}" if self.masked[eps] else f"{high:.1%}"
            others = f"{self.ap50[eps]:.1%}", f"{self.recall[eps]:.1%}", str(self.masked[eps])
            rows.append([format_budget(eps), ap, *others])
        return rows


def require_evaluator() -> Any:
    try:
        import faster_coco_eval
    except ModuleNotFoundError as error:
        error.add_note("Average precision needs the package's [detection] extra.")
        raise
    return faster_coco_eval


def list_detections(results: SampleResults) -> Iterator[ImageDetections]:
    for row, index in enumerate(results.indices.tolist()):
        packed = results.labels[row], results.clean_predictions[row], *results.predictions[row]
        labels, *detections = (each[each[:, CLASS_COLUMN] >= 0].numpy() for each in packed)
        is_masked = (results.verdicts[row] == Verdict.MASKED).tolist()
        yield ImageDetections(index, labels, detections, is_masked)


def compute_metrics(labels: Sequence[np.ndarray], detections: Sequence[np.ndarray]) -> Metrics:
    """Both have one array of packed objects for each image."""
    library = require_evaluator()
    classes = sorted(count_objects(labels))
    common = {
        "images": [{"id": index} for index in range(len(labels))],
        "categories": [{"id": each} for each in classes],
    }
    datasets = (
        library.COCO(common | {"annotations": _create_annotations(each)})
        for each in (labels, detections)
    )
    evaluator = library.COCOeval_faster(*datasets, "bbox", print_function=lambda *_: None)
    evaluator.params.areaRng, evaluator.params.areaRngLbl = [[0, 1e10]], ["all"]
    evaluator.params.maxDets = [100]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0, 0]  # By IoU threshold, recall and class.
    class_ap = dict(zip(classes, precision.mean((0, 1)).tolist(), strict=True))
    means = precision.mean(), precision[0].mean(), evaluator.eval["recall"].mean()
    return Metrics(float(means[0]), float(means[1]), float(means[2]), class_ap)


def count_objects(labels: Sequence[np.ndarray]) -> dict[int, int]:
    """By class. Crowd regions are no objects."""
    rows = np.concatenate(labels)
    classes = rows[rows[:, SCORE_COLUMN] != CROWD_SCORE, CLASS_COLUMN].astype(int)
    return dict(zip(*(each.tolist() for each in np.unique_counts(classes)), strict=True))


def _create_annotations(images: Sequence[np.ndarray]) -> list[dict[str, Any]]:
    rows = ((index, *row) for index, objects in enumerate(images) for row in objects.tolist())
    return [
        {
            "id": number,
            "image_id": index,
            "category_id": int(category),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "area": (x2 - x1) * (y2 - y1),  # COCO ignores a detection whose area is negative.
            "score": score,
            "iscrowd": int(score == CROWD_SCORE),
        }
        for number, (index, x1, y1, x2, y2, category, score) in enumerate(rows, 1)
    ]


def add_detection_metrics(
    evaluation: Evaluation, images: Sequence[ImageDetections]
) -> DetectionEvaluation:
    images = sorted(images, key=lambda each: each.index)  # The order breaks ties between scores.
    labels = [each.labels for each in images]
    if not (object_counts := count_objects(labels)):
        raise ValueError(
            "No image has an object, so there is no average precision: pass labels, or without "
            "them a lower score_threshold"
        )
    clean = compute_metrics(labels, [each.detections[0] for each in images])
    attacked, unmasked_ap = {}, {}
    for index, eps in enumerate(evaluation.budgets):
        attacked[eps] = metrics = compute_metrics(labels, [e.detections[index + 1] for e in images])
        if evaluation.masked[eps]:
            kept = [e.detections[index + 1][: 0 if e.is_masked[index] else None] for e in images]
            metrics = compute_metrics(labels, kept)
        unmasked_ap[eps] = metrics.ap
    ap, ap50, recall, class_ap = (
        {eps: getattr(each, name) for eps, each in attacked.items()} for name in Metrics._fields
    )
    fields: dict[str, Any] = vars(evaluation) | {
        "class_samples": object_counts,
        "class_accuracy": class_ap,
        "notes": (*_diagnose_metrics(clean, list(ap.values())), *evaluation.notes),
    }
    return DetectionEvaluation(
        **fields,
        clean_ap=clean.ap,
        clean_ap50=clean.ap50,
        clean_recall=clean.recall,
        ap=ap,
        ap50=ap50,
        recall=recall,
        unmasked_ap=unmasked_ap,
    )


def _diagnose_metrics(clean: Metrics, attacked_aps: list[float]) -> Iterator[str]:
    if clean.ap50 < MIN_CLEAN_AP50:
        yield (
            f"Clean AP50 is {clean.ap50:.1%}, so these figures say little about robustness. The "
            "likely causes are class indices other than the model's, boxes that are not x1, y1, "
            "x2, y2 in the pixels of the model's input, and missing or doubled normalization."
        )
    if any(after > before + 0.01 for before, after in pairwise([clean.ap, *attacked_aps])):
        yield (
            "AP rises with the budget, so the attack misses examples that exist: its steps "
            "overshoot, its loss does not aim at AP, or the gradient is masked."
        )
