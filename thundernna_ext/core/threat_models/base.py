"""The set of inputs that an attack may reach: a ball around the origin, within the bounds."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._native import NORMS
from ...ops.broadcast import copy_where_, unsqueeze_like
from ...ops.update import update_
from ...ops.validation import Bounds
from ..state import BatchState, MomentumState

_NO_MOMENTUM = (None,) * 5


class DescentSettings(NamedTuple):
    """Tunes the search for the smallest perturbation."""

    window: int  # A run has converged if this many steps gain less than `tolerance`.
    tolerance: float
    cutoff: float  # A run ends if its estimate at step k exceeds eps * (1 + cutoff / k).
    target_ratio: float  # A class gets a run if its estimate is within this ratio of the smallest.


class ThreatModel(ABC):
    """A norm needs only the abstract methods, which may be plain torch.

    `low` and `high` are flat, with one bound for each element of a sample. `bounds` is the pair of
    numbers that they repeat, or None if they differ between elements. `eps` and `step_size` are
    float64 [N]."""

    name: ClassVar[str]  # Its key in `THREAT_MODELS`.
    title: ClassVar[str] = "Custom"  # For reports, as is what a budget measures.
    budget_description: ClassVar[str] = "the size of the change"  # For the error on a fraction.
    is_discrete: ClassVar[bool] = False  # A budget is a whole number, and limits no value's change.
    is_elementwise: ClassVar[bool] = False  # The budget constrains each element separately.
    is_sparse: ClassVar[bool] = False  # APGD takes top-k steps, and suites restart more often.
    step_multiple: ClassVar[int] = 1  # Of the cascade's gradient steps.
    smoke_test_eps: ClassVar[float] = 1.0  # A small budget for a 3x10x10 image.
    fused_norm: ClassVar[int | None] = None  # If set, the `update_` kernel takes the step too.
    square_power: ClassVar[int | None] = None  # `power` of ops/square.py. None disables Square.
    descent_settings: ClassVar[DescentSettings | None] = None  # Requires `move_to_hyperplane`.

    def __init__(
        self, low: Tensor, high: Tensor, bounds: Bounds | None, sample_shape: torch.Size
    ) -> None:
        self.low, self.high, self.bounds, self.sample_shape = low, high, bounds, sample_shape

    def validate_budgets(self, budgets: Collection[float]) -> None:  # noqa: B027
        """Rejects finite budgets, or samples, that this threat model cannot have."""

    @abstractmethod
    def compute_distance(self, delta: Tensor) -> Tensor:
        """The norm of each row of `delta` [N, D]."""

    @abstractmethod
    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        """A random point of the unit ball for each sample, zero outside `mask`."""

    @abstractmethod
    def project_(self, x: Tensor, origin: Tensor, eps: Tensor) -> Tensor:
        """Moves `x` inside the bounds and within `eps`, which may be infinite, and returns it."""

    @abstractmethod
    def apply_step_(
        self, x: Tensor, grad: Tensor, origin: Tensor, eps: Tensor, step_size: Tensor
    ) -> Tensor:
        """Moves `x` by one projected step of steepest ascent, and returns it. An element takes no
        step where `grad` is zero or NaN."""

    def move_to_hyperplane(
        self, x: Tensor, normal: Tensor, offset: Tensor, mask: Tensor | None
    ) -> Tensor:
        """As in ops/hyperplane.py. FAB and `find_min_perturbation` require it."""
        raise NotImplementedError

    def clamp_(self, x: Tensor) -> Tensor:
        return x.clamp_(self.low.view(x.shape[1:]), self.high.view(x.shape[1:]))

    def sample_start(self, origin: Tensor, eps: Tensor, mask: Tensor | None, key: Tensor) -> Tensor:
        """A random point of the ball."""
        return self._shift_origin(origin, self.sample_direction(origin, mask, key), eps)

    def sample_surface_start(
        self, origin: Tensor, radius: Tensor, mask: Tensor | None, key: Tensor
    ) -> Tensor:
        """A random point at the distance `radius`, clamped to the bounds, as in APGD and FAB."""
        noise = self.sample_surface_noise(origin, mask, key)
        length = self.compute_distance(noise.flatten(1)).clamp_min(1e-30)
        return self._shift_origin(origin, noise.div_(unsqueeze_like(length, noise)), radius)

    def sample_surface_noise(self, origin: Tensor, mask: Tensor | None, key: Tensor) -> Tensor:
        """The direction of `sample_surface_start`, at any length."""
        return self.sample_direction(origin, mask, key)

    def _shift_origin(self, origin: Tensor, direction: Tensor, radius: Tensor) -> Tensor:
        x = direction.mul_(unsqueeze_like(radius.to(origin.dtype), origin)).add_(origin)
        return self.project_(x, origin, radius)

    def update_(
        self,
        state: BatchState,
        grad: Tensor | None = None,
        step_size: Tensor | None = None,
        multipliers: Tensor | None = None,
        log_odds: Tensor | None = None,
        momentum: MomentumState | None = None,
    ) -> None:
        """Copies improved points to `x_best`; given `grad`, records whether it is usable and
        updates the peak of `momentum`; given `step_size` too, moves `x`.

        The step is `step_size * multipliers[step]`. With `log_odds` it follows Thundernna's
        reciprocal rule for the cross-entropy, whose gradient is `sigmoid(log_odds) * grad`.
        Without a `fused_norm` it has neither that rule nor a momentum term.
        """
        is_fused = self.fused_norm is not None
        update_(
            *(state.x, state.x_best, grad, state.origin, self.low, self.high, state.eps),
            *((step_size, multipliers, log_odds) if is_fused else (None, None, None)),
            *(state.iteration, state.is_improved, state.is_moving),
            *(state.has_signal, state.has_nonfinite_gradient),
            *(_NO_MOMENTUM if momentum is None else vars(momentum).values()),
            self.fused_norm if is_fused else NORMS["linf"],  # Only the step reads it.
        )
        if is_fused or grad is None or step_size is None:
            return
        if multipliers is not None:
            step_index = (state.iteration - 1).clamp(0, len(multipliers) - 1)
            step_size = step_size * multipliers[step_index]
        if momentum is not None:
            should_restore = momentum.should_restore & state.is_moving
            copy_where_(state.x, momentum.x_peak, should_restore)
            grad = momentum.grad_peak.where(unsqueeze_like(should_restore, grad), grad)
        eps = state.eps.where(state.is_moving, torch.inf)
        self.apply_step_(state.x, grad, state.origin, eps, step_size * state.is_moving)
