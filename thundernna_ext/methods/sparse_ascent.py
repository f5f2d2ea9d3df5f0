"""Gradient ascent under L0. Each point maximizes a running average of the
gradients: its `eps` values or pixels with the largest gains, moved to their bounds or,
in some steps of a random run, toward them."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossEvaluation, LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..core.threat_models.l0 import L0ThreatModel
from ..ops.broadcast import copy_where_
from ..ops.l0 import ascend_l0_
from .base import Method, get_step_keys
from .decision import NearestPoint

MIN_STEPS_TO_SHRINK = 20
# In `CountDescent` they multiply the budget at each step before a success, and at each success.
_GROWTH, _DECAY = 1.5, 0.95


@lru_cache(maxsize=64)
def _create_multiples(initial: int, steps: int, device: torch.device) -> Tensor:
    """Each point's size over the budget. It falls from `initial` to 1 in half of the steps."""
    multiples = [initial ** max(1 - 2 * step / steps, 0) for step in range(steps + 1)]
    return torch.tensor([1, *multiples], dtype=torch.float64, device=device)


@dataclass
class SparseState(TensorBatch):
    average: Tensor  # Of the gradients.
    budget: Tensor
    best_distance: Tensor  # Only `CountDescent` uses it.


class SparseAscent(Method):
    initial_multiple: ClassVar[int] = 1

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        self.multiples = _create_multiples(
            self.initial_multiple, self.steps, threat_model.low.device
        )

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SparseState:
        no_distance = torch.full_like(state.eps, torch.inf)
        return SparseState(torch.zeros_like(state.x), state.eps.clone(), no_distance)

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        assert isinstance(threat_model, L0ThreatModel)
        evaluation = oracle.evaluate(state)
        self.record_point_(state, oracle, evaluation, self.multiples[state.iteration] == 1)
        threat_model.update_(state, evaluation.grad)
        self.move_(state, evaluation.grad, state.is_moving, threat_model)

    def move_(
        self, state: BatchState, grad: Any, is_moving: Tensor, threat_model: L0ThreatModel
    ) -> None:
        own: SparseState = state.method_state
        ascend_l0_(
            *(state.x, own.average, grad, is_moving, get_step_keys(state)),
            *(state.origin, own.budget * self.multiples[state.iteration]),
            *(threat_model.low, threat_model.high, threat_model.channel_count),
        )

    def finish_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        evaluation = oracle.evaluate(state, with_gradient=False)
        self.record_point_(state, oracle, evaluation, self.multiples[state.iteration] == 1)
        threat_model.update_(state)

    def record_point_(
        self, state: BatchState, oracle: LossOracle, evaluation: LossEvaluation, is_feasible: Tensor
    ) -> None:
        self.track_(state, oracle, evaluation, is_feasible)


class ValueBisection(SparseAscent):
    """Keeps the positions of the first step, and halves each later one. It finds a maximum of the
    loss between the bounds, which the other steps overshoot."""

    def move_(
        self, state: BatchState, grad: Any, is_moving: Tensor, threat_model: L0ThreatModel
    ) -> None:
        x, low, high = state.x.flatten(1), threat_model.low, threat_model.high
        step = (high - low) * (2.0 ** (1 - state.iteration[:, None])).to(x.dtype)
        moved = (x + step * grad.flatten(1).nan_to_num().sign()).clamp(low, high).view_as(state.x)
        copy_where_(state.x, moved.where(state.x != state.origin, state.x), is_moving)
        super().move_(state, grad, is_moving & (state.iteration == 1), threat_model)


class ShrinkingSparseAscent(SparseAscent):
    """Starting beyond the budget finds values that have an effect only together."""

    initial_multiple = 8
    stays_feasible = False


class CountDescent(SparseAscent):
    """For `find_min_perturbation`. After a success, the budget stays just under the smallest."""

    own_loss = "margin"
    uses_random_key = True

    def record_point_(
        self, state: BatchState, oracle: LossOracle, evaluation: LossEvaluation, is_feasible: Tensor
    ) -> None:
        own: SparseState = state.method_state
        is_success = state.active_mask & is_feasible & (evaluation.margin > 0)
        is_nearest = is_success & (own.budget < own.best_distance)
        self.track_(state, oracle, evaluation, is_feasible)
        state.is_improved.copy_(is_nearest | (state.is_improved & own.best_distance.isinf()))
        copy_where_(own.best_distance, own.budget, is_nearest)
        grown = (own.budget * _GROWTH + 1).floor().minimum(state.eps)
        shrunk = (own.best_distance * _DECAY).floor().clamp_min(1)
        copy_where_(own.budget, grown.where(own.best_distance.isinf(), shrunk), state.is_moving)

    def get_result(self, state: BatchState) -> NearestPoint:
        return NearestPoint(state.x_best, state.method_state.best_distance)


class ShrinkingCountDescent(CountDescent, ShrinkingSparseAscent):
    pass


class GrowingCountDescent(CountDescent):
    """Until a success, the budget grows from zero to at most `state.eps`."""

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SparseState:
        own = super().create_state(state, threat_model)
        own.budget.zero_()
        return own
