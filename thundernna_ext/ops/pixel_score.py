"""`pixel_score`: dense logits to each sample's segmentation loss, margin and output gradient.

The loss is the mean of a sigmoid of each pixel's margin that saturates twice as fast past 0.
Cross-entropy spends the budget on pixels that are already wrong; this concentrates it on the
decision boundary. The sigmoid's temperature is 1 unless the mean margin is under 1 or over 10. The
gradient follows each pixel's log-odds, which unlike its margin depends on every class.
"""

import torch
from torch import Tensor

from .._native import register_operator
from .score import create_fake_score


def score_pixels_eagerly(
    logits: Tensor, labels: Tensor, targeted: bool, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    sign, classes = -1 if targeted else 1, labels.clamp(0, logits.shape[1] - 1)[:, None]
    is_labeled = classes[:, 0] == labels
    labeled_count = is_labeled.sum(1, keepdim=True).clamp_min(1)
    weights = is_labeled.to(logits.dtype) / labeled_count
    other_logits = logits.scatter(1, classes, -torch.inf)
    margins = sign * (other_logits.amax(1) - logits.gather(1, classes)[:, 0])
    magnitude = (margins.abs().nan_to_num(posinf=0) * weights).sum(1, keepdim=True)
    temperature = magnitude.clamp(1e-30, 1).maximum(magnitude / 10)
    sharpness = (margins >= 0) + 1
    scaled = margins * sharpness / temperature
    loss = ((scaled.sigmoid() - 0.5) / sharpness * weights).sum(1)
    margin = ((margins >= 0) & is_labeled).sum(1).double() / labeled_count[:, 0] - 0.5
    is_valid = (logits < torch.inf).flatten(1).all(1)
    grad_output = logits.new_empty(0, *logits.shape[1:])
    if with_gradient:
        slopes = sign * scaled.sigmoid() * (-scaled).sigmoid() * weights / temperature
        direction = other_logits.softmax(1).nan_to_num().scatter(1, classes, -1.0)
        grad_output = (direction * slopes[:, None]).where(is_valid[:, None, None], 0)
    return loss.double().where(is_valid, torch.nan), margin.where(is_valid, torch.nan), grad_output


# (logits [N, C, P], labels [N, P], targeted, with_gradient), both contiguous
#     -> loss [N] and margin [N] in float64, and the loss's gradient [N, C, P].
# The margin is the adversarial fraction of the labeled pixels minus 0.5; a label outside 0..C-1 is
# ignored. A sample with NaN or +inf has a NaN loss and margin, and a zero gradient.
pixel_score = register_operator("pixel_score", create_fake_score, score_pixels_eagerly)
