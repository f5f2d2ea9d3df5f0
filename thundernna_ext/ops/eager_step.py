"""`ops.step` in plain eager PyTorch."""

import torch
from torch import Tensor

from .broadcast import flatten_samples, unsqueeze_like
from .validation import Amount, Bounds, validate_bounds, validate_mask, validate_step_arguments


@torch.no_grad()
def step(
    x: Tensor,
    grad: Tensor,
    origin: Tensor | None = None,
    *,
    eps: Amount,
    step_size: Amount | None = None,
    rule: str = "reciprocal",
    norm: str = "linf",
    bounds: Bounds | None = (0, 1),
    scale: Amount | None = None,
    mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The contract of `thundernna_ext.ops.step`, one tensor operation at a time."""
    eps, size, scale = validate_step_arguments(
        x, grad, origin, out, eps, step_size, scale, rule, norm
    )
    result = torch.empty_like(x) if out is None else out
    stored, real = x.dtype, torch.promote_types(x.dtype, torch.float32)
    low, high = validate_bounds(bounds)
    floor = (0 - round_down(-low, stored)).to(x.device)
    ceiling = (0 + round_down(high, stored)).to(x.device)
    budget = _sanitize_amount(round_down(eps, real), real, x)
    size, scale = _sanitize_amount(size, real, x), _sanitize_amount(scale, real, x)
    x, grad, origin = x.to(real), grad.to(real), (x if origin is None else origin).to(real)
    if mask is not None:
        grad = grad.where(validate_mask(mask, x), 0)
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

    y = _clamp(
        y,
        _compute_budget_limit(origin, budget, -1, stored),
        _compute_budget_limit(origin, budget, 1, stored),
    )
    return result.copy_(_clamp(y, floor, ceiling))


def _compute_budget_limit(
    origin: Tensor, budget: Tensor, direction: int, dtype: torch.dtype
) -> Tensor:
    """The last `dtype` value in the budget above (direction 1) or below (-1) the origin."""
    limit = (origin + direction * budget).to(dtype)
    wide = limit.to(origin.dtype)
    # Of the two subtractions one is exact, so together they tell whether rounding went outward.
    exceeds_budget = (direction * (wide - origin) > budget) | (
        direction * (wide - direction * budget) > direction * origin
    )
    return torch.where(
        exceeds_budget, limit.nextafter(limit.new_tensor(-direction * torch.inf)), limit
    )


def round_down(value: Amount, dtype: torch.dtype) -> Tensor:
    """The largest finite number of `dtype` that does not exceed `value`."""
    exact = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    near = exact.to(dtype)
    below = near.nextafter(torch.full_like(near, -torch.inf))
    limits = torch.finfo(dtype)
    return torch.where(near > exact, below, near).clamp(limits.min, limits.max)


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
