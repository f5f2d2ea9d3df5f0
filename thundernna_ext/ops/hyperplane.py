"""The move of least norm to a hyperplane within a box."""

import torch
from torch import Tensor

from .._native import NORMS, register_operator
from .box import compute_magnitude, compute_slack, select_by_weight


def move_to_hyperplane_eager(
    x: Tensor,
    normal: Tensor,
    offset: Tensor,
    low: Tensor,
    high: Tensor,
    mask: Tensor | None,
    norm: int,
    out: Tensor,
) -> None:
    """Writes to `out` each sample's move of least norm with `<normal, move> = offset` that keeps
    `x` in the box. If there is none, every element with a nonzero normal moves to its bound.

    Args:
        x, normal: contiguous [N, ...], both float32 or both float64. NaN in `normal` counts as 0.
        offset: float64 [N]. NaN counts as 0.
        low, high: flat bounds with one entry for each feature, in the dtype of `x`.
        mask: bool, like `x`. Elements where it is False do not move.
        norm: a value of `NORMS`.
    """
    if x.numel() == 0:
        return
    offset = offset[:, None].nan_to_num()
    direction = normal.view(len(x), -1).nan_to_num().double() * offset.sign()
    slack = compute_slack(x.view(len(x), -1), direction, low, high).double()
    weight = compute_magnitude(direction, mask).where(slack > 0, 0)
    max_weight = weight.amax(1, keepdim=True)
    weight, target = (weight / max_weight).nan_to_num(), (offset.abs() / max_weight).nan_to_num()
    # No element needs more than the move that alone reaches the target. This keeps the sums finite.
    slack = slack.minimum(target / weight).where(weight > 0, 0)

    if norm == NORMS["l1"]:
        sizes = slack * select_by_weight(weight, weight * slack, target)
    else:
        # The sizes are min(multiplier * rate, slack). Assuming that the first k elements saturate
        # gives a lower bound on the multiplier for each k, and the right k gives the multiplier.
        rate = weight if norm == NORMS["l2"] else weight.sign()
        order = (slack / rate).nan_to_num().argsort(1)
        gain = (weight * slack).gather(1, order)
        saturated_gain = torch.nn.functional.pad(gain.cumsum(1), (1, -1))
        slope = (weight * rate).gather(1, order).flip(1).cumsum(1).flip(1)
        multiplier = ((target - saturated_gain) / slope).nan_to_num().amax(1, keepdim=True)
        sizes = (multiplier * rate).minimum(slack)
    out.copy_((sizes * direction.sign()).view_as(out))


move_to_hyperplane = register_operator("move_to_hyperplane", eager_kernel=move_to_hyperplane_eager)
