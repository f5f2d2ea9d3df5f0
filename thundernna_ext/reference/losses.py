"""The built-in losses as formulas over logits [N, C], differentiated by autograd."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


def select_logit(logits: Tensor, classes: Tensor) -> Tensor:
    return logits[torch.arange(len(logits), device=logits.device), classes]


def exclude_class(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.masked_fill(functional.one_hot(classes, logits.shape[1]).bool(), -torch.inf)


def find_best_other(logits: Tensor, classes: Tensor) -> Tensor:
    """The most probable class other than `classes`, even if all their logits are -inf."""
    return exclude_class(logits.nan_to_num(), classes).argmax(1)


def is_ruled_out(logit: Tensor, logits: Tensor) -> Tensor:
    """Whether `logit` [N], one of each row of `logits`, is -inf or a finite stand-in for it."""
    return (logit <= -5000) & (logit <= -100 * logits.amax(1).abs())


def compute_log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    others = exclude_class(logits, classes).masked_fill(logits.isneginf(), -torch.inf)
    return others.logsumexp(1) - select_logit(logits, classes)


def compute_margin(logits: Tensor, classes: Tensor) -> Tensor:
    return select_logit(logits, find_best_other(logits, classes)) - select_logit(logits, classes)


def compute_dlr(logits: Tensor, classes: Tensor) -> Tensor:
    if logits.shape[1] < 3:
        raise ValueError(f'loss="dlr" requires 3 classes, got {logits.shape[1]}: use loss="margin"')
    return compute_margin(logits, classes) / _compute_spread(logits, classes, 2)


def compute_targeted_dlr(logits: Tensor, classes: Tensor, target_classes: Tensor) -> Tensor:
    """The most probable other class replaces a target that is ruled out."""
    is_replaced = is_ruled_out(select_logit(logits, target_classes), logits)
    target_classes = find_best_other(logits, classes).where(is_replaced, target_classes)
    difference = select_logit(logits, target_classes) - select_logit(logits, classes)
    return difference / _compute_spread(logits, classes, 3)


def _compute_spread(logits: Tensor, classes: Tensor, last_rank: int) -> Tensor | float:
    """DLR's denominator, from the logits of rank 0, 2 and `last_rank`. It is 1 if the last of them
    is missing, or if that one or `classes` is ruled out."""
    if logits.shape[1] <= last_rank:
        return 1.0
    ranked = logits.sort(dim=1, descending=True, stable=True).values
    spread = ranked[:, 0] - (ranked[:, 2] + ranked[:, last_rank]) / 2 + 1e-12
    lowest = ranked[:, last_rank].minimum(select_logit(logits, classes))
    return spread.masked_fill(is_ruled_out(lowest, logits), 1)


def compute_probability_margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Its gradient is divided by 1 - p[class], so that it cannot underflow."""
    loss = compute_margin(logits.softmax(1), classes)
    scaled = loss / compute_log_odds(logits.detach(), classes).sigmoid()
    return loss.detach() + (scaled - scaled.detach())


_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ce": compute_log_odds,
    "margin": compute_margin,
    "dlr": compute_dlr,
    "probability_margin": compute_probability_margin,
    "logit": lambda logits, classes: -select_logit(logits, classes),
}


@dataclass(frozen=True)
class Criterion:
    """A loss and a success condition. `classes` are targets if `is_targeted`, else labels."""

    loss: str | Callable[[Tensor, Tensor], Tensor]
    is_targeted: bool

    def is_adversarial(self, logits: Tensor, classes: Tensor) -> Tensor:
        return ((logits.argmax(1) == classes) == self.is_targeted) & logits.amax(1).isfinite()

    def compute_loss(
        self, logits: Tensor, classes: Tensor, target_classes: Tensor | None = None
    ) -> Tensor:
        """Built-in losses are computed in float64 and rounded to the dtype of `logits`."""
        if not isinstance(self.loss, str):
            custom_loss = self.loss(logits, classes)
            if not isinstance(custom_loss, Tensor) or custom_loss.shape != classes.shape:
                raise ValueError('loss must return one value for each sample: use reduction="none"')
            return custom_loss
        widened = logits.double()
        if target_classes is not None and self.loss == "margin":
            loss = select_logit(widened, target_classes) - select_logit(widened, classes)
        elif target_classes is not None:
            loss = compute_targeted_dlr(widened, classes, target_classes)
        elif not self.is_targeted:
            loss = _LOSSES[self.loss](widened, classes)
        elif self.loss == "dlr":
            loss = -compute_targeted_dlr(widened, classes, find_best_other(widened, classes))
        else:
            loss = -_LOSSES[self.loss](widened, classes)
        return loss.to(logits.dtype)

    def compute_margin(self, logits: Tensor, classes: Tensor) -> Tensor:
        """At least 0 for a success, and NaN for logits that hold NaN or +inf."""
        margin = compute_margin(logits, classes) * (-1 if self.is_targeted else 1)
        return margin.double().where(logits.amax(1).isfinite(), torch.nan)

    def compute_rank(self, loss: Tensor, margin: Tensor) -> Tensor:
        """Orders one sample's iterates: by margin, or for a custom loss by success, then loss."""
        if isinstance(self.loss, str):
            return margin
        return loss.asinh() + 2000 * (margin > 0)  # |asinh| of a float64 is under 711.
