"""The base of threat models that limit which values may change, but not by how much."""

from abc import abstractmethod
from collections.abc import Collection

from torch import Tensor

from ...ops.random import random_uniform
from ...ops.square import MAX_CHANNELS
from .base import ThreatModel

# A move this many times the range of values reaches its bound, whatever its share of the step.
SATURATING_SCALE = 1e4
_MAX_WIDTH = 1e12  # The projection squares multiples of the range in float32.


class SupportThreatModel(ThreatModel):
    """`project_` keeps the changes that gain most, so after a long step it returns the vertex that
    maximizes the linearized loss. It never alters a value that equals its origin."""

    is_discrete = is_sparse = True

    @property
    @abstractmethod
    def max_distance(self) -> int:
        """The largest budget that has a meaning for a sample."""

    def validate_budgets(self, budgets: Collection[float]) -> None:
        if fraction := next((eps for eps in budgets if eps % 1), None):
            raise ValueError(
                f"Under norm={self.name!r} a budget is {self.budget_description}, so it must be a "
                f"whole number, got {fraction:g}"
            )
        width = self.bounds[1] - self.bounds[0] if self.bounds else (self.high - self.low).max()
        if not width < _MAX_WIDTH:
            raise ValueError(
                f"norm={self.name!r} lets a value change by any amount, so it requires finite "
                f"bounds, less than {_MAX_WIDTH:g} apart: pass bounds=(low, high)"
            )

    def validate_channels_first(self) -> None:
        shape = tuple(self.sample_shape)
        if len(shape) == 3 and shape[0] > MAX_CHANNELS >= shape[2]:
            raise ValueError(
                f"norm={self.name!r} requires images [N, C, H, W], but the sample shape {shape} "
                "looks like [H, W, C]: pass images.permute(0, 3, 1, 2), and permute them back in "
                "the model"
            )

    def sample_direction(self, origin: Tensor, mask: Tensor | None, random_key: Tensor) -> Tensor:
        """Moves to random bounds. Their lengths have a heavy tail, so that the projection can
        select any of them."""
        uniform = random_uniform(random_key, self.low.numel()).to(origin.dtype)
        return self.convert_to_moves(uniform, mask).view_as(origin)

    def convert_to_moves(self, uniform: Tensor, mask: Tensor | None) -> Tensor:
        """`uniform` is [N, D] in -1..1."""
        moves = (self.high - self.low) / uniform.abs().clamp_min(1e-6).copysign(uniform)
        return moves if mask is None else moves * mask.flatten(1)

    def sample_start(self, origin: Tensor, eps: Tensor, mask: Tensor | None, key: Tensor) -> Tensor:
        return self.project_(self.sample_direction(origin, mask, key).add_(origin), origin, eps)

    def apply_step_(
        self, x: Tensor, grad: Tensor, origin: Tensor, eps: Tensor, step_size: Tensor
    ) -> Tensor:
        """Replaces `x` by the vertex for `grad`, so `step_size` has no effect."""
        width = (self.high - self.low).max() * SATURATING_SCALE
        return self.project_(x.copy_(origin).addcmul_(normalize_gradient(grad), width), origin, eps)


def normalize_gradient(grad: Tensor) -> Tensor:
    """Each sample's largest magnitude becomes 1, and NaN becomes 0."""
    rows = grad.flatten(1).nan_to_num()
    peak = rows.abs().amax(1, keepdim=True)
    return rows.div_(peak.where(peak > 0, 1)).view_as(grad)
