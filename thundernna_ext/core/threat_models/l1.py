"""The L1 ball."""

from torch import Tensor

from ...ops.l1_projection import project_l1_
from ...ops.l1_step import step_l1_
from ...ops.random import sample_gaussian
from ...ops.validation import Amount
from .base import DescentSettings
from .lp import LpThreatModel


class L1ThreatModel(LpThreatModel):
    """Steepest ascent moves the elements with the largest gradients to their bounds in turn."""

    name, title = "l1", "L1"
    is_sparse = True
    smoke_test_eps = 0.5
    square_power = 1
    # A move changes only a few elements, so the descent converges slowly.
    descent_settings = DescentSettings(window=16, tolerance=0.001, cutoff=2.0, target_ratio=2.0)

    @staticmethod
    def compute_distance(delta: Tensor) -> Tensor:
        return delta.abs().sum(1)

    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        return self.sample_sphere(
            origin, mask, random_key, lambda u: (u.abs() * (1e-6 - 1)).log1p().copysign(u)
        )

    def sample_surface_noise(self, origin: Tensor, mask: Tensor | None, key: Tensor) -> Tensor:
        return sample_gaussian(origin, mask, key)

    def apply_step_(
        self, x: Tensor, grad: Tensor, origin: Tensor, eps: Tensor, step_size: Amount
    ) -> Tensor:
        step_l1_(x, grad.to(x.dtype).contiguous(), step_size, None, self.low, self.high, None)
        return self.project_(x, origin, eps)

    def project_(self, x: Tensor, origin: Tensor, eps: Tensor) -> Tensor:
        project_l1_(x, origin, eps.contiguous(), self.low, self.high, None)
        return x
