"""The sparse ascent step of the L1 attacks."""

import torch
from torch import Tensor

from .._native import register_operator
from .box import add_toward, compute_magnitude, compute_slack, round_bounds, select_by_weight
from .l1_projection import project_l1_


def step_l1_eager_(
    x: Tensor,
    grad: Tensor,
    step_size: Tensor,
    top_k: Tensor | None,
    low: Tensor,
    high: Tensor,
    mask: Tensor | None,
) -> None:
    """Moves each sample of `x` by `step_size` in L1 norm, without projecting it.

    Elements move along the sign of `grad` in order of its magnitude, each by at most
    `step_size / top_k` and at most to its bound. `top_k=None` counts as 1: the steepest ascent
    within the box. With infinite bounds this is the top-k step of APGD-L1.

    Args:
        x, grad: contiguous [N, ...], both float32 or both float64. Zero and NaN do not move.
        step_size, top_k: float64 [N].
        low, high: flat bounds with one entry for each feature, in the dtype of `x`.
        mask: bool, like `x`. Elements where it is False do not move.
    """
    if x.numel() == 0:
        return
    rows, grad = x.view(len(x), -1), grad.view(len(x), -1).nan_to_num()
    length = step_size[:, None].nan_to_num().clamp_min(0)
    max_move = length if top_k is None else length / top_k[:, None].clamp_min(1)
    capacity = compute_slack(rows, grad, low, high).minimum(max_move)
    fraction = select_by_weight(compute_magnitude(grad, mask), capacity, length)
    rows.add_(fraction * capacity * grad.sign())


def compute_projected_l1_step(
    x: Tensor,
    grad: Tensor,
    origin: Tensor,
    eps: float | Tensor,
    step_size: float | Tensor,
    bounds: tuple[float, float],
    mask: Tensor | None,
) -> Tensor:
    """`ops.step(norm="l1")` on validated arguments of any floating-point dtype and layout."""
    result = torch.empty_like(x)
    if x.numel() == 0:
        return result
    dtype, row_count = torch.promote_types(x.dtype, torch.float32), len(x) if x.dim() else 1

    def copy_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        rows = tensor.detach().expand_as(x).reshape(row_count, -1)
        return rows.to(dtype, memory_format=torch.contiguous_format, copy=True)

    def expand_amount(amount: float | Tensor) -> Tensor:
        values = torch.as_tensor(amount, dtype=torch.float64, device=x.device)
        return values.detach().expand(row_count).contiguous()

    rows, origin = copy_rows(x, dtype), copy_rows(origin, dtype)
    mask = None if mask is None else copy_rows(mask, torch.bool)
    # The bounds are rounded inward to the dtype of x, so that storing the result cannot cross them.
    limits = torch.stack(round_bounds(*bounds, x.dtype)).to(x.device)
    low, high = limits.to(dtype)[:, None].repeat(1, rows.shape[1])

    step_l1_(rows, copy_rows(grad, dtype), expand_amount(step_size), None, low, high, mask)
    # As in the other norms, a masked element takes no step but keeps its offset from the origin.
    project_l1_(rows, origin, expand_amount(eps), low, high, None)
    if dtype != x.dtype:
        rows = add_toward(origin.double(), rows.double() - origin, x.dtype)
    return result.copy_(rows.view(x.shape))


step_l1_ = register_operator("step_l1_", eager_kernel=step_l1_eager_)
