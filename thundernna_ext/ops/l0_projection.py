"""The Euclidean projection on the inputs within a box that differ from the origin at few
positions. The kernel selects them by bisection, without sorting."""

import torch
from torch import Tensor

from .._native import register_operator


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


project_l0_ = register_operator("project_l0_", eager_kernel=project_l0_eagerly_)
