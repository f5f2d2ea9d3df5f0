"""One class for each sample. Labels are int64 [N], or soft labels [N, C]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._native import LOSSES
from ...ops.score import compute_named_loss, exclude_classes, score
from .base import Objective, Score, SuiteLosses
from .labels import parse_class_labels, validate_class_labels


class ClassificationObjective(Objective):
    loss_names = LOSSES.keys()
    is_classifier = is_warp_invariant = True
    compute_training_loss = staticmethod(functional.cross_entropy)

    @property
    def is_capturable(self) -> bool:
        return isinstance(self.loss, str) and self.criterion is None

    def prepare_labels(self, name: str, labels: Any, sample_count: int) -> Tensor:
        return parse_class_labels(name, labels, sample_count)

    def validate_labels(self, labels: Tensor, output: Tensor, name: str = "labels") -> None:
        validate_class_labels(name, labels, output.shape[1])
        if self.loss == "dlr" and output.shape[1] < 3 and not self.targeted:
            raise ValueError(
                f'loss="dlr" needs 3 classes, got {output.shape[1]}: use loss="margin"'
            )

    def predict(self, output: Tensor) -> Tensor:
        return output.argmax(1)

    def compute_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        assert isinstance(self.loss, str)
        sign = -1 if self.targeted else 1
        if labels.dim() == 2 and self.loss == "ce":
            return sign * _compute_soft_log_odds(output, labels)
        return sign * compute_named_loss(
            output, get_classes(labels), None, self.loss, self.targeted
        )

    def compute_margin(self, output: Tensor, labels: Tensor) -> Tensor:
        margin = compute_named_loss(output, get_classes(labels), None, "margin", False)
        return -margin if self.targeted else margin

    def is_adversarial(self, output: Tensor, labels: Tensor) -> Tensor:
        predictions, classes = output.argmax(1), get_classes(labels)
        return predictions == classes if self.targeted else predictions != classes

    def get_reported_labels(self, output: Tensor, labels: Tensor) -> Tensor:
        return get_classes(labels)

    def rank_targets(self, output: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
        targets = rank_other_classes(output, labels, count)
        return self.compute_gaps(output, labels, targets), targets

    def compute_gaps(self, output: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        """Under a criterion, a target must outweigh all other classes and not only the label."""
        if self.criterion is None:
            return (output.gather(1, targets) - output.gather(1, labels[:, None])).double()
        losses = (compute_named_loss(output, each, None, "ce", False) for each in targets.T)
        return -torch.stack(list(losses), 1).double()

    def get_suite_losses(self) -> SuiteLosses:
        if self.targeted or self.criterion is not None:
            return SuiteLosses("ce", "margin", ("ce", "ce"), "ce", "margin")
        return SuiteLosses("ce", "margin", ("probability_margin", "margin", "dlr"), "margin", "dlr")

    def is_finite(self, output: Tensor) -> Tensor:
        return output.amax(1).isfinite()

    def compute_verdict_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        return self.score(output, labels, None, False).loss

    def score(
        self, output: Tensor, labels: Tensor, target_classes: Tensor | None, with_gradient: bool
    ) -> Score:
        if not isinstance(self.loss, str) or (labels.dim() == 2 and target_classes is None):
            return super().score(output, labels, None, with_gradient)
        options = LOSSES[self.loss], self.targeted, with_gradient
        classes = get_classes(labels)
        if self.criterion is not None and self.loss == "ce" and target_classes is not None:
            classes, target_classes, options = (
                target_classes,
                None,
                (options[0], True, with_gradient),
            )
        result = Score(*score(output.contiguous(), classes, target_classes, *options))
        if self.criterion is None:
            return result
        return result._replace(margin=super().score(output, labels, None, False).margin)


def get_classes(labels: Tensor) -> Tensor:
    """The class that a label stands for: a soft label's most probable one."""
    return labels if labels.dim() == 1 else labels.argmax(1)


def _compute_soft_log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-odds against each class, weighted by the label. Soft cross-entropy would instead
    make a model that is more confident than its label more confident still."""
    top = logits.argmax(1, keepdim=True)
    log_probabilities = logits.log_softmax(1)
    log_odds = (-log_probabilities.exp().scatter(1, top, 0)).log1p() - log_probabilities
    top_log_odds = exclude_classes(logits, top[:, 0]).logsumexp(1, True) - logits.gather(1, top)
    return (log_odds.scatter(1, top, top_log_odds) * labels).where(labels > 0, 0).sum(1)


def rank_other_classes(logits: Tensor, labels: Tensor, count: int) -> Tensor:
    """[N, at most `count`]: the classes other than the label, most probable first."""
    others = exclude_classes(logits.clamp_min(torch.finfo(logits.dtype).min), get_classes(labels))
    return others.topk(min(count, logits.shape[1] - 1)).indices
