"""Log-odds from a detector's scores. Unlike a score, they keep their gradient near 0 and 1."""

import torch
from torch import Tensor

ABSENT_LOGIT = -100.0  # Of padding, and of the background class.


def convert_scores(scores: Tensor) -> Tensor:
    """The clamp passes the gradient on, so that a saturated score can still move."""
    clamped = scores.detach().clamp(1e-30, 1 - 2**-24)
    return (clamped + (scores - scores.detach())).logit()


def convert_class_logits(logits: Tensor) -> Tensor:
    """The log-odds of each class under a softmax over the last dimension."""
    log_scores, top_classes = logits.log_softmax(-1), logits.argmax(-1, keepdim=True)
    top_rest = log_scores.scatter(-1, top_classes, -torch.inf).logsumexp(-1, keepdim=True)
    # Every other class has a score of at most one half, whose complement is accurate.
    rest = log_scores.scatter(-1, top_classes, -1.0).exp().neg().log1p()
    return log_scores - rest.scatter(-1, top_classes, top_rest)
