"""Each sample's scalar bookkeeping for one iteration. core/state.py describes the tensors."""

import torch
from torch import Tensor

from .._native import register_operator


def _assign_where_(destination: Tensor, condition: Tensor, value: Tensor | float) -> None:
    destination.copy_(torch.where(condition, value, destination))


def track_progress_eagerly_(
    loss: Tensor,
    margin: Tensor,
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
    _assign_where_(initial_margin, is_first, margin)
    has_nonfinite_output |= is_active & ~is_valid
    if has_signal is not None:
        has_signal |= is_valid & (margin != initial_margin)
    rank = loss.asinh() + 2000 * (margin > 0) if ranks_by_loss else margin
    _assign_where_(is_candidate, is_active, (margin >= 0) & early_stop)
    is_best = is_valid & (is_candidate | (rank >= best_rank))
    _assign_where_(best_rank, is_best, rank)
    _assign_where_(best_margin, is_best, margin)
    _assign_where_(best_loss, is_active & (loss > best_loss), loss)
    is_improved.copy_(is_best | is_first)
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
    _assign_where_(checkpoint_loss, is_first, loss)
    was_halved |= is_first
    increase_count.add_(is_moving & (loss > last_loss)).masked_fill_(is_first, 0)
    _assign_where_(last_loss, is_moving, loss)
    is_peak.copy_(is_first | (is_moving & (loss > peak_loss)))
    _assign_where_(peak_loss, is_peak, loss)
    window = windows[(iteration - 1).clamp(0, len(windows) - 1)]
    is_checkpoint = is_moving & (window > 0)
    has_stalled = ~was_halved & (peak_loss <= checkpoint_loss)
    should_restore.copy_(is_checkpoint & ((increase_count <= rho * window) | has_stalled))
    _assign_where_(was_halved, is_checkpoint, should_restore)
    _assign_where_(step_size, should_restore, step_size / 2)
    _assign_where_(checkpoint_loss, is_checkpoint, peak_loss)
    increase_count.masked_fill_(is_checkpoint, 0)


track_progress_ = register_operator("track_progress_", eager_kernel=track_progress_eagerly_)
schedule_apgd_ = register_operator("schedule_apgd_", eager_kernel=schedule_apgd_eagerly_)
