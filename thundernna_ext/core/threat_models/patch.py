"""One square of any content, at any position."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.l0 import compute_projection_gains
from .support import SupportThreatModel


class PatchThreatModel(SupportThreatModel):
    """A budget is the square's side. It covers the last two dimensions, and every index of the
    others. A position is the flat index of a square's top left pixel; [N, H, W] maps have a value
    for each."""

    name, title = "patch", "Patch"
    budget_description = "the side, in pixels, of one square with arbitrary values"
    smoke_test_eps = 6
    step_multiple = 3

    @property
    def grid_shape(self) -> tuple[int, int, int]:
        height, width = self.sample_shape[-2:]
        return self.sample_shape[:-2].numel(), height, width

    @property
    def max_distance(self) -> int:
        return min(self.grid_shape[1:])

    def validate_budgets(self, budgets: Collection[float]) -> None:
        super().validate_budgets(budgets)
        self.validate_channels_first()
        if len(self.sample_shape) < 2:
            raise ValueError(
                f'norm="patch" requires images [N, C, H, W], got samples of shape '
                f'{tuple(self.sample_shape)}: use norm="l0"'
            )
        if (side := max(budgets, default=0)) > self.max_distance:
            raise ValueError(
                f"A patch of side eps={side:g} is larger than the images, which are "
                "{}x{}".format(*self.grid_shape[1:])
            )

    def compute_distance(self, delta: Tensor) -> Tensor:
        return torch.maximum(*self.find_bounding_box(delta)[1]).double()

    def find_bounding_box(self, delta: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The top and left of the changed pixels, and their height and width."""
        is_changed = (delta != 0).view(len(delta), *self.grid_shape).any(1)
        starts, sizes = [], []
        for lines in (is_changed.any(2).byte(), is_changed.any(1).byte()):
            starts.append(lines.argmax(1))
            sizes.append((lines.shape[1] - lines.flip(1).argmax(1) - starts[-1]) * lines.amax(1))
        return starts, sizes

    def project_(self, x: Tensor, origin: Tensor, eps: Tensor) -> Tensor:
        shape, side = (len(x), *self.grid_shape), self.get_side(eps)
        clamped, gains = compute_projection_gains(
            x.flatten(1), origin.flatten(1), self.low, self.high
        )
        position = self.sum_squares(gains.view(shape).sum(1), side).flatten(1).argmax(1)
        window = self.create_window(*self.split_position(position), side)
        return x.copy_(clamped.view(shape).where(window, origin.view(shape)).view_as(x))

    def get_side(self, eps: Tensor) -> Tensor:
        return eps.clamp_max(self.max_distance).long()

    def split_position(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return position // self.grid_shape[2], position % self.grid_shape[2]

    def compute_offsets(self, top: Tensor, left: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's offset from `top` as [N, H, 1], and each column's from `left` as [N, 1, W]."""
        rows, columns = (torch.arange(size, device=top.device) for size in self.grid_shape[1:])
        return rows[:, None] - top[:, None, None], columns - left[:, None, None]

    def create_window(self, top: Tensor, left: Tensor, side: Tensor) -> Tensor:
        """[N, 1, H, W]: whether a pixel lies in the square."""
        side = side[:, None, None]
        rows, columns = ((each >= 0) & (each < side) for each in self.compute_offsets(top, left))
        return (rows & columns)[:, None]

    def sum_squares(self, values: Tensor, side: Tensor) -> Tensor:
        """The float64 sum of `values` [N, H, W] over the square at each position, or -1 where it
        does not fit."""
        values, is_inside = values.double(), torch.ones_like(side, dtype=torch.bool)[:, None, None]
        for dim, ends in enumerate(self.compute_offsets(-side, -side), 1):
            size = values.shape[dim]
            sums = functional.pad(values.cumsum(dim), (1, 0) if dim == 2 else (0, 0, 1, 0))
            values = sums.gather(dim, ends.clamp_max(size).expand_as(values))
            values, is_inside = values - sums.narrow(dim, 0, size), is_inside & (ends <= size)
        return values.where(is_inside, -1)
