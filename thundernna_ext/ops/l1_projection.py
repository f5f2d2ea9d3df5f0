"""The Euclidean projection on the intersection of an L1 ball and a box."""

import torch
from torch import Tensor

from .._native import register_operator
from .box import add_toward, compute_magnitude, compute_slack


def project_l1_eager_(
    x: Tensor, origin: Tensor, eps: Tensor, low: Tensor, high: Tensor, mask: Tensor | None
) -> None:
    """Projects each sample of `x`. Its L1 distance to `origin` is then at most `eps` in float64.

    Args:
        x, origin: contiguous [N, ...], float32 or float64. NaN in `x` becomes `origin`.
        eps: float64 [N].
        low, high: flat bounds with one entry for each feature, in the dtype of `x`.
        mask: bool, like `x`. Elements where it is False become `origin`.
    """
    if x.numel() == 0:
        return
    rows, origin = x.view(len(x), -1), origin.view(len(x), -1).double()
    center = origin.clamp(low, high)
    if mask is not None:
        center = center.where(mask.view_as(rows), origin)
    margin = 4 * torch.finfo(x.dtype).eps + rows.shape[1] * torch.finfo(torch.float64).eps
    budget = eps[:, None] * (1 - margin) - (center - origin).abs().sum(1, keepdim=True)
    delta = (rows - center).nan_to_num()
    magnitude = compute_magnitude(delta, mask)
    slack = compute_slack(center, delta, low, high).minimum(magnitude)

    # The sum of the sizes is linear between these knots. Bisect for the two around the budget.
    knots = torch.cat([magnitude, magnitude - slack, torch.zeros_like(budget)], 1).sort(1).values

    def compute_sizes(knot_index: Tensor) -> Tensor:
        return (magnitude - knots.gather(1, knot_index)).clamp_min(0).minimum(slack)

    left = torch.zeros_like(budget, dtype=torch.int64)
    right = left + knots.shape[1] - 1
    for _ in range(knots.shape[1].bit_length()):
        middle = (left + right) // 2
        exceeds = compute_sizes(middle).sum(1, keepdim=True) > budget
        left, right = middle.where(exceeds, left), right.where(exceeds, middle)
    min_sizes, max_sizes = compute_sizes(right), compute_sizes(left)
    min_sum, max_sum = min_sizes.sum(1, keepdim=True), max_sizes.sum(1, keepdim=True)
    weight = ((budget - min_sum) / (max_sum - min_sum)).nan_to_num().clamp(0, 1)
    sizes = min_sizes + weight * (max_sizes - min_sizes)
    projected = add_toward(center, sizes * delta.sign(), x.dtype).clamp(low, high)
    rows.copy_(projected.where(sizes > 0, center).where(budget >= 0, origin))


project_l1_ = register_operator("project_l1_", eager_kernel=project_l1_eager_)
