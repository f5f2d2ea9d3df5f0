"""The L1 ball."""

import torch
from torch import Tensor

from ...ops.broadcast import unsqueeze_like
from ...ops.l1_projection import project_l1_
from ...ops.l1_step import step_l1_
from ...ops.random import random_uniform
from ...ops.validation import Amount
from ..state import BatchState, MomentumState
from .base import ThreatModel


class L1ThreatModel(ThreatModel):
    """Steepest ascent moves the elements with the largest gradients to their bounds in turn."""

    name = "l1"

    @staticmethod
    def compute_distance(delta: Tensor) -> Tensor:
        return delta.abs().sum(1)

    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        """A uniform point of the sphere, at a uniform radius."""
        numbers = random_uniform(random_key, self.low.numel() + 1).to(origin.dtype)
        uniform = numbers[:, :-1].reshape(origin.shape)
        uniform = uniform if mask is None else uniform * mask
        laplace = (uniform.abs() * (1e-6 - 1)).log1p().copysign(uniform)
        scale = numbers[:, -1].abs() / self.compute_distance(laplace.flatten(1)).clamp_min(1e-30)
        return laplace.mul_(unsqueeze_like(scale, laplace))

    def apply_step(
        self,
        x: Tensor,
        grad: Tensor,
        origin: Tensor,
        eps: Tensor,
        step_size: Amount,
        out: Tensor | None = None,
    ) -> Tensor:
        moved = x.clone(memory_format=torch.contiguous_format)
        sizes = torch.ones_like(eps) * step_size
        step_l1_(moved, grad.to(x.dtype).contiguous(), sizes, None, self.low, self.high)
        self.project_(moved, origin, eps)
        return moved if out is None else out.copy_(moved)

    def project_(self, x: Tensor, origin: Tensor, eps: Tensor) -> Tensor:
        project_l1_(x, origin, eps.contiguous(), self.low, self.high)
        return x

    def update_(
        self,
        state: BatchState,
        grad: Tensor | None = None,
        step_size: Tensor | None = None,
        multipliers: Tensor | None = None,
        log_odds: Tensor | None = None,
        momentum: MomentumState | None = None,
    ) -> None:
        """The step has neither momentum nor the reciprocal rule, which are not sparse."""
        super().update_(state, grad, momentum=momentum)
        if grad is None or step_size is None:
            return
        if multipliers is not None:
            step_size = (
                step_size * multipliers[(state.iteration - 1).clamp(0, len(multipliers) - 1)]
            )
        step_l1_(state.x, grad, step_size * state.is_moving, None, self.low, self.high)
        self.project_(state.x, state.origin, state.eps.where(state.is_moving, torch.inf))
