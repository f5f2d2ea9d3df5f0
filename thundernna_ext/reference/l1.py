"""The L1 ball, by sorting and bisection in float64. Rows are flat: [N, D]."""

import torch
from torch import Tensor


def compute_slack(
    x: Tensor, direction: Tensor, low: float | Tensor, high: float | Tensor
) -> Tensor:
    """How far each element can move along the sign of `direction`."""
    return torch.where(direction > 0, high - x, x - low).clamp_min(0).where(direction != 0, 0)


def fill_in_order(priority: Tensor, capacity: Tensor, total: Tensor) -> Tensor:
    """Distributes `total` [N, 1], filling each element to its capacity in order of `priority`.
    Elements with equal priority are filled in order of index."""
    order = priority.argsort(dim=1, descending=True, stable=True)
    filled = capacity.minimum(total).gather(1, order).cumsum(1).minimum(total)
    amounts = filled.diff(dim=1, prepend=torch.zeros_like(total))
    return torch.zeros_like(capacity).scatter(1, order, amounts)


def compute_steepest_move(
    x: Tensor, grad: Tensor, length: Tensor, low: float | Tensor, high: float | Tensor
) -> Tensor:
    """The move of L1 norm `length` [N, 1] that gains most along `grad` within the bounds."""
    return grad.sign() * fill_in_order(grad.abs(), compute_slack(x, grad, low, high), length)


def project_delta(
    delta: Tensor, origin: Tensor, eps: Tensor, low: float | Tensor, high: float | Tensor
) -> Tensor:
    """The nearest perturbation within the bounds whose L1 norm is at most `eps` [N, 1]."""
    slack = compute_slack(origin, delta, low, high)

    def shrink(shrinkage: Tensor) -> Tensor:
        return (delta.abs() - shrinkage).clamp_min(0).minimum(slack)

    too_small, sufficient = torch.zeros_like(eps), delta.abs().amax(1, keepdim=True)
    sufficient = sufficient.where(shrink(too_small).sum(1, keepdim=True) > eps, 0)
    for _ in range(64):
        middle = (too_small + sufficient) / 2
        is_inside = shrink(middle).sum(1, keepdim=True) <= eps
        too_small = too_small.where(is_inside, middle)
        sufficient = middle.where(is_inside, sufficient)
    return delta.sign() * shrink(sufficient)
