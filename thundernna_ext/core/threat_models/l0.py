"""A limit on the number of values, or of pixels, that change."""

from collections.abc import Collection

from torch import Tensor

from ...ops.l0 import project_l0_
from ...ops.square import MAX_CHANNELS
from .support import SupportThreatModel


class L0ThreatModel(SupportThreatModel):
    name, title = "l0", "L0"
    budget_description = "the number of values that change, each by any amount"
    smoke_test_eps = 60

    @property
    def channel_count(self) -> int:
        """The values that count as one."""
        return 1

    @property
    def max_distance(self) -> int:
        return self.sample_shape.numel() // self.channel_count

    def compute_distance(self, delta: Tensor) -> Tensor:
        is_changed = (delta != 0).view(len(delta), self.channel_count, self.max_distance)
        return is_changed.any(1).sum(1).double()

    def project_(self, x: Tensor, origin: Tensor, eps: Tensor) -> Tensor:
        project_l0_(x, origin, eps.contiguous(), self.low, self.high, self.channel_count)
        return x


class PixelL0ThreatModel(L0ThreatModel):
    name, title = "l0_pixel", "L0 (pixels)"
    budget_description = "the number of pixels that change, each to any color"
    smoke_test_eps = 30

    @property
    def channel_count(self) -> int:
        """The first dimension, unless a sample is a feature vector or a plain [H, W] image."""
        shape = self.sample_shape
        return shape[0] if len(shape) > 2 or (len(shape) == 2 and shape[0] <= MAX_CHANNELS) else 1

    def validate_budgets(self, budgets: Collection[float]) -> None:
        super().validate_budgets(budgets)
        self.validate_channels_first()
