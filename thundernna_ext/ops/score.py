"""`score`: logits to each sample's loss, margin and output gradient."""

import torch
from torch import Tensor

from .._native import LOSSES, register_operator

_LOSS_NAMES = {code: name for name, code in LOSSES.items()}


def gather_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes.unsqueeze(1)).squeeze(1)


def exclude_classes(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes.unsqueeze(1), -torch.inf)


def compute_named_loss(
    logits: Tensor, labels: Tensor, target_classes: Tensor | None, name: str, targeted: bool
) -> Tensor:
    others, own = exclude_classes(logits, labels), gather_logits(logits, labels)
    if name == "ce":
        return others.logsumexp(1) - own
    if name == "logit":
        return -own
    if name == "probability_margin":
        probabilities = logits.softmax(1)
        return gather_logits(probabilities, others.argmax(1)) - gather_logits(probabilities, labels)
    targets = others.argmax(1)
    if target_classes is not None:
        targets = target_classes.where(target_classes >= 0, targets)
    top_count = 4 if targeted or target_classes is not None else 3
    difference = gather_logits(logits, targets) - own
    if name == "margin" or logits.shape[1] < top_count:
        return difference
    top = logits.topk(top_count).values
    return difference / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


def score_eagerly(
    logits: Tensor,
    labels: Tensor,
    target_classes: Tensor | None,
    loss: int,
    targeted: bool,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    name, sign, exact = _LOSS_NAMES[loss], -1 if targeted else 1, logits.double()
    is_valid = (logits < torch.inf).all(1) & (labels >= 0) & (labels < logits.shape[1])
    labels = labels.where(is_valid, 0)
    losses, compute_vjp = torch.func.vjp(  # type: ignore[misc]
        lambda z: sign * compute_named_loss(z, labels, target_classes, name, targeted), exact
    )
    margins = sign * compute_named_loss(exact, labels, None, "margin", targeted)
    weights = torch.ones_like(losses)
    if name == "probability_margin":
        weights = 1 / compute_named_loss(exact, labels, None, "ce", False).sigmoid()
    grad_output = (
        compute_vjp(weights)[0].where(is_valid[:, None], 0) if with_gradient else exact[:0]
    )
    losses, margins = (v.where(is_valid, torch.nan).to(logits.dtype) for v in (losses, margins))
    return losses.double(), margins.double(), grad_output.to(logits.dtype, copy=True)


def create_fake_score(logits: Tensor, *arguments: object) -> tuple[Tensor, Tensor, Tensor]:
    """The last argument is `with_gradient`."""
    losses = logits.new_empty(logits.shape[0], dtype=torch.float64)
    row_count = logits.shape[0] if arguments[-1] else 0
    return losses, torch.empty_like(losses), logits.new_empty(row_count, *logits.shape[1:])


# (logits, labels, target_classes, LOSSES[name], targeted, with_gradient)
#     -> loss [N] and margin [N] in float64, and the loss's gradient [N, C].
# A row with NaN, +inf or a label out of range has a NaN loss and margin, and a zero gradient.
score = register_operator("score", create_fake_score, score_eagerly)
