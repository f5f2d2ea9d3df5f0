"""`ops.step`, derived from its contract.

Each element has a feasible interval: the reals within the budget of its origin. The result is the
value of the dtype inside that interval, and inside the bounds, that is nearest to `x + move`.
"""

import torch
from torch import Tensor

from ..ops.validation import validate_bounds, validate_mask, validate_step_arguments
from .l1 import compute_steepest_move, project_delta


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
    """The contract of `thundernna_ext.ops.step`."""
    amounts = validate_step_arguments(x, grad, origin, out, eps, step_size, scale, rule, norm)
    origin = x if origin is None else origin
    grad = grad if mask is None else grad.where(validate_mask(mask, x), 0)
    result = compute_step(x, grad, origin, *amounts, norm, *validate_bounds(bounds))
    return (torch.empty_like(x) if out is None else out).copy_(result)


def compute_step(
    x: Tensor,
    grad: Tensor,
    origin: Tensor,
    eps: float | Tensor,
    step_size: float | Tensor,
    scale: float | Tensor,
    norm: str,
    low: float,
    high: float,
) -> Tensor:
    """`step` on validated arguments. `scale` 0 selects the sign rule."""
    if not x.numel():
        return x.clone()
    shape, dtype = x.shape, x.dtype
    x, grad, origin = (v.reshape(shape[:1].numel(), -1).double() for v in (x, grad, origin))
    eps, step_size, scale = (_create_column(v, x) for v in (eps, step_size, scale))
    # The contract's arithmetic, and so its budget, is in float32 unless `x` is wider.
    working = torch.promote_types(dtype, torch.float32)
    radius, roundoff = _round_limit(eps, 1, working), torch.finfo(working).eps

    if norm == "linf":
        reciprocal = (scale.to(working) * grad.to(working).abs()).reciprocal()
        move = reciprocal.fmin(step_size.to(working)) * grad.nan_to_num().sign().to(working)
        point = (x.to(working) + move.where(grad.abs() > 0, 0)).double()
    else:
        # The margins on the radius cover the rounding errors of the elements and of their norm.
        grad = grad.nan_to_num()
        if norm == "l2":
            # Dividing by the largest element keeps the squares from underflowing.
            direction = (grad / grad.abs().amax(1, keepdim=True)).nan_to_num()
            delta = x - origin + step_size * direction / direction.norm(2, 1, True).clamp_min(1)
            length = delta.norm(2, 1, True) * (1 + 8 * roundoff)
            delta = delta.where(length <= radius, delta * radius / length)
        else:
            delta = x + compute_steepest_move(x, grad, step_size, low, high) - origin
            radius = radius * (1 - 4 * roundoff - x.shape[1] * 2.0**-52)
            delta = project_delta(delta, origin, radius, low, high)
        point, radius = origin + delta, delta.abs()

    for side in (-1, 1):
        point = _clip(point, _round_sum(origin, side * radius, side, dtype), side)
    for side, bound in ((-1, low), (1, high)):
        point = _clip(point, 0 + _round_limit(x.new_tensor(bound), side, dtype), side)
    return point.to(dtype).view(shape)


def _create_column(amount: float | Tensor, x: Tensor) -> Tensor:
    """float64 [N, 1]. Negative and NaN amounts count as 0."""
    values = torch.as_tensor(amount, dtype=torch.float64, device=x.device).expand(len(x))
    return values.where(values > 0, 0)[:, None]


def _round_sum(a: Tensor, b: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    """`_round_limit` of the exact `a + b`. Knuth's two-sum gives the float64 sum's exact error."""
    total = a + b
    rounded_b = total - a
    error = (a - (total - rounded_b)) + (b - rounded_b)
    total = torch.where(side * error < 0, total.nextafter(a), total)
    return _round_limit(total, side, dtype)


def _round_limit(limit: Tensor, side: int, dtype: torch.dtype) -> Tensor:
    """The last finite `dtype` value inside an upper (`side` 1) or lower (-1) limit, as float64."""
    nearest, largest = limit.to(dtype), torch.finfo(dtype).max
    inward = nearest.nextafter(nearest.new_tensor(-side * torch.inf))
    is_beyond = side * nearest.double() > side * limit
    return torch.where(is_beyond, inward, nearest).double().clamp(-largest, largest)


def _clip(values: Tensor, limit: Tensor, side: int) -> Tensor:
    """Replaces the values strictly beyond `limit`, so that NaN and the sign of a zero are kept."""
    return torch.where(side * values > side * limit, limit, values)
