"""The set of inputs that an attack may reach: a ball around the origin, within the bounds."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from ..._native import NORMS
from ...ops.broadcast import unsqueeze_like
from ...ops.step import launch_step
from ...ops.update import update_
from ...ops.validation import Amount, Bounds
from ..state import BatchState, MomentumState

_NO_MOMENTUM = (None,) * 5


class ThreatModel(ABC):
    """`low` and `high` are flat, with one bound for each element of a sample. `bounds` is the
    pair of numbers that they repeat, or None if they differ between elements."""

    name: ClassVar[str]
    is_elementwise: ClassVar[bool] = False  # The budget constrains each element separately.

    def __init__(self, low: Tensor, high: Tensor, bounds: Bounds | None) -> None:
        self.low, self.high, self.bounds = low, high, bounds

    @staticmethod
    @abstractmethod
    def compute_distance(delta: Tensor) -> Tensor:
        """The norm of each row of `delta` [N, D]."""

    @abstractmethod
    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        """A random point of the unit ball for each sample, zero outside `mask`."""

    def sample_start(self, origin: Tensor, eps: Tensor, mask: Tensor | None, key: Tensor) -> Tensor:
        radius = unsqueeze_like(eps.to(origin.dtype), origin)
        x = self.sample_direction(origin, mask, key).mul_(radius).add_(origin)
        return self.project_(x, origin, eps)

    def apply_step(
        self,
        x: Tensor,
        grad: Tensor,
        origin: Tensor,
        eps: Tensor,
        step_size: Amount,
        out: Tensor | None = None,
    ) -> Tensor:
        """One full step of steepest ascent from `x`, projected."""
        bounds = self.bounds or (-torch.inf, torch.inf)
        x = launch_step(x, grad, origin, eps, step_size, 0.0, self.name, bounds, None, out)
        if self.bounds is None:
            x.clamp_(self.low.view(x.shape[1:]), self.high.view(x.shape[1:]))
        return x

    def project_(self, x: Tensor, origin: Tensor, eps: Tensor) -> Tensor:
        return self.apply_step(x, x, origin, eps, 0.0, out=x)

    def update_(
        self,
        state: BatchState,
        grad: Tensor | None = None,
        step_size: Tensor | None = None,
        multipliers: Tensor | None = None,
        log_odds: Tensor | None = None,
        momentum: MomentumState | None = None,
    ) -> None:
        """In one kernel: copies improved points to `x_best`; given `grad`, records whether it is
        usable and updates the peak of `momentum`; given `step_size` too, moves `x`.

        The step is `step_size * multipliers[step]`. With `log_odds` it follows Thundernna's
        reciprocal rule for the cross-entropy, whose gradient is `sigmoid(log_odds) * grad`.
        """
        update_(
            *(state.x, state.x_best, grad, state.origin, self.low, self.high, state.eps),
            *(step_size, multipliers, log_odds, state.iteration, state.is_improved),
            *(state.is_moving, state.has_signal, state.has_nonfinite_gradient),
            *(_NO_MOMENTUM if momentum is None else vars(momentum).values()),
            NORMS[self.name],
        )
