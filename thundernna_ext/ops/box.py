"""Tensor operations that the eager equivalents of the box-constrained operators share."""

import torch
from torch import Tensor


def compute_slack(x: Tensor, direction: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The distance from `x` to the bound on the side of `direction`: finite and not negative."""
    return torch.where(direction > 0, high - x, x - low).clamp(0, torch.finfo(x.dtype).max)


def compute_magnitude(values: Tensor, mask: Tensor | None) -> Tensor:
    """`|values|`, with 0 for NaN and masked elements and the dtype's maximum for infinity."""
    magnitude = values.nan_to_num().abs()
    return magnitude if mask is None else magnitude * mask.view_as(values)


def select_by_weight(keys: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """The fraction of each element that is selected, when the largest positive `keys` of each row
    are taken until their `weights` sum to `target` [N, 1]. Equal keys get equal fractions."""
    weights = weights.where(keys > 0, 0)
    sorted_keys, order = keys.sort(1, descending=True)
    position = (weights.gather(1, order).cumsum(1) < target).sum(1, keepdim=True)
    threshold = sorted_keys.gather(1, position.clamp_max(keys.shape[1] - 1))
    weight_above = weights.where(keys > threshold, 0).sum(1, keepdim=True)
    weight_tied = weights.where(keys == threshold, 0).sum(1, keepdim=True)
    tie_fraction = ((target - weight_above) / weight_tied).nan_to_num().clamp(0, 1)
    fraction = torch.where(keys == threshold, tie_fraction, keys > threshold)
    return fraction.where(keys > 0, 0)


def round_down(value: float | Tensor, dtype: torch.dtype) -> Tensor:
    """The largest finite number of `dtype` that does not exceed `value`."""
    exact = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    near = exact.to(dtype)
    below = near.nextafter(torch.full_like(near, -torch.inf))
    limits = torch.finfo(dtype)
    return torch.where(near > exact, below, near).clamp(limits.min, limits.max)


def round_bounds(
    low: float | Tensor, high: float | Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The widest interval of finite `dtype` values inside [low, high]. Zeros are positive."""
    return 0 - round_down(-low, dtype), 0 + round_down(high, dtype)


def add_toward(origin: Tensor, delta: Tensor, dtype: torch.dtype) -> Tensor:
    """`origin + delta` in `dtype`, rounded toward `origin`, which `dtype` must hold exactly."""
    rounded = (origin + delta).to(dtype)
    sign, value = delta.sign(), rounded.to(delta.dtype)
    # One of the two subtractions is exact, so together they detect rounding away from the origin.
    is_beyond = (sign * (value - origin) > delta.abs()) | (sign * (value - delta) > sign * origin)
    return torch.where(is_beyond, rounded.nextafter(origin.to(dtype)), rounded)
