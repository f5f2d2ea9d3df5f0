"""The projection under L0, and the two steps that end in it. The kernels select the positions by
bisection, without sorting. Only rows with `is_moving` [N] are written, and `keys` [N] select each
row's random numbers."""

import torch
from torch import Tensor

from .._native import register_operator
from .broadcast import copy_where_
from .random import random_uniform

MOMENTUM = 0.85
# Each element of a gradient is scaled at random by up to this fraction, or else the points cycle.
GRADIENT_NOISE = 0.35
# In multiples of the range of values: a step that reaches the bounds, and one that also outweighs
# every random move.
SATURATING_SCALE, KEPT_SCALE = 1e4, 1e9
MIN_UNIFORM = 1e-6


def compute_gains(x: Tensor, origin: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """`x` clamped, and the squared distance to `x` that each element saves by moving there from
    `origin`. An element that saves nothing, as NaN does, has its origin and a gain of 0."""
    clamped = x.clamp(low, high)
    move = clamped - origin
    gains = move * (2 * (x - origin) - move)
    return clamped.where(gains > 0, origin), gains.where(gains > 0, 0)


def project_l0_eagerly_(
    x: Tensor, origin: Tensor, eps: Tensor, low: Tensor, high: Tensor, channel_count: int
) -> None:
    """Keeps the `eps` positions with the largest gains, and of equal ones the first.

    Args:
        x, origin: contiguous [N, ...], float32 or float64, viewed as [N, channel_count, positions].
        eps: float64 [N], rounded down.
        low, high: flat bounds with one entry for each feature, in the dtype of `x`.
    """
    shape = len(x), channel_count, len(low) // channel_count
    x, origin = x.view(shape), origin.view(shape)
    clamped, gains = compute_gains(x, origin, low.view(shape[1:]), high.view(shape[1:]))
    totals = sum(gains.unbind(1), gains.new_zeros(())).clamp_max(torch.finfo(x.dtype).max)
    ranks = totals.argsort(dim=1, descending=True, stable=True).argsort(1)
    x.copy_(clamped.where((ranks + 1 <= eps[:, None])[:, None], origin))


def perturb_gradient(grad: Tensor, keys: Tensor | None) -> Tensor:
    """Each sample's largest magnitude becomes 1 and NaN becomes 0. `keys` add noise."""
    rows = grad.flatten(1).nan_to_num()
    peak = rows.abs().amax(1, keepdim=True)
    rows /= peak.where(peak > 0, 1)
    if keys is not None:
        rows *= 1 + GRADIENT_NOISE * random_uniform(keys, rows.shape[1]).to(rows.dtype)
    return rows.view_as(grad)


def draw_moves(keys: Tensor, low: Tensor, high: Tensor, mask: Tensor | None) -> Tensor:
    """[N, D] moves beyond random bounds. Their lengths have a heavy tail, so that a projection can
    select any of them."""
    uniform = random_uniform(keys, len(low)).to(low.dtype)
    moves = (high - low) / uniform.abs().clamp_min(MIN_UNIFORM).copysign(uniform)
    return moves if mask is None else moves * mask.flatten(1)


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
    """Adds `grad` to its running `average`, and moves `x` to the vertex that maximizes that."""
    value = perturb_gradient(grad, keys)
    copy_where_(average, MOMENTUM * average + (1 - MOMENTUM) * value, is_moving)
    target = origin + average * ((high - low).max() * SATURATING_SCALE)
    project_l0_eagerly_(target, origin, eps, low, high, channel_count)
    copy_where_(x, target, is_moving)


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
    about `fractions` [N] of the changed positions, at least one, and moves others at random."""
    copy_where_(accepted, x, is_accepted & is_moving)
    shape = len(x), channel_count, len(low) // channel_count
    delta = (accepted - origin).view(shape)
    # A restored position has the shortest of the random moves, so another one replaces it.
    priorities = random_uniform(keys, shape[2]).abs().to(x.dtype) * (delta != 0).any(1)
    limit = priorities.amax(1).minimum((1 - fractions).to(x.dtype))
    is_kept = (priorities > 0) & (priorities < limit[:, None])
    kept = delta.sign() * ((high - low).view(shape[1:]) * KEPT_SCALE)
    moves = kept.where(is_kept[:, None], draw_moves(keys, low, high, mask).view(shape))
    project_l0_eagerly_(target := origin + moves.view_as(x), origin, eps, low, high, channel_count)
    copy_where_(x, target, is_moving)


project_l0_ = register_operator("project_l0_", eager_kernel=project_l0_eagerly_)
ascend_l0_ = register_operator("ascend_l0_", eager_kernel=ascend_l0_eagerly_)
search_l0_ = register_operator("search_l0_", eager_kernel=search_l0_eagerly_)
