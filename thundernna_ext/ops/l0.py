"""The projection under L0, a gradient step and a query. Each proposes a new value and a gain for
every element, and keeps the `eps` positions with the largest gains, of equal ones the first. The
kernels select them by bisection, without sorting.

    x, origin       contiguous [N, ...], float32 or float64, viewed as [N, channel_count, positions]
    eps             float64 [N], rounded down
    low, high       flat, one bound for each element of a sample
    is_moving       [N] bool; other rows are not written
    keys            [N] int64: they select each row's random numbers
"""

import torch
from torch import Tensor

from .._native import register_operator
from .broadcast import copy_where_
from .random import random_uniform

MOMENTUM = 0.85
# Each element of a gradient is scaled at random by up to this fraction, or else the points cycle.
GRADIENT_NOISE = 0.35
# Of the random steps, those that stop short of the bounds, for losses that are not monotonic.
INTERIOR_FRACTION = 0.125
KEPT_GAIN, MIN_UNIFORM = 1e12, 1e-6  # The first exceeds the gain of any random move.


def compute_projection_gains(
    x: Tensor, origin: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """`x` clamped, and the squared distance to `x` that each element saves by moving there from
    `origin`. An element that saves nothing, as NaN does, has its origin and a gain of 0."""
    values = x.clamp(low, high)
    move = values - origin
    gains = move * (2 * (x - origin) - move)
    return values.where(gains > 0, origin), gains.where(gains > 0, 0)


def perturb_gradient(grad: Tensor, keys: Tensor | None) -> Tensor:
    """Each sample's largest magnitude becomes 1 and NaN becomes 0. `keys` add noise."""
    rows = grad.flatten(1).nan_to_num()
    peak = rows.abs().amax(1, keepdim=True)
    rows /= peak.where(peak > 0, 1)
    if keys is not None:
        rows *= 1 + GRADIENT_NOISE * random_uniform(keys, rows.shape[1]).to(rows.dtype)
    return rows.view_as(grad)


def draw_heavy_tailed(keys: Tensor, low: Tensor, mask: Tensor | None) -> Tensor:
    """[N, D] numbers of either sign, and zero outside `mask`. Any of them can be the largest,
    whatever factor a gain adds."""
    uniform = random_uniform(keys, len(low)).to(low.dtype)
    numbers = 1 / uniform.abs().clamp_min(MIN_UNIFORM).copysign(uniform)
    return numbers if mask is None else numbers * mask.flatten(1)


def _apply_top_changes(
    values: Tensor, gains: Tensor, origin: Tensor, eps: Tensor, channel_count: int
) -> Tensor:
    """`values` and `gains` are [N, D]. An element without a positive gain keeps its origin."""
    shape = len(origin), channel_count, origin.shape[1:].numel() // channel_count
    gains = gains.where(gains > 0, 0).view(shape)
    totals = sum(gains.unbind(1), gains.new_zeros(())).clamp_max(torch.finfo(gains.dtype).max)
    ranks = totals.argsort(dim=1, descending=True, stable=True).argsort(1)
    is_changed = (ranks + 1 <= eps[:, None])[:, None] & (gains > 0)
    return values.view_as(origin).where(is_changed.view_as(origin), origin)


def _draw_reach(keys: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
    """[N, 1]: the fraction of the distance to a bound that a step moves, and a random bool."""
    uniform = random_uniform(keys + (len(low) << 32), 1).to(low.dtype)  # After the elements' own.
    return (uniform.abs() / INTERIOR_FRACTION).clamp_max(1), uniform < 0


def _move_toward_bounds(
    center: Tensor, direction: Tensor, reach: Tensor | float, low: Tensor, high: Tensor
) -> Tensor:
    bound = high.where(direction > 0, low)
    return (bound + (1 - reach) * (center - bound)).clamp(low, high)


def project_l0_eagerly_(
    x: Tensor, origin: Tensor, eps: Tensor, low: Tensor, high: Tensor, channel_count: int
) -> None:
    """The Euclidean projection."""
    values, gains = compute_projection_gains(x.flatten(1), origin.flatten(1), low, high)
    x.copy_(_apply_top_changes(values, gains, origin, eps, channel_count))


def ascend_l0_eagerly_(
    x: Tensor,
    average: Tensor,
    grad: Tensor,
    is_moving: Tensor,
    keys: Tensor | None,
    origin: Tensor,
    eps: Tensor,
    low: Tensor,
    high: Tensor,
    channel_count: int,
) -> None:
    """Adds `grad` to its running `average`, and moves `x` to the point that maximizes that."""
    noisy = perturb_gradient(grad, keys)
    copy_where_(average, MOMENTUM * average + (1 - MOMENTUM) * noisy, is_moving)
    slopes, center = average.flatten(1), origin.flatten(1)
    reach = 1.0 if keys is None else _draw_reach(keys, low)[0]
    values = _move_toward_bounds(center, slopes, reach, low, high)
    point = _apply_top_changes(values, slopes * (values - center), origin, eps, channel_count)
    copy_where_(x, point, is_moving)


def search_l0_eagerly_(
    x: Tensor,
    accepted: Tensor,
    is_accepted: Tensor,
    is_moving: Tensor,
    keys: Tensor,
    fractions: Tensor,
    mask: Tensor | None,
    origin: Tensor,
    eps: Tensor,
    low: Tensor,
    high: Tensor,
    channel_count: int,
) -> None:
    """Copies `x` to `accepted` where `is_accepted`, and writes the next proposal. That restores
    about `fractions` [N] of the changed positions, at least one, and moves others at random.
    Half of the steps that stop short of the bounds adjust those positions' values instead."""
    copy_where_(accepted, x, is_accepted & is_moving)
    size, center = len(low) // channel_count, origin.flatten(1)
    is_changed = (accepted != origin).view(len(x), channel_count, size).any(1)
    # A restored position has the smallest of the random weights, so another one replaces it.
    priorities = random_uniform(keys, size).abs().to(x.dtype) * is_changed
    limit = priorities.amax(1).minimum((1 - fractions).to(x.dtype))
    is_kept = ((priorities > 0) & (priorities < limit[:, None])).repeat(1, channel_count)
    weights = (draw_heavy_tailed(keys, low, mask) / (high - low)).where(high > low, 0)
    (reach, is_negative), current = _draw_reach(keys, low), accepted.flatten(1)
    values = _move_toward_bounds(center, weights, reach, low, high)
    gains = (weights * (values - center)).masked_fill(is_kept, KEPT_GAIN)
    is_adjusting = is_negative & (reach < 1)
    adjusted = _move_toward_bounds(current, weights, reach * reach, low, high)
    values = current.where(
        is_kept, adjusted.where(weights != 0, current).where(is_adjusting, values)
    )
    gains = gains.where(
        ~is_adjusting, KEPT_GAIN * (priorities > 0).repeat(1, channel_count).to(gains)
    )
    copy_where_(x, _apply_top_changes(values, gains, origin, eps, channel_count), is_moving)


project_l0_ = register_operator("project_l0_", eager_kernel=project_l0_eagerly_)
ascend_l0_ = register_operator("ascend_l0_", eager_kernel=ascend_l0_eagerly_)
search_l0_ = register_operator("search_l0_", eager_kernel=search_l0_eagerly_)
