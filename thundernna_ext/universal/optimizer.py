"""Projected Adam ascent on the values that all samples share."""

import torch
from torch import Tensor

from ..ops.step import launch_step
from ..ops.validation import Bounds

_FIRST_MOMENT_DECAY, _SECOND_MOMENT_DECAY = 0.8, 0.98
# The first step, as a fraction of `AttackOptions.eps`.
DEFAULT_STEP_FRACTIONS = {"linf": 0.5, "l2": 0.3, "patch": 0.4}


class ProjectedAdam:
    """Keeps `values` within `eps` of their initial state under "linf" or "l2", and in `bounds`."""

    def __init__(
        self, values: Tensor, norm: str, eps: float, bounds: Bounds = (-torch.inf, torch.inf)
    ) -> None:
        self.values, self.norm, self.eps, self.bounds = values, norm, eps, bounds
        self.center, self.first_moment = values.clone(), torch.zeros_like(values)
        self.second_moment = values.new_zeros(values.shape if norm == "linf" else ())
        self.step_count = 0

    def step_(self, grad: Tensor, step_size: float) -> None:
        """A consistent gradient moves the values by `step_size` in the norm, a noisy one less."""
        self.step_count += 1
        # Under L2, a scale for each element would turn the step away from the steepest direction.
        squares = grad.square() if self.norm == "linf" else grad.square().sum()
        self.first_moment.lerp_(grad, self._get_weight(_FIRST_MOMENT_DECAY))
        self.second_moment.lerp_(squares, self._get_weight(_SECOND_MOMENT_DECAY))
        direction = (self.first_moment / self.second_moment.sqrt()).nan_to_num_(0, 1, -1)
        self.move_(direction, step_size)

    def move_(self, direction: Tensor, step_size: float) -> None:
        moved = self.values.add(direction, alpha=step_size)[None]
        arguments = self.center[None], self.eps, 0.0, 0.0, self.norm, self.bounds
        self.values = launch_step(moved, moved, *arguments)[0]

    def _get_weight(self, decay: float) -> float:
        """The newest gradient's weight in a moving average with Adam's bias correction."""
        return (1 - decay) / (1 - decay**self.step_count)
