"""Each sample's scalar bookkeeping for one iteration. core/state.py describes the tensors."""

import torch
from torch import Tensor

from .._native import register_operator
from .broadcast import copy_where_


def track_progress_eagerly_(
    loss: Tensor,
    margin: Tensor,
    is_feasible: Tensor | None,
    iteration: Tensor,
    is_active: Tensor,
    is_candidate: Tensor,
    is_improved: Tensor,
    is_moving: Tensor,
    has_nonfinite_output: Tensor,
    has_signal: Tensor | None,
    best_rank: Tensor,
    best_margin: Tensor,
    best_loss: Tensor,
    initial_margin: Tensor,
    steps: int,
    evaluation_count: int,
    early_stop: bool,
    ranks_by_loss: bool,
) -> None:
    is_first, is_valid = is_active & (iteration == 0), is_active & ~margin.isnan()
    for best in (best_rank, best_margin, best_loss):
        best.masked_fill_(is_first, -torch.inf)
    copy_where_(initial_margin, margin, is_first)
    has_nonfinite_output |= is_active & ~is_valid
    if has_signal is not None:
        has_signal |= is_valid & (margin != initial_margin)
    if is_feasible is not None:
        loss, margin = loss.where(is_feasible, -torch.inf), margin.where(is_feasible, -torch.inf)
    rank = loss.asinh() + 2000 * (margin > 0) if ranks_by_loss else margin
    copy_where_(is_candidate, (margin >= 0) & early_stop, is_active)
    is_best = is_valid & (is_candidate | (rank >= best_rank))
    copy_where_(best_rank, rank, is_best)
    copy_where_(best_margin, margin, is_best)
    copy_where_(best_loss, loss, is_active & (loss > best_loss))
    is_improved.copy_((is_best | is_first) & (True if is_feasible is None else is_feasible))
    is_moving.copy_(is_active & (iteration < steps))
    iteration += is_active
    is_active &= ~is_candidate & (iteration < evaluation_count)


def schedule_apgd_eagerly_(
    loss: Tensor,
    iteration: Tensor,
    windows: Tensor,
    is_moving: Tensor,
    step_size: Tensor,
    last_loss: Tensor,
    peak_loss: Tensor,
    checkpoint_loss: Tensor,
    increase_count: Tensor,
    was_halved: Tensor,
    is_peak: Tensor,
    should_restore: Tensor,
    rho: float,
) -> None:
    is_first = is_moving & (iteration == 1)
    copy_where_(checkpoint_loss, loss, is_first)
    was_halved |= is_first
    increase_count.add_(is_moving & (loss > last_loss)).masked_fill_(is_first, 0)
    copy_where_(last_loss, loss, is_moving)
    is_peak.copy_(is_first | (is_moving & (loss > peak_loss)))
    copy_where_(peak_loss, loss, is_peak)
    window = windows[(iteration - 1).clamp(0, len(windows) - 1)]
    is_checkpoint = is_moving & (window > 0)
    has_stalled = ~was_halved & (peak_loss <= checkpoint_loss)
    should_restore.copy_(is_checkpoint & ((increase_count <= rho * window) | has_stalled))
    copy_where_(was_halved, should_restore, is_checkpoint)
    copy_where_(step_size, step_size / 2, should_restore)
    copy_where_(checkpoint_loss, peak_loss, is_checkpoint)
    increase_count.masked_fill_(is_checkpoint, 0)


track_progress_ = register_operator("track_progress_", eager_kernel=track_progress_eagerly_)
schedule_apgd_ = register_operator("schedule_apgd_", eager_kernel=schedule_apgd_eagerly_)
