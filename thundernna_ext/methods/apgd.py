"""Auto-PGD (Croce and Hein, 2020): momentum, and a step size that halves when progress stalls."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState, MomentumState
from ..core.threat_models import ThreatModel
from ..ops.progress import schedule_apgd_
from .apgd_l1 import ApgdL1, TargetedApgdL1
from .base import Method, get_step_size

RHO = 0.75  # The step size halves if the loss rose in at most this fraction of a window.


def compute_checkpoints(steps: int) -> dict[int, int]:
    """Each step at which progress is checked, with the number of steps since the last check."""
    window, decrement, minimum = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    checkpoints, step = {}, window
    while step < steps:
        checkpoints[step] = window
        window = max(window - decrement, minimum)
        step += window
    return checkpoints


@lru_cache(maxsize=64)
def _create_windows(steps: int, device: torch.device) -> Tensor:
    checkpoints = compute_checkpoints(steps)
    return torch.tensor([checkpoints.get(step, 0) for step in range(steps)], device=device)


@dataclass
class ApgdState(TensorBatch):
    momentum: MomentumState
    step_size: Tensor
    last_loss: Tensor
    peak_loss: Tensor
    checkpoint_loss: Tensor  # `peak_loss` at the last checkpoint.
    increase_count: Tensor  # Steps since the last checkpoint that raised the loss.
    was_halved: Tensor


class Apgd(Method):
    default_steps = 100
    default_random_start = True
    has_strong_first_step = True

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        self.windows = _create_windows(self.steps, threat_model.low.device)

    @staticmethod
    def supports_norm(threat_model: type[ThreatModel]) -> bool:
        return True

    @classmethod
    def select_variant(cls, options: AttackOptions) -> type[Method]:
        if not options.threat_model_type.is_sparse:
            return cls
        return TargetedApgdL1 if cls.target_count else ApgdL1

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> ApgdState:
        x, count, key = state.x, len(state), state.random_key
        if key is not None and state.samples.start is None:
            x.copy_(threat_model.sample_surface_start(state.origin, state.eps, state.mask, key))
        is_peak, should_restore, was_halved = x.new_zeros((3, count), dtype=torch.bool)
        x_previous, x_peak, grad_peak = x.new_empty(3, *x.shape)
        momentum = MomentumState(x_previous, x_peak, grad_peak, is_peak, should_restore)
        last_loss, peak_loss, checkpoint_loss, increase_count = state.eps.new_zeros(4, count)
        losses = last_loss, peak_loss, checkpoint_loss
        return ApgdState(momentum, get_step_size(state, 2), *losses, increase_count, was_halved)

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: ApgdState = state.method_state
        evaluation = oracle.evaluate(state)
        self.track_(state, oracle, evaluation)
        schedule_apgd_(
            *(evaluation.loss, state.iteration, self.windows, state.is_moving, own.step_size),
            *(own.last_loss, own.peak_loss, own.checkpoint_loss, own.increase_count),
            *(own.was_halved, own.momentum.is_peak, own.momentum.should_restore, RHO),
        )
        threat_model.update_(state, evaluation.grad, own.step_size, momentum=own.momentum)


class TargetedApgd(Apgd):
    """APGD toward each of the most probable other classes. Any misclassification counts."""

    target_count = 9
    own_loss = "dlr"

    @staticmethod
    def supports_norm(threat_model: type[ThreatModel]) -> bool:
        return not threat_model.is_discrete
