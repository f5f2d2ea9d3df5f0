"""The paper's second-order baseline."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..ops.broadcast import copy_where_
from .base import Method, get_step_size


@dataclass
class SecondOrderState(TensorBatch):
    x_accepted: Tensor
    accepted_loss: Tensor
    step_size: Tensor


class SecondOrder(Method):
    """Maximizes the loss's quadratic model over the budget: d = step(g + H step(g)).

    Newton's own step would head for the minimum, since H is positive semidefinite on a ReLU
    network. A point that lowers the true loss is rejected, and the sample's step size is halved.
    """

    default_steps = 3
    gradient_passes_per_step = 2
    forward_passes_per_step = 2
    requires_autograd = True

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SecondOrderState:
        return SecondOrderState(
            state.x.clone(), torch.zeros_like(state.eps), get_step_size(state, 1)
        )

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: SecondOrderState = state.method_state
        evaluation = oracle.evaluate(state, with_gradient=False)
        self.track_(state, oracle, evaluation)
        is_better = (state.iteration == 1) | (evaluation.loss > own.accepted_loss)
        copy_where_(own.x_accepted, state.x, state.is_moving & is_better)
        copy_where_(own.accepted_loss, evaluation.loss, state.is_moving & is_better)
        copy_where_(own.step_size, own.step_size / 2, state.is_moving & ~is_better)

        def take_step(direction: Tensor) -> Tensor:
            return threat_model.apply_step_(
                own.x_accepted.clone(), direction, state.origin, state.eps, own.step_size
            )

        grad, multiply_by_hessian = oracle.compute_curvature(state, own.x_accepted)
        threat_model.update_(state, grad)
        direction = grad + multiply_by_hessian(take_step(grad) - own.x_accepted)
        copy_where_(state.x, take_step(direction), state.is_moving)
