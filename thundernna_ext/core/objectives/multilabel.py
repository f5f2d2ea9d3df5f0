"""Independent binary labels. Labels are int64 [N, C]: 1, 0, or -1 where a label is unknown."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .base import Objective, Score
from .labels import convert_to_tensor

UNKNOWN_LABEL = -1


class MultilabelObjective(Objective):
    """A sample is correct if every known label is: exact match, with a threshold at logit 0."""

    output_kind = "multilabel"
    loss_names = ("ce", "margin")
    is_warp_invariant = True

    @staticmethod
    def compute_training_loss(logits: Tensor, labels: Tensor) -> Tensor:
        is_known = labels != UNKNOWN_LABEL
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels.to(logits.dtype), reduction="none"
        )
        return (losses * is_known).sum() / is_known.sum().clamp_min(1)

    def prepare_labels(self, name: str, labels: Any, sample_count: int) -> Tensor:
        values = convert_to_tensor(name, labels)
        if values.dim() == 1 and name == "targets":
            values = values.expand(sample_count, -1)
        if values.dim() != 2 or len(values) != sample_count:
            raise ValueError(
                f'task="multilabel" requires multi-hot {name} of shape [{sample_count}, labels], '
                f"got {tuple(values.shape)}"
            )
        numbers = values.float()
        is_valid = (numbers == 0) | (numbers == 1) | (numbers == UNKNOWN_LABEL)
        if not is_valid.all():
            raise ValueError(
                f"multi-hot {name} must hold 0, 1, or {UNKNOWN_LABEL} for unknown, got "
                f"{numbers[~is_valid][0].item():g}: threshold them, as in {name} > 0.5"
            )
        return numbers.long()

    def validate_labels(self, labels: Tensor, output: Tensor, name: str = "labels") -> None:
        if labels.shape[1] != output.shape[1]:
            raise ValueError(
                f"{name} have {labels.shape[1]} columns but the model has {output.shape[1]} "
                "outputs: pass one column for each output"
            )

    def predict(self, output: Tensor) -> Tensor:
        return (output > 0).long()

    def compute_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        if self.loss == "margin":
            return self.compute_margin(output, labels)
        # The logarithm of the summed binary cross-entropy has the same gradient direction, but
        # does not underflow on a confident model. Below -20, log(softplus(m)) equals m.
        margins = compute_label_margins(output, labels)
        log_losses = functional.softplus(margins.clamp_min(-20)).log()
        loss = torch.where(margins < -20, margins, log_losses).logsumexp(1)
        return -loss if self.targeted else loss

    def compute_margin(self, output: Tensor, labels: Tensor) -> Tensor:
        margin = compute_label_margins(output, labels).amax(1)
        return -margin if self.targeted else margin

    def is_adversarial(self, output: Tensor, labels: Tensor) -> Tensor:
        is_match = ((self.predict(output) == labels) | (labels == UNKNOWN_LABEL)).all(1)
        return is_match if self.targeted else ~is_match

    def rank_targets(self, output: Tensor, labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return compute_label_margins(output, labels).double().topk(min(count, output.shape[1]))

    def score(
        self, output: Tensor, labels: Tensor, target_classes: Tensor | None, with_gradient: bool
    ) -> Score:
        """With `target_classes`, the loss covers only that label of each sample."""
        if target_classes is None:
            return super().score(output, labels, None, with_gradient)
        is_target = functional.one_hot(target_classes, labels.shape[1]).bool()
        score = super().score(output, labels.where(is_target, UNKNOWN_LABEL), None, with_gradient)
        return score._replace(margin=super().score(output, labels, None, False).margin)

    def evaluate_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        """A caller's loss gets floating-point labels, which binary cross-entropy requires."""
        return super().evaluate_loss(output, labels.to(output.dtype))


def compute_label_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """[N, C]: positive where a logit contradicts its label, and lowest where that is unknown."""
    margins = torch.where(labels == 1, -logits, logits)
    return margins.masked_fill(labels == UNKNOWN_LABEL, torch.finfo(logits.dtype).min)
