"""The L2 ball."""

from torch import Tensor

from ...ops.broadcast import unsqueeze_like
from ...ops.random import random_uniform
from .base import ThreatModel


class L2ThreatModel(ThreatModel):
    name = "l2"

    @staticmethod
    def compute_distance(delta: Tensor) -> Tensor:
        return delta.norm(dim=1)

    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        """A uniform direction at a uniform radius."""
        numbers = random_uniform(random_key, self.low.numel() + 1).to(origin.dtype)
        uniform = numbers[:, :-1].reshape(origin.shape)
        gaussian = ((uniform if mask is None else uniform * mask) * (1 - 1e-6)).erfinv()
        scale = numbers[:, -1].abs() / gaussian.flatten(1).norm(dim=1).clamp_min(1e-30)
        return gaussian.mul_(unsqueeze_like(scale, gaussian))
