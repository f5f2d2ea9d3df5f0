"""The L-infinity ball."""

from torch import Tensor

from ...ops.random import random_uniform
from .base import ThreatModel


class LinfThreatModel(ThreatModel):
    name = "linf"
    is_elementwise = True

    @staticmethod
    def compute_distance(delta: Tensor) -> Tensor:
        return delta.abs().amax(1)

    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        direction = random_uniform(random_key, self.low.numel()).view_as(origin).to(origin.dtype)
        return direction if mask is None else direction.mul_(mask)
