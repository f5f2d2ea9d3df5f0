"""Targeted FAB (Croce and Hein, 2020), with moves found by bisection in float64."""

import torch
from torch import Tensor

from .l1 import compute_slack, fill_in_order
from .search import Search
from .tensors import broadcast_rows, select_rows

_ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}


def run_fab(search: Search) -> Tensor:
    origin, eps = search.origin, search.batch.eps
    x = search.create_surface_start(eps / 2)

    def compute_length(delta: Tensor) -> Tensor:
        return delta.flatten(1).double().norm(_ORDERS[search.options.norm], dim=1)

    search.record(origin, *torch.full((2, len(x)), -torch.inf).to(eps))
    for step in range(search.steps + 1):
        distance = compute_length(x.double() - origin)
        loss, margin, _ = search.evaluate_within(x, distance.maximum(eps), with_gradient=False)
        search.record(x, loss, margin.where(distance <= eps, torch.nan))
        if step == search.steps or not search.active_mask.any():
            break
        x = select_rows(margin > 0, origin.lerp(x, 0.9), x)

        loss, _, grad = search.evaluate_within(x, compute_length(x - origin))
        gain = (grad * (x - origin)).flatten(1).sum(1)
        from_x = _move_to_hyperplane(search, x, grad, -loss)
        from_origin = _move_to_hyperplane(search, origin, grad, gain - loss)
        lengths = [compute_length(move).clamp_min(1e-8) for move in (from_x, from_origin)]
        alpha = broadcast_rows((lengths[0] / sum(lengths)).clamp_max(0.1).to(x.dtype), x)
        x = (x + 1.05 * from_x).lerp(origin + 1.05 * from_origin, alpha)
        x = x.clamp(search.storage.low, search.storage.high).where(search.batch.mask, origin)
    return search.x_best


def _move_to_hyperplane(search: Search, x: Tensor, normal: Tensor, offset: Tensor) -> Tensor:
    """The move of least norm within the bounds with <normal, move> = offset."""
    direction = normal.flatten(1).double() * offset.sign()[:, None]
    weight, target = direction.abs(), offset.abs()[:, None]
    slack = compute_slack(x.flatten(1).double(), direction, search.storage.low, search.storage.high)
    if search.options.norm == "l1":
        sizes = (fill_in_order(weight, weight * slack, target) / weight).nan_to_num()
    else:
        rate = weight if search.options.norm == "l2" else weight.sign()
        # The sizes are min(multiplier * rate, slack). Bisect on the multiplier's logarithm.
        low, high = torch.full_like(target, -200), torch.full_like(target, 200)
        for _ in range(64):
            middle = (low + high) / 2
            is_enough = (weight * slack.minimum(middle.exp() * rate)).sum(1, True) >= target
            low, high = low.where(is_enough, middle), middle.where(is_enough, high)
        sizes = slack.minimum(high.exp() * rate)
    return (sizes * direction.sign()).to(x.dtype).view_as(x)
