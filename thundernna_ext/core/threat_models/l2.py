"""The L2 ball."""

from torch import Tensor

from ..._native import NORMS
from .base import DescentSettings
from .lp import LpThreatModel


class L2ThreatModel(LpThreatModel):
    name = "l2"
    smoke_test_eps = 0.05
    fused_norm = NORMS[name]
    square_power = 2
    descent_settings = DescentSettings(window=4, tolerance=0.0005, cutoff=0.4, target_ratio=1.3)

    @staticmethod
    def compute_distance(delta: Tensor) -> Tensor:
        return delta.norm(dim=1)

    @staticmethod
    def compute_quantile(uniform: Tensor) -> Tensor:
        return (uniform * (1 - 1e-6)).erfinv()
