"""`update_`: the best-point copy, the gradient check, and the step with momentum and projection."""

import torch
from torch import Tensor

from .._native import NORMS, register_operator
from .broadcast import copy_where_, flatten_samples, unsqueeze_like
from .eager_step import step_eagerly

_NORM_NAMES = {code: name for name, code in NORMS.items()}


def update_eagerly_(
    x: Tensor,
    x_best: Tensor,
    grad: Tensor | None,
    origin: Tensor,
    low: Tensor,
    high: Tensor,
    eps: Tensor,
    step_size: Tensor | None,
    multipliers: Tensor | None,
    log_odds: Tensor | None,
    iteration: Tensor,
    is_improved: Tensor,
    is_moving: Tensor,
    has_signal: Tensor,
    has_nonfinite_gradient: Tensor,
    x_previous: Tensor | None,
    x_peak: Tensor | None,
    grad_peak: Tensor | None,
    is_peak: Tensor | None,
    should_restore: Tensor | None,
    norm: int,
) -> None:
    def take_step(point: Tensor, direction: Tensor, size: Tensor | float) -> Tensor:
        scale = 0.0 if log_odds is None else log_odds.sigmoid().nan_to_num()
        moved = step_eagerly(point, direction, origin, eps, size, scale, _NORM_NAMES[norm])
        return moved.clamp(low.view(x.shape[1:]), high.view(x.shape[1:]))

    copy_where_(x_best, x, is_improved)
    if grad is None:
        return
    has_signal |= is_moving & flatten_samples(grad.abs() > 0).any(1)
    has_nonfinite_gradient |= is_moving & ~flatten_samples(grad.isfinite()).all(1)
    source = x
    if x_peak is not None:
        assert grad_peak is not None and is_peak is not None and should_restore is not None
        copy_where_(x_peak, x, is_moving & is_peak)
        copy_where_(grad_peak, grad, is_moving & is_peak)
        source = torch.where(unsqueeze_like(should_restore, x), x_peak, x)
        grad = torch.where(unsqueeze_like(should_restore, x), grad_peak, grad)
    if step_size is None:
        return
    if multipliers is not None:
        step_size = step_size * multipliers[(iteration - 1).clamp(0, len(multipliers) - 1)]
    moved = take_step(source, grad, step_size)
    if x_previous is not None:
        blended = (moved - source) * 0.75 + (source + (source - x_previous) * 0.25)
        copy_where_(moved, take_step(blended, torch.zeros_like(x), 0.0), iteration > 1)
        copy_where_(x_previous, source, is_moving)
    copy_where_(x, moved, is_moving)


update_ = register_operator("update_", eager_kernel=update_eagerly_)
