"""APGD under the L1 norm (Croce and Hein, 2021): top-k sign steps whose sparsity and size adapt,
within a radius that shrinks from three times the budget to the budget."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState, MomentumState
from ..core.threat_models import ThreatModel
from ..ops.broadcast import copy_where_, unsqueeze_like
from ..ops.l1_step import step_l1_
from ..ops.random import sample_gaussian
from .base import get_step_size
from .exterior import ExteriorPointMethod

MIN_STEPS_TO_SHRINK = 10  # A shorter run stays within the budget throughout.
INITIAL_DENSITY = 0.2  # The fraction of elements that the first step from the origin moves.
DECAY = 1.5  # Divides the step size at a checkpoint, and the nonzero count to give k.
MIN_STEP_FRACTION = 0.1
RESTORE_RATIO = 0.95  # The step size resets if the nonzero count falls below this ratio.


@lru_cache(maxsize=64)
def _create_schedule(steps: int, device: torch.device) -> Tensor:
    """For each of the `steps + 1` points: its radius over the budget, and whether it is the first
    of a phase, a checkpoint, and the last of a phase."""
    length = -(-3 * steps // 10)
    phases = [(3, length), (2, length)] if steps >= MIN_STEPS_TO_SHRINK else []
    phases.append((1, steps + 1 - len(phases) * length))
    rows = [
        (multiple, index == 0, index > 0 and index % max(count // 25, 1) == 0, index == count - 1)
        for multiple, count in phases
        for index in range(count)
    ]
    return torch.tensor(rows, dtype=torch.int64, device=device)


@dataclass
class ApgdL1State(TensorBatch):
    peak: MomentumState  # The point with the highest loss of this phase.
    max_step_size: Tensor  # Of the last phase.
    step_size: Tensor
    top_k: Tensor
    peak_loss: Tensor
    peak_nonzero_count: Tensor
    checkpoint_nonzero_count: Tensor  # `peak_nonzero_count` at the last checkpoint.


class ApgdL1(ExteriorPointMethod):
    default_steps = 100
    default_random_start = True

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        self.schedule = _create_schedule(self.steps, threat_model.low.device)

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> ApgdL1State:
        x, origin, count = state.x, state.origin, len(state)
        if state.samples.start is None:
            if state.random_key is not None:  # Noise of unit variance projects to a sparse start.
                torch.add(origin, sample_gaussian(origin, state.mask, state.random_key), out=x)
            threat_model.project_(x, origin, state.eps * self.schedule[0, 0])
        state.x_best.copy_(origin)
        flags = x.new_zeros((2, count), dtype=torch.bool)
        peak = MomentumState(None, torch.zeros_like(x), torch.zeros_like(x), *flags)
        return ApgdL1State(peak, get_step_size(state, 1), *state.eps.new_zeros(5, count))

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: ApgdL1State = state.method_state
        multiple, *flags = self.schedule[state.iteration.clamp_max(self.steps)].unbind(1)
        evaluation = self.evaluate_within(state, oracle, state.eps * multiple, with_gradient=True)
        assert evaluation.grad is not None
        self.track_(state, oracle, evaluation, multiple == 1)
        is_first, is_checkpoint, is_last = (state.is_moving & flag.bool() for flag in flags)
        self._adapt_(state, evaluation.loss, own.max_step_size * multiple, is_first, is_checkpoint)
        threat_model.update_(state, evaluation.grad, momentum=own.peak)

        # The next phase starts from the projection of this phase's peak.
        should_restore = own.peak.should_restore | is_last
        copy_where_(state.x, own.peak.x_peak, should_restore)
        grad = own.peak.grad_peak.where(unsqueeze_like(should_restore, state.x), evaluation.grad)
        step_size = own.step_size * (state.is_moving & ~is_last)
        infinity = torch.full_like(threat_model.high, torch.inf)
        step_l1_(state.x, grad, step_size, own.top_k, -infinity, infinity, None)
        radius = state.eps * self.schedule[state.iteration.clamp_max(self.steps), 0]
        threat_model.project_(state.x, state.origin, radius.where(state.is_moving, torch.inf))

    @staticmethod
    def _adapt_(
        state: BatchState,
        loss: Tensor,
        max_step_size: Tensor,
        is_first: Tensor,
        is_checkpoint: Tensor,
    ) -> None:
        """Updates the flags of the peak, the step size and k."""
        own: ApgdL1State = state.method_state
        is_peak = own.peak.is_peak.copy_(is_first | (state.is_moving & (loss > own.peak_loss)))
        copy_where_(own.peak_loss, loss, is_peak)
        nonzero_count = (state.x - state.origin).sign_().abs_().flatten(1).sum(1).double()
        copy_where_(own.peak_nonzero_count, nonzero_count, is_peak)

        count = own.peak_nonzero_count
        is_sparser = count < RESTORE_RATIO * own.checkpoint_nonzero_count
        should_restore = own.peak.should_restore.copy_(is_checkpoint & is_sparser)
        decayed = (own.step_size / DECAY).maximum(MIN_STEP_FRACTION * max_step_size)
        top_k = (count / DECAY).where(count > 0, INITIAL_DENSITY * state.x.shape[1:].numel())
        is_due = is_first | is_checkpoint
        copy_where_(own.step_size, max_step_size.where(is_first | should_restore, decayed), is_due)
        copy_where_(own.top_k, top_k.ceil(), is_due)
        copy_where_(own.checkpoint_nonzero_count, count, is_due)


class TargetedApgdL1(ApgdL1):
    own_loss = "dlr"
