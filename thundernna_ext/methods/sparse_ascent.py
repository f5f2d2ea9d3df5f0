"""Gradient ascent under L0. Each point is the vertex that maximizes a running average of the
gradients: its `eps` values or pixels with the largest gains, moved to their bounds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.oracle import LossEvaluation, LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..core.threat_models.l0 import L0ThreatModel
from ..ops.broadcast import copy_where_
from ..ops.l0 import ascend_l0_
from .base import Method, get_step_keys
from .decision import NearestPoint

_GROWTH = 1.5  # Of the budget, at each step before the first success.


@dataclass
class SparseState(TensorBatch):
    average: Tensor  # Of the gradients.
    budget: Tensor
    best_distance: Tensor  # Only `MinCountDescent` uses it.


class SparseAscent(Method):
    has_strong_first_step = True

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SparseState:
        no_distance = torch.full_like(state.eps, torch.inf)
        return SparseState(torch.zeros_like(state.x), state.eps.clone(), no_distance)

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: SparseState = state.method_state
        evaluation = oracle.evaluate(state)
        assert evaluation.grad is not None
        self.record_(state, oracle, evaluation)
        threat_model.update_(state, evaluation.grad)
        assert isinstance(threat_model, L0ThreatModel)
        ascend_l0_(
            *(state.x, own.average, evaluation.grad, state.is_moving, get_step_keys(state)),
            *(state.origin, own.budget, threat_model.low, threat_model.high),
            threat_model.channel_count,
        )

    def record_(self, state: BatchState, oracle: LossOracle, evaluation: LossEvaluation) -> None:
        self.track_(state, oracle, evaluation)


class MinCountDescent(SparseAscent):
    """For `find_min_perturbation`. The budget grows until a success, and then stays one under the
    smallest. It never exceeds `state.eps`."""

    own_loss = "margin"
    uses_random_key = True

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SparseState:
        own = super().create_state(state, threat_model)
        own.budget.zero_()
        return own

    def finish_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        self.record_(state, oracle, oracle.evaluate(state, with_gradient=False))
        threat_model.update_(state)

    def record_(self, state: BatchState, oracle: LossOracle, evaluation: LossEvaluation) -> None:
        own: SparseState = state.method_state
        is_nearest = state.active_mask & (evaluation.margin > 0) & (own.budget < own.best_distance)
        self.track_(state, oracle, evaluation)
        state.is_improved.copy_(is_nearest | (state.is_improved & own.best_distance.isinf()))
        copy_where_(own.best_distance, own.budget, is_nearest)
        grown = (own.budget * _GROWTH + 1).floor().minimum(state.eps)
        # The first success may overshoot by far, so a large budget shrinks by more than one.
        shrunk = (own.best_distance * 0.95).floor().clamp_min(1)
        copy_where_(own.budget, grown.where(own.best_distance.isinf(), shrunk), state.is_moving)

    def get_result(self, state: BatchState) -> NearestPoint:
        return NearestPoint(state.x_best, state.method_state.best_distance)
