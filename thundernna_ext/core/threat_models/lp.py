"""The base of the norms that the compiled operators implement."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._native import NORMS
from ...ops.broadcast import unsqueeze_like
from ...ops.hyperplane import move_to_hyperplane
from ...ops.random import random_uniform
from ...ops.step import launch_step
from ...ops.validation import Amount
from .base import ThreatModel


class LpThreatModel(ThreatModel):
    """Its `name` is a key of `NORMS`."""

    def apply_step_(
        self, x: Tensor, grad: Tensor, origin: Tensor, eps: Tensor, step_size: Amount
    ) -> Tensor:
        bounds = self.bounds or (-torch.inf, torch.inf)
        launch_step(x, grad, origin, eps, step_size, 0.0, self.name, bounds, None, x)
        return self.clamp_(x) if self.bounds is None else x

    def project_(self, x: Tensor, origin: Tensor, eps: Tensor) -> Tensor:
        return self.apply_step_(x, x, origin, eps, 0.0)

    def move_to_hyperplane(
        self, x: Tensor, normal: Tensor, offset: Tensor, mask: Tensor | None
    ) -> Tensor:
        move = torch.empty_like(x)
        move_to_hyperplane(x, normal, offset, self.low, self.high, mask, NORMS[self.name], move)
        return move

    def sample_sphere(
        self, origin: Tensor, mask: Tensor | None, key: Tensor, quantile: Callable[..., Tensor]
    ) -> Tensor:
        """A uniform point of the sphere at a uniform radius, given the `quantile` function from
        -1..1 to a density proportional to exp(-|x|^p)."""
        numbers = random_uniform(key, self.low.numel() + 1).to(origin.dtype)
        uniform = numbers[:, :-1].reshape(origin.shape)
        noise = quantile(uniform if mask is None else uniform * mask)
        scale = numbers[:, -1].abs() / self.compute_distance(noise.flatten(1)).clamp_min(1e-30)
        return noise.mul_(unsqueeze_like(scale, noise))
