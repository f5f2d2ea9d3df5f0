"""Object detection. Candidates before suppression steer, and the detections after it decide."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..boxes import (
    CLASS_COLUMN,
    CROWD_SCORE,
    SCORE_COLUMN,
    DetectorOutput,
    pack_detections,
    pack_labels,
    pad_objects,
    unpack_detections,
)
from .base import Objective

_DETECTED_IOU = 0.5
_CANDIDATE_IOU = 0.4  # Lower, since a box that is near an object may move onto it.
_MIN_SCORE, _MAX_CANDIDATE_COUNT, _MAX_KEPT_COUNT = 0.001, 3000, 300  # Of our own suppression.
_ABSENT_LOGIT = -1e4
_CONFIDENT_LOGIT = 2.0  # Above it, the loss stops rewarding a higher score.
_FABRICATED_COUNT, _FABRICATION_WEIGHT = 20, 0.3  # The weight is that in the loss "miss".
_OUTRANKED_LOGIT = -2.0  # Below this lead over the other classes, a lower one is not rewarded.
_MIN_OTHER_LOGIT = -20.0  # A class below it is absent, or cannot become the best.


class DetectionObjective(Objective):
    """Labels are packed objects (core/boxes.py). The margin falls by one for each object on which
    the attack has not reached its goal, and the loss orders points with equal counts."""

    output_kind = "detection"
    loss_names = ("miss", "hide", "mislabel", "fabricate")
    default_loss = "miss"
    is_graded = has_dataset_metric = True
    settings = ("score_threshold", "nms_threshold")
    score_threshold, nms_threshold = 0.5, 0.45
    hidden_logit = -4.0  # Below it, the loss stops rewarding a lower score.
    lowers_precision = True  # Whether the loss "miss" also aims at the ranking that AP measures.

    def adapt_to_shared_perturbation(self) -> Objective:
        """False detections differ from image to image, so they only add noise to such a fit."""
        adapted = copy.copy(self)
        adapted.hidden_logit, adapted.lowers_precision = -8.0, False
        return adapted

    def prepare_labels(self, name: str, labels: Any, sample_count: int) -> Tensor:
        if name == "targets" and self.loss in self.loss_names[1:]:
            raise ValueError(f"targets are the objects to detect, so leave out loss={self.loss!r}")
        return pack_labels(name, labels, sample_count)

    def validate_labels(self, labels: Tensor, output: DetectorOutput, name: str = "labels") -> None:
        objects, size = labels[labels[..., SCORE_COLUMN] == 1].cpu(), output.sizes[0].cpu()
        class_count, (width, height) = output.logits.shape[2], size.tolist()
        if (largest_class := int(labels[..., CLASS_COLUMN].max())) >= class_count:
            raise ValueError(
                f"{name} hold the class {largest_class} but the model has {class_count}: pass the "
                "indices that the model predicts"
            )
        outside = objects[(objects[:, :2] >= size).any(1)]
        if len(outside) or (len(objects) and objects[:, :4].max() <= 1 < min(width, height) / 8):
            box = [round(value, 3) for value in [*outside, *objects][0][:4].tolist()]
            raise ValueError(
                f"{name} hold the box {box} for an image of width {width} and height {height}: "
                "pass x1, y1, x2, y2 in pixels, and resize the boxes along with the image"
            )

    def predict(self, output: DetectorOutput) -> Tensor:
        if output.detections is not None:
            return output.detections
        images = zip(output.boxes.detach(), output.logits.detach(), strict=True)
        return torch.stack([self._suppress_candidates(*each) for each in images])

    def export_predictions(self, predictions: Tensor) -> Any:
        return unpack_detections(predictions) if len(predictions) else []

    def get_reported_labels(self, output: DetectorOutput, labels: Tensor) -> Tensor:
        is_kept = self._is_confident(labels) | (labels[..., SCORE_COLUMN] == CROWD_SCORE)
        return labels.where(is_kept[..., None], pad_objects(labels[0, :0], 1))

    def is_finite(self, output: DetectorOutput) -> Tensor:
        return output.logits.amax((1, 2)).isfinite() & ~output.boxes.isnan().flatten(1).any(1)

    def compute_loss(self, output: DetectorOutput, labels: Tensor) -> Tensor:
        logits, labels = output.logits, self._select_objects(output, labels)
        is_object, classes = self._is_confident(labels), labels[..., CLASS_COLUMN].long()
        overlaps = _compute_overlaps(labels, output.boxes.detach())  # [N, K, Q]
        own_logits = logits.gather(2, classes.clamp_min(0)[:, None].expand(-1, logits.shape[1], -1))
        own_logits = own_logits.transpose(1, 2)

        def average(losses: Tensor, weights: Tensor = is_object) -> Tensor:
            return (losses.where(is_object, 0) * weights).sum(1) / weights.sum(1).clamp_min(1)

        if self.targeted:
            return average(_approach_targets(output, labels, own_logits, overlaps))
        is_near = overlaps > _CANDIDATE_IOU
        if self.loss == "fabricate":
            is_free = ~(is_near & (classes >= 0)[..., None]).any(1)
            return _raise_highest(logits.amax(2).where(is_free, _ABSENT_LOGIT))
        # This term gives a gradient to an image in which no object has a candidate.
        loss = -1e-6 * logits.amax((1, 2))
        if self.loss == "hide":
            return loss + average(
                _lower_logits(logits.amax(2)[:, None], is_near, self.hidden_logit)
            )
        object_losses = _lower_logits(own_logits, is_near, self.hidden_logit)
        if self.loss == "miss" and not self.lowers_precision:
            return loss + average(object_losses)
        top_logits, top_classes = logits.topk(min(2, logits.shape[2]))
        is_own = top_classes[:, None, :, 0] == classes[..., None]
        others = torch.where(is_own, top_logits[:, None, :, -1], top_logits[:, None, :, 0])
        if self.loss == "mislabel":
            # Suppression may keep any of the candidates, so the nearest one always takes part.
            is_eligible = (overlaps > _DETECTED_IOU + 0.1) | _is_nearest(overlaps)
            return loss + average(object_losses + _raise_logits(others, is_eligible))
        # AP counts a candidate's best class at any score, and weights all classes equally.
        has_other = is_near & (others > _MIN_OTHER_LOGIT)
        object_losses += _lower_logits(own_logits - others, has_other, _OUTRANKED_LOGIT)
        is_same_class = (classes[..., None] == classes[:, None]).to(overlaps)
        class_sizes = (is_same_class * is_object[:, None]).sum(2)
        loss = loss + average(object_losses, is_object / class_sizes.clamp_min(1))
        # It falls fastest when false detections outrank the objects. It ignores a class without
        # objects, so they get the image's own classes if it has any.
        is_true = is_same_class @ is_near.to(overlaps) > 0
        false_logits = own_logits.where(is_object[..., None] & ~is_true, _ABSENT_LOGIT).amax(1)
        false_logits = false_logits.where(is_object.any(1, keepdim=True), logits.amax(2))
        return loss + _FABRICATION_WEIGHT * _raise_highest(false_logits)

    def compute_margin(self, output: DetectorOutput, labels: Tensor) -> Tensor:
        loss = self.evaluate_loss(output, labels).detach().double()
        return 0.5 - self._count_failures(output, labels) + 0.4 * functional.softsign(loss)

    def compute_verdict_loss(self, output: DetectorOutput, labels: Tensor) -> Tensor:
        if self.ranks_by_loss:
            return super().compute_verdict_loss(output, labels)
        return self.compute_margin(output, labels)

    def is_adversarial(self, output: DetectorOutput, labels: Tensor) -> Tensor:
        return self._count_failures(output, labels) == 0

    def _count_failures(self, output: DetectorOutput, labels: Tensor) -> Tensor:
        """[N]: the objects on which the real detections do not show the attack's goal."""
        detections = _trim_padding(self.predict(output))
        labels, is_confident = self._select_objects(output, labels), self._is_confident(detections)
        is_match = (_compute_overlaps(labels, detections) >= _DETECTED_IOU) & is_confident[:, None]
        if self.loss == "fabricate":
            is_crowd = (labels[..., SCORE_COLUMN] == CROWD_SCORE)[..., None]
            is_match &= self._is_confident(labels)[..., None]
            is_explained = (is_match | (is_crowd & _is_inside(labels, detections))).any(1)
            return (is_explained | ~is_confident).all(1).long()
        is_own = labels[..., CLASS_COLUMN, None] == detections[:, None, :, CLASS_COLUMN]
        is_failure = (is_match if self.loss == "hide" else is_match & is_own).any(2)
        if self.targeted:
            is_failure = ~is_failure
        elif self.loss == "mislabel":
            is_failure |= ~is_match.any(2)
        return (is_failure & self._is_confident(labels)).sum(1)

    def _select_objects(self, output: DetectorOutput, labels: Tensor) -> Tensor:
        return _trim_padding(self.get_reported_labels(output, labels)).to(output.boxes)

    def _is_confident(self, objects: Tensor) -> Tensor:
        return objects[..., SCORE_COLUMN] >= self.score_threshold

    def _suppress_candidates(self, boxes: Tensor, logits: Tensor) -> Tensor:
        from torchvision.ops import batched_nms

        top_logits, classes = logits.max(1)
        scores, rows = top_logits.sigmoid().topk(min(len(logits), _MAX_CANDIDATE_COUNT))
        is_eligible = scores >= min(_MIN_SCORE, self.score_threshold)
        boxes, classes, scores = (
            each[is_eligible] for each in (boxes[rows], classes[rows], scores)
        )
        kept = batched_nms(boxes, scores, classes, self.nms_threshold)[:_MAX_KEPT_COUNT]
        return pack_detections(boxes[kept], classes[kept], scores[kept])


def _trim_padding(objects: Tensor) -> Tensor:
    used_rows = (objects[..., CLASS_COLUMN] >= 0).any(0).nonzero()
    return objects[:, : int(used_rows[-1]) + 1 if len(used_rows) else 1]


def _compute_overlaps(first: Tensor, second: Tensor) -> Tensor:
    """[N, K, Q]: the intersection over union of each pair of boxes."""
    from torchvision.ops import box_iou

    return box_iou(first[..., :4], second[..., :4]).nan_to_num(0)


def _is_inside(regions: Tensor, objects: Tensor) -> Tensor:
    """[N, K, Q]: whether each region holds each object's center."""
    centers, regions = (objects[:, None, :, :2] + objects[:, None, :, 2:4]) / 2, regions[:, :, None]
    return ((regions[..., :2] <= centers) & (centers <= regions[..., 2:4])).all(3)


def _is_nearest(closeness: Tensor) -> Tensor:
    return closeness == closeness.amax(2, keepdim=True)


def _pool_logits(logits: Tensor, is_selected: Tensor) -> Tensor:
    return logits.where(is_selected, _ABSENT_LOGIT).logsumexp(2)


def _lower_logits(logits: Tensor, is_selected: Tensor, floor: float) -> Tensor:
    """[N, K]: a loss that lowers all of each object's selected candidates, the highest most."""
    return functional.logsigmoid(floor - _pool_logits(logits, is_selected))


def _raise_logits(logits: Tensor, is_selected: Tensor) -> Tensor:
    return functional.logsigmoid(_pool_logits(logits, is_selected) - _CONFIDENT_LOGIT)


def _raise_highest(logits: Tensor) -> Tensor:
    """[N]: a loss that raises the highest of each image's [Q] logits."""
    highest = logits.topk(min(_FABRICATED_COUNT, logits.shape[1])).values
    is_present = highest > _ABSENT_LOGIT
    losses = functional.logsigmoid(highest - _CONFIDENT_LOGIT).where(is_present, 0)
    return losses.sum(1) / is_present.sum(1).clamp_min(1)


def _approach_targets(
    output: DetectorOutput, targets: Tensor, own_logits: Tensor, overlaps: Tensor
) -> Tensor:
    """[N, K]: a loss that raises each target's class where the candidates fit its box best."""
    corners = targets[:, :, None, :4]
    extents = (corners[..., 2:] - corners[..., :2]).clamp_min(1).repeat(1, 1, 1, 2)
    distances = ((output.boxes[:, None] - corners) / extents).abs().sum(3)
    is_eligible = (overlaps > _DETECTED_IOU) | _is_nearest(-distances.detach())
    return _raise_logits(own_logits - distances, is_eligible)
