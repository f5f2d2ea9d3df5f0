"""`score`: logits to each sample's loss, margin and output gradient."""

import torch
from torch import Tensor

from .._native import LOSSES, register_operator

_LOSS_NAMES = {code: name for name, code in LOSSES.items()}
# DLR treats a class as ruled out if its logit is at most
# -_MASK_RATIO * max(|largest logit|, _MIN_LOGIT_SCALE). That includes masks of -1e4, and excludes
# logits that are merely multiplied by a large number.
_MASK_RATIO, _MIN_LOGIT_SCALE = 100, 50


def gather_logits(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes.unsqueeze(1)).squeeze(1)


def exclude_classes(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes.unsqueeze(1), -torch.inf)


def compute_named_loss(
    logits: Tensor, labels: Tensor, target_classes: Tensor | None, name: str, targeted: bool
) -> Tensor:
    own = gather_logits(logits, labels)
    if name == "ce":  # If every other logit is -inf, `where` discards their NaN gradients.
        others = exclude_classes(logits, labels)
        return others.where(~others.isneginf(), -torch.inf).logsumexp(1) - own
    if name == "logit":
        return -own
    # The clamp ranks a logit of -inf above the excluded label.
    best_other = exclude_classes(logits.clamp_min(torch.finfo(logits.dtype).min), labels).argmax(1)
    if name == "probability_margin":
        probabilities = logits.softmax(1)
        return gather_logits(probabilities, best_other) - gather_logits(probabilities, labels)
    targets = best_other
    if target_classes is not None:
        targets = target_classes.where(target_classes >= 0, best_other)
    if name == "margin":
        return gather_logits(logits, targets) - own

    top_count = 4 if targeted or target_classes is not None else 3
    top = logits.topk(min(top_count, logits.shape[1])).values
    mask_limit = -_MASK_RATIO * top[:, 0].abs().clamp_min(_MIN_LOGIT_SCALE)
    targets = targets.where(gather_logits(logits, targets) > mask_limit, best_other)
    difference = gather_logits(logits, targets) - own
    if logits.shape[1] < top_count:
        return difference
    has_spread = top[:, -1].minimum(own) > mask_limit
    return difference / (top[:, 0] - top[:, 2:].mean(1) + 1e-12).where(has_spread, 1)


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
