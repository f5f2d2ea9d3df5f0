"""The step kernel's equivalent, for devices that have no compiled one."""

import torch
from torch import Tensor

from .box import add_toward, round_bounds, round_down
from .broadcast import flatten_samples, unsqueeze_like
from .validation import Amount, Bounds


@torch.no_grad()
def step_eagerly(
    x: Tensor,
    grad: Tensor,
    origin: Tensor,
    eps: Amount,
    size: Amount,
    scale: Amount,
    norm: str,
    bounds: Bounds = (-torch.inf, torch.inf),
) -> Tensor:
    """`launch_step` under L-infinity or L2, one tensor operation at a time."""
    result = torch.empty_like(x)
    stored, real = x.dtype, torch.promote_types(x.dtype, torch.float32)
    floor, ceiling = (bound.to(x.device) for bound in round_bounds(*bounds, stored))
    budget = _sanitize_amount(round_down(eps, real), real, x)
    size, scale = _sanitize_amount(size, real, x), _sanitize_amount(scale, real, x)
    x, grad, origin = x.to(real), grad.to(real), origin.to(real)
    if x.numel() == 0:
        return result

    if norm == "linf":
        # The paper's step is 1 / grad. Clipping it to the step size makes it safe near zero.
        move = torch.fmin(1 / (scale * grad.abs()), size)
        move = torch.where(grad > 0, move, torch.where(grad < 0, -move, 0))
        y = x + move
    else:
        delta = x - origin + size * _normalize_gradient(grad.nan_to_num())
        # The margin covers the rounding of the length and of the elements.
        length = _compute_length(delta) * (1 + 8 * torch.finfo(real).eps)
        delta = delta * torch.where(length > budget, budget / length, 1)
        y, budget = origin + delta, delta.abs()

    y = _clamp(y, add_toward(origin, -budget, stored), add_toward(origin, budget, stored))
    return result.copy_(_clamp(y, floor, ceiling))


def _sanitize_amount(value: Amount, dtype: torch.dtype, x: Tensor) -> Tensor:
    tensor = torch.as_tensor(value, dtype=dtype, device=x.device)
    tensor = tensor.where(tensor > 0, 0)
    return unsqueeze_like(tensor, x) if tensor.dim() else tensor


def _clamp(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Unlike `Tensor.clamp`, gives zeros the same sign on every device."""
    value = torch.where(low > value, low, value)
    return torch.where(high < value, high, value)


def _compute_length(tensor: Tensor) -> Tensor:
    length = flatten_samples(tensor).square().sum(1).sqrt()
    return unsqueeze_like(length, tensor) if tensor.dim() else length[0]


def _normalize_gradient(grad: Tensor) -> Tensor:
    """Each sample's direction. Dividing by the peak first keeps the squares from underflowing."""
    rows = flatten_samples(grad)
    grad = (rows / rows.abs().amax(1, keepdim=True)).reshape(grad.shape)
    return (grad / _compute_length(grad)).nan_to_num()
