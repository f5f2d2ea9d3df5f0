"""The L-infinity ball."""

from torch import Tensor

from ..._native import NORMS
from ...ops.random import random_uniform
from .base import DescentSettings
from .lp import LpThreatModel


class LinfThreatModel(LpThreatModel):
    name, title = "linf", "L∞"
    is_elementwise = True
    smoke_test_eps = 0.004
    fused_norm = NORMS[name]
    square_power = 0
    descent_settings = DescentSettings(window=6, tolerance=0.0003, cutoff=0.4, target_ratio=1.3)

    @staticmethod
    def compute_distance(delta: Tensor) -> Tensor:
        return delta.abs().amax(1)

    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        direction = random_uniform(random_key, self.low.numel()).view_as(origin).to(origin.dtype)
        return direction if mask is None else direction.mul_(mask)
