"""`ops.step` in plain eager PyTorch."""

import torch
from torch import Tensor

from ..ops.validation import validate_bounds, validate_mask, validate_step_arguments
from .l1 import compute_steepest_move, project_delta
from .tensors import broadcast_rows


@torch.no_grad()
def step(
    x: Tensor,
    grad: Tensor,
    origin: Tensor | None = None,
    *,
    eps: float | Tensor,
    step_size: float | Tensor | None = None,
    rule: str = "reciprocal",
    norm: str = "linf",
    bounds: tuple[float, float] | None = (0, 1),
    scale: float | Tensor | None = None,
    mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The contract of `thundernna_ext.ops.step`, one tensor operation at a time."""
    eps, step_size, scale = validate_step_arguments(
        x, grad, origin, out, eps, step_size, scale, rule, norm
    )
    low, high = validate_bounds(bounds)
    if mask is not None:
        grad = grad.where(validate_mask(mask, x), 0)
    result = torch.empty_like(x) if out is None else out
    if x.numel() == 0:
        return result
    origin = x if origin is None else origin
    return result.copy_(compute_step(x, grad, origin, eps, step_size, scale, norm, low, high))


def compute_step(
    x: Tensor,
    grad: Tensor,
    origin: Tensor,
    eps: float | Tensor,
    step_size: float | Tensor,
    scale: float | Tensor,
    norm: str,
    low: float | Tensor,
    high: float | Tensor,
) -> Tensor:
    """`step` on validated arguments. `scale` 0 selects the sign rule."""
    storage_dtype, dtype = x.dtype, torch.promote_types(x.dtype, torch.float32)
    low = (0 - _round_down(-low, storage_dtype)).to(x.device)
    high = (0 + _round_down(high, storage_dtype)).to(x.device)
    radius = _to_nonnegative(_round_down(eps, dtype), dtype, x)
    step_size, scale = _to_nonnegative(step_size, dtype, x), _to_nonnegative(scale, dtype, x)
    x, grad, origin = x.to(dtype), grad.to(dtype), origin.to(dtype)

    if norm == "linf":
        # The paper's step is 1 / grad. Clipping it to step_size keeps it finite near zero.
        magnitude = torch.fmin(1 / (scale * grad.abs()), step_size)
        y = x + torch.where(grad > 0, magnitude, torch.where(grad < 0, -magnitude, 0))
    elif norm == "l1":
        rows, slopes, centers = (_flatten_rows(v).double() for v in (x, grad.nan_to_num(), origin))
        length, budget = (
            v.double().reshape(-1, 1).expand(len(rows), 1) for v in (step_size, radius)
        )
        rows = rows + compute_steepest_move(rows, slopes, length, low, high)
        # The factor covers the rounding errors of the elements and of their sum.
        budget = budget * (1 - 4 * torch.finfo(dtype).eps - rows.shape[1] * 2.0**-52)
        delta = project_delta(rows - centers, centers, budget, low, high).to(dtype).view(x.shape)
        y, radius = origin + delta, delta.abs()
    else:
        delta = x - origin + step_size * _normalize_rows(grad.nan_to_num())
        # The factor covers the rounding errors of the norm and of the elements.
        length = _compute_l2_norm(delta) * (1 + 8 * torch.finfo(dtype).eps)
        delta = delta * torch.where(length > radius, radius / length, 1)
        y, radius = origin + delta, delta.abs()

    lower, upper = (_compute_ball_limit(origin, radius, sign, storage_dtype) for sign in (-1, 1))
    return _clamp(_clamp(y, lower, upper), low, high).to(storage_dtype)


def _compute_ball_limit(origin: Tensor, radius: Tensor, sign: int, dtype: torch.dtype) -> Tensor:
    """`origin + sign * radius` in `dtype`, rounded toward `origin`."""
    limit = (origin + sign * radius).to(dtype)
    widened = limit.to(origin.dtype)
    # One of the two subtractions is exact, so together they detect outward rounding.
    is_outside = (sign * (widened - origin) > radius) | (
        sign * (widened - sign * radius) > sign * origin
    )
    return torch.where(is_outside, limit.nextafter(limit.new_tensor(-sign * torch.inf)), limit)


def _round_down(value: float | Tensor, dtype: torch.dtype) -> Tensor:
    """The largest finite number of `dtype` that does not exceed `value`."""
    exact = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    nearest = exact.to(dtype)
    predecessor = nearest.nextafter(torch.full_like(nearest, -torch.inf))
    limits = torch.finfo(dtype)
    return torch.where(nearest > exact, predecessor, nearest).clamp(limits.min, limits.max)


def _to_nonnegative(value: float | Tensor, dtype: torch.dtype, x: Tensor) -> Tensor:
    tensor = torch.as_tensor(value, dtype=dtype, device=x.device)
    return broadcast_rows(tensor.where(tensor > 0, 0), x)


def _clamp(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Unlike `Tensor.clamp`, gives zeros the same sign on every device."""
    value = torch.where(low > value, low, value)
    return torch.where(high < value, high, value)


def _flatten_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor) if tensor.dim() else 1, -1)


def _compute_l2_norm(tensor: Tensor) -> Tensor:
    norm = _flatten_rows(tensor).square().sum(1).sqrt()
    return broadcast_rows(norm, tensor) if tensor.dim() else norm[0]


def _normalize_rows(grad: Tensor) -> Tensor:
    """Scales each sample to unit L2 norm. Dividing by its maximum first prevents underflow."""
    rows = _flatten_rows(grad)
    grad = (rows / rows.abs().amax(1, keepdim=True)).reshape(grad.shape)
    return (grad / _compute_l2_norm(grad)).nan_to_num()
