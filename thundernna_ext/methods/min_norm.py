"""Descends along a decision boundary toward its nearest point. `find_min_perturbation` runs it.

As in FAB, an iteration mixes two moves of least norm to the linearized boundary, one from the
iterate and one from the origin. As in FMN, there is no overshoot and the step decays. The normal is
a running average of the gradients, which converges on the edges of a ReLU network's boundary, where
single gradients oscillate.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossEvaluation, LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..ops.broadcast import copy_where_, unsqueeze_like
from .base import Method

# The move from the origin has the weight age**-0.6, and a gradient enters the normal with the
# weight 0.65 * age**-0.9. A step ages a run by 1, or by 0.15 if it improves the estimate.
_STEP_DECAY, _GRADIENT_WEIGHT, _GRADIENT_DECAY, _IMPROVING_AGE = 0.6, 0.65, 0.9, 0.15


@dataclass
class BoundaryPoint(TensorBatch):
    """A point that is predicted to lie on the boundary. No model has confirmed it."""

    delta: Tensor
    normal: Tensor
    estimate: Tensor  # Of the distance; infinite if the linearized boundary is outside the bounds.
    alignment: Tensor  # The cosine between the first gradient and the latest.


@dataclass
class MinNormState(TensorBatch):
    best: BoundaryPoint
    delta: Tensor  # `x - origin` before rounding, which matters for the smallest distances.
    normal: Tensor
    first_direction: Tensor
    checkpoint_estimate: Tensor
    age: Tensor


def _compute_dot(first: Tensor, second: Tensor) -> Tensor:
    return torch.linalg.vecdot(first.flatten(1), second.flatten(1))


class MinNormDescent(Method):
    """`state.eps` is the distance to beat, which may be infinite. It is not a constraint."""

    default_steps = 100
    stops_early = True
    own_loss = "margin"

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        self.scores_last_point = False
        assert threat_model.descent_settings is not None
        self.rule = threat_model.descent_settings

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> MinNormState:
        best_delta, best_normal, normal, first_direction = state.x.new_zeros(4, *state.x.shape)
        estimate, checkpoint_estimate = state.eps.new_full((2, len(state)), torch.inf)
        best = BoundaryPoint(best_delta, best_normal, estimate, torch.zeros_like(estimate))
        delta, age = state.x - state.origin, state.x.new_ones(len(state))
        return MinNormState(best, delta, normal, first_direction, checkpoint_estimate, age)

    def get_result(self, state: BatchState) -> BoundaryPoint:
        return state.method_state.best

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: MinNormState = state.method_state
        loss, margin, grad = oracle.evaluate(state)
        assert grad is not None
        # A negative margin keeps an adversarial iterate from ending the run.
        self.track_(state, oracle, LossEvaluation(loss, margin.clamp_max(-1), None))
        state.is_improved.zero_()
        threat_model.update_(state, grad)
        grad = grad.nan_to_num(0, 0, 0)
        self._track_alignment_(state, grad)

        weight = (_GRADIENT_WEIGHT * own.age**-_GRADIENT_DECAY).where(state.iteration > 1, 1)
        normal = own.normal.lerp_(grad, unsqueeze_like(weight, grad))
        offset = _compute_dot(normal, own.delta) - loss
        from_origin = threat_model.move_to_hyperplane(state.origin, normal, offset, state.mask)
        correction = threat_model.move_to_hyperplane(state.x, normal, -loss, state.mask)
        corrected = own.delta + correction
        self._track_best_(state, threat_model, corrected, correction, loss)
        weight = unsqueeze_like(own.age**-_STEP_DECAY, grad)
        torch.lerp(corrected, from_origin, weight, out=own.delta)
        threat_model.clamp_(torch.add(state.origin, own.delta, out=state.x))
        self._stop_converged_(state)

    def _stop_converged_(self, state: BatchState) -> None:
        own: MinNormState = state.method_state
        estimate, rule, step = own.best.estimate, self.rule, state.iteration - 1
        is_checkpoint = (step > 0) & (step % rule.window == 0)
        has_progressed = estimate < own.checkpoint_estimate * (1 - rule.tolerance)
        copy_where_(own.checkpoint_estimate, estimate, is_checkpoint)
        is_too_far = (step > 1) & (estimate > state.eps * (1 + rule.cutoff / step))
        state.active_mask.logical_and_(~is_too_far & (has_progressed | ~is_checkpoint))

    @staticmethod
    def _track_alignment_(state: BatchState, grad: Tensor) -> None:
        own: MinNormState = state.method_state
        length = grad.flatten(1).norm(dim=1).clamp_min(torch.finfo(grad.dtype).tiny)
        is_first = state.is_moving & (state.iteration == 1)
        own.first_direction.addcmul_(grad, unsqueeze_like(is_first / length, grad))
        cosine = _compute_dot(own.first_direction, grad) / length
        copy_where_(own.best.alignment, cosine.double(), state.is_moving)

    @staticmethod
    def _track_best_(
        state: BatchState,
        threat_model: ThreatModel,
        corrected: Tensor,
        correction: Tensor,
        loss: Tensor,
    ) -> None:
        own: MinNormState = state.method_state
        # A long correction extrapolates far from the point that was scored, so it is penalized.
        estimate = threat_model.compute_distance(corrected.flatten(1)).double()
        estimate += threat_model.compute_distance(correction.flatten(1)) / 2
        is_reachable = (loss >= 0) | (_compute_dot(own.normal, correction) >= -0.99 * loss)
        estimate = estimate.where(is_reachable, torch.inf)
        # The first estimate is a pure extrapolation, which the second always replaces.
        is_best = state.is_moving & ((estimate <= own.best.estimate) | (state.iteration == 2))
        copy_where_(own.best.estimate, estimate, is_best)
        copy_where_(own.best.delta, corrected, is_best)
        copy_where_(own.best.normal, own.normal, is_best)
        own.age += torch.where(is_best, _IMPROVING_AGE, 1.0) * (state.iteration > 2)
