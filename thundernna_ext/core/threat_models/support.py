"""The base of threat models that limit which values may change, but not by how much."""

from abc import abstractmethod
from collections.abc import Collection

from torch import Tensor

from ...ops.l0 import draw_heavy_tailed
from ...ops.square import MAX_CHANNELS
from .base import ThreatModel

_MAX_WIDTH = 1e12  # `project_` squares multiples of the range in float32.


class SupportThreatModel(ThreatModel):
    """`project_` keeps the changes that gain most. A value at its origin stays there."""

    is_discrete = True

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
        """Moves beyond random bounds."""
        moves = draw_heavy_tailed(random_key, self.low, mask) * (self.high - self.low)
        return moves.view_as(origin)

    def sample_start(self, origin: Tensor, eps: Tensor, mask: Tensor | None, key: Tensor) -> Tensor:
        return self.project_(self.sample_direction(origin, mask, key).add_(origin), origin, eps)

    def apply_step_(
        self, x: Tensor, grad: Tensor, origin: Tensor, eps: Tensor, step_size: Tensor
    ) -> Tensor:
        raise NotImplementedError("A discrete norm has no step size; see methods.select_method")
