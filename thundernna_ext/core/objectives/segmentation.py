"""One class for each pixel. Labels are int64 [N, ...], negative where a pixel is ignored."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.pixel_score import pixel_score
from .base import Objective, Score, SuiteLosses
from .labels import convert_to_tensor

# VOC and Cityscapes mark unlabeled pixels with this value. It is a class only if the model has one.
VOID_LABEL = 255
VOID_REMEDY = (
    "If 255 marks the foreground, replace it with its class index, as in masks // 255; if it marks "
    "unlabeled pixels, pass ignore_index=255"
)
_INTERPOLATION_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


class SegmentationObjective(Objective):
    """The margin is the fraction of labeled pixels that are adversarial, minus one half, so the
    best point has the lowest pixel accuracy and a success has most of its pixels adversarial."""

    output_kind = "dense"
    loss_names = ("margin", "ce")
    default_loss = "margin"
    is_graded = is_dense = has_dataset_metric = True

    @staticmethod
    def compute_training_loss(logits: Tensor, labels: Tensor) -> Tensor:
        is_labeled = find_labeled_pixels(labels, logits.shape[1])
        total = functional.cross_entropy(
            resize_logits(logits, labels), labels.where(is_labeled, -100), reduction="sum"
        )
        return total / is_labeled.sum().clamp_min(1)

    def prepare_labels(self, name: str, labels: Any, sample_count: int) -> Tensor:
        values = convert_to_tensor(name, labels)
        if values.dim() < 2 or len(values) != sample_count:
            raise ValueError(
                f'task="segmentation" requires {name} of shape [{sample_count}, height, width], '
                f"got {tuple(values.shape)}"
            )
        if values.is_floating_point() and len(fractions := values[values.frac() != 0]):
            raise ValueError(
                f"{name} must hold class indices, got {fractions[0].item():g}: load masks without "
                "scaling them to 0..1, and resize them with nearest-neighbor interpolation"
            )
        values = values.long()
        return values[:, 0] if values.dim() > 3 and values.shape[1] == 1 else values

    def validate_labels(self, labels: Tensor, output: Tensor, name: str = "labels") -> None:
        label_size, output_size = labels.shape[1:], output.shape[2:]
        if label_size != output_size and not _is_upsampling(output_size, label_size):
            raise ValueError(
                f"{name} have shape {tuple(label_size)} for each sample but the model's logits "
                f"have {tuple(output.shape[1:])}: pass one class index for each pixel, not one-hot"
            )
        class_count = output.shape[1]
        invalid = labels[(labels >= class_count) & (labels != VOID_LABEL)]
        if len(invalid):
            raise ValueError(
                f"{name} hold {invalid[0].item()} but the model has {class_count} classes: use 0 "
                f"to {class_count - 1}, or pass ignore_index={invalid[0].item()}"
            )
        if class_count == 2:  # Each mask is judged alone, so the batching does not matter.
            rows = labels.flatten(1)
            if ((rows == VOID_LABEL).any(1) & ~(rows == 1).any(1)).any():
                raise ValueError(f"A mask in {name} holds 255 but not class 1. {VOID_REMEDY}")

    def predict(self, output: Tensor) -> Tensor:
        return output.max(1).indices  # Several times faster than argmax over a leading dimension.

    def get_reported_labels(self, output: Tensor, labels: Tensor) -> Tensor:
        return labels.where(find_labeled_pixels(labels, output.shape[1]), -1)

    def predict_like(self, output: Tensor, labels: Tensor) -> Tensor:
        return self.predict(resize_logits(output, labels))

    def get_suite_losses(self) -> SuiteLosses:
        return SuiteLosses("ce", "ce", ("ce", "ce"))

    def compute_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        logits = resize_logits(output, labels)
        if self.loss == "ce":
            is_labeled = find_labeled_pixels(labels, logits.shape[1])
            losses = functional.cross_entropy(
                logits, labels.where(is_labeled, -100), reduction="none"
            )
            loss = losses.flatten(1).sum(1) / is_labeled.flatten(1).sum(1).clamp_min(1)
            return -loss if self.targeted else loss
        loss, _, gradient = self._score_pixels(logits, labels, logits.requires_grad)
        return loss if gradient is None else _LinearizedLoss.apply(logits, loss, gradient)

    def compute_margin(self, output: Tensor, labels: Tensor) -> Tensor:
        return self._score_pixels(output, labels, False).margin

    def is_adversarial(self, output: Tensor, labels: Tensor) -> Tensor:
        is_match = self.predict_like(output, labels) == labels
        is_labeled = find_labeled_pixels(labels, output.shape[1])
        hits = (is_match if self.targeted else ~is_match) & is_labeled
        return 2 * hits.flatten(1).sum(1) > is_labeled.flatten(1).sum(1)

    def evaluate_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return super().evaluate_loss(resize_logits(output, labels), labels)

    def compute_verdict_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        if callable(self.loss):
            return super().compute_verdict_loss(output, labels)
        return self.compute_margin(output, labels).double()

    def score(
        self, output: Tensor, labels: Tensor, target_classes: Tensor | None, with_gradient: bool
    ) -> Score:
        """The default loss needs no autograd: one kernel gives the whole score."""
        if self.loss != "margin" or self.criterion or output.shape[2:] != labels.shape[1:]:
            return super().score(output, labels, target_classes, with_gradient)
        return self._score_pixels(output, labels, with_gradient)

    def _score_pixels(self, output: Tensor, labels: Tensor, with_gradient: bool) -> Score:
        logits = resize_logits(output.detach(), labels)
        arguments = logits.contiguous().flatten(2), labels.contiguous().flatten(1)
        loss, margin, gradient = pixel_score(*arguments, self.targeted, with_gradient)
        # The loss orders points with equal pixel counts, which a black-box search relies on.
        margin = torch.add(margin, loss - 1, alpha=1e-12)
        return Score(loss, margin, gradient.view_as(logits) if with_gradient else None)


class _LinearizedLoss(torch.autograd.Function):
    """A per-sample loss whose gradient with respect to `logits` is already known."""

    @staticmethod
    def forward(context: Any, logits: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(context: Any, grad_loss: Tensor) -> tuple[Tensor, None, None]:
        (gradient,) = context.saved_tensors
        weights = grad_loss.to(gradient.dtype).view(-1, *[1] * (gradient.dim() - 1))
        return gradient * weights, None, None


def find_labeled_pixels(labels: Tensor, class_count: int) -> Tensor:
    return (labels >= 0) & (labels < class_count)


def resize_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """Upsamples the logits of a model with a strided head to the resolution of the labels."""
    size = labels.shape[1:]
    if logits.shape[2:] == size:
        return logits
    return functional.interpolate(logits, size, mode=_INTERPOLATION_MODES[len(size)])


def _is_upsampling(source: torch.Size, destination: torch.Size) -> bool:
    """Whether one scale factor, within the rounding of a stride, maps `source` to `destination`."""
    if len(source) != len(destination) or len(source) not in _INTERPOLATION_MODES:
        return False
    pairs = list(zip(source, destination, strict=True))
    lowest_factor = max(large / (small + 1) for small, large in pairs)
    return all(small <= large and lowest_factor * (small - 1) <= large for small, large in pairs)
