"""The L2 ball."""

from torch import Tensor

from ..._native import NORMS
from .base import DescentSettings
from .lp import LpThreatModel


class L2ThreatModel(LpThreatModel):
    name, title = "l2", "L2"
    smoke_test_eps = 0.05
    fused_norm = NORMS[name]
    square_power = 2
    descent_settings = DescentSettings(window=4, tolerance=0.0005, cutoff=0.4, target_ratio=1.3)

    @staticmethod
    def compute_distance(delta: Tensor) -> Tensor:
        return delta.norm(dim=1)

    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        return self.sample_sphere(origin, mask, random_key, lambda u: (u * (1 - 1e-6)).erfinv())
