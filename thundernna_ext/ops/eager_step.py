"""The step kernel's equivalent, for devices that have no compiled one."""

import torch
from torch import Tensor

from .box import add_toward, round_bounds, round_down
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
    if x.numel() == 0:
        return result
    stored, real = x.dtype, torch.promote_types(x.dtype, torch.float32)
    floor, ceiling = (bound.to(x.device) for bound in round_bounds(*bounds, stored))
    budget, size, scale = (_create_column(v, real, x) for v in (round_down(eps, real), size, scale))
    x, grad, origin = (v.reshape(x.shape[:1].numel(), -1).to(real) for v in (x, grad, origin))

    if norm == "linf":
        # The paper's step is 1 / grad. Clipping it to the step size makes it safe near zero.
        move = torch.fmin(1 / (scale * grad.abs()), size)
        move = torch.where(grad > 0, move, torch.where(grad < 0, -move, 0))
        y = x + move
    else:
        # Dividing by the peak first keeps the squares from underflowing.
        grad = grad.nan_to_num()
        grad = grad / grad.abs().amax(1, keepdim=True)
        delta = x - origin + size * (grad / grad.square().sum(1, True).sqrt()).nan_to_num()
        # The margin covers the rounding of the length and of the elements.
        length = delta.square().sum(1, True).sqrt() * (1 + 8 * torch.finfo(real).eps)
        delta = delta * torch.where(length > budget, budget / length, 1)
        y, budget = origin + delta, delta.abs()

    y = _clamp(y, add_toward(origin, -budget, stored), add_toward(origin, budget, stored))
    return result.copy_(_clamp(y, floor, ceiling).view(result.shape))


def _create_column(value: Amount, dtype: torch.dtype, x: Tensor) -> Tensor:
    tensor = torch.as_tensor(value, dtype=dtype, device=x.device)
    return tensor.where(tensor > 0, 0).reshape(-1, 1)


def _clamp(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Unlike `Tensor.clamp`, gives zeros the same sign on every device."""
    value = torch.where(low > value, low, value)
    return torch.where(high < value, high, value)
