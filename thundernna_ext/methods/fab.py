"""Targeted FAB (Croce and Hein, 2020), stopped at the first success within the budget."""

import torch
from torch import Tensor

from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..ops.broadcast import copy_where_, unsqueeze_like
from .exterior import ExteriorPointMethod

ALPHA_MAX = 0.1  # The largest weight of the move from the origin.
ETA = 1.05  # Moves overshoot the linearized decision boundary by this factor.
BETA = 0.9  # An adversarial perturbation shrinks by this factor.


class Fab(ExteriorPointMethod):
    """Projects on the linearized boundary to each of the most probable other classes, with a bias
    toward the origin."""

    default_steps = 100
    forward_passes_per_step = 2
    target_count = 9
    stops_early = True
    has_step_size = False
    compares_outputs = True
    own_loss = "margin"

    @staticmethod
    def supports_norm(threat_model: type[ThreatModel]) -> bool:
        return threat_model.descent_settings is not None

    @classmethod
    def validate_options(cls, options: AttackOptions) -> None:
        super().validate_options(options)
        if options.is_adversarial is not None:
            raise ValueError(
                'method="fab" steers toward the nearest misclassification, so it cannot aim at '
                'is_adversarial: leave out is_adversarial, or use method="cascade"'
            )

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> Tensor:
        """Whether `state.x` is adversarial, inside the budget or not."""
        origin, key = state.origin, state.random_key
        if key is not None and state.samples.start is None:
            state.x.copy_(threat_model.sample_surface_start(origin, state.eps / 2, state.mask, key))
        state.x_best.copy_(origin)
        return torch.zeros_like(state.active_mask)

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        x, origin = state.x, state.origin
        self.finish_(state, oracle, threat_model)
        is_adversarial: Tensor = state.method_state
        copy_where_(x, origin.lerp(x, BETA), state.is_moving & is_adversarial)

        delta = x - origin
        radius = threat_model.compute_distance(delta.flatten(1)).double()
        loss, _, grad = self.evaluate_within(state, oracle, radius, with_gradient=True)
        assert grad is not None
        state.is_improved.zero_()
        threat_model.update_(state, grad)

        gain = torch.linalg.vecdot(grad.flatten(1), delta.flatten(1))
        from_x = threat_model.move_to_hyperplane(x, grad, -loss, state.mask)
        from_origin = threat_model.move_to_hyperplane(origin, grad, gain - loss, state.mask)
        length_x, length_origin = (
            threat_model.compute_distance(move.flatten(1)).clamp_min(1e-8)
            for move in (from_x, from_origin)
        )
        alpha = unsqueeze_like((length_x / (length_x + length_origin)).clamp_max(ALPHA_MAX), x)
        moved = x.add(from_x, alpha=ETA).lerp_(origin.add(from_origin, alpha=ETA), alpha)
        threat_model.clamp_(moved)
        if state.mask is not None:
            moved = moved.where(state.mask, origin)
        copy_where_(x, moved, state.is_moving)

    def finish_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        distance = threat_model.compute_distance((state.x.double() - state.origin).flatten(1))
        radius = distance.maximum(state.eps)
        evaluation = self.evaluate_within(state, oracle, radius, with_gradient=False)
        self.track_(state, oracle, evaluation, distance <= state.eps)
        torch.gt(evaluation.margin, 0, out=state.method_state)
        threat_model.update_(state)
