"""Places a square patch on images [N, C, H, W], upright or as a camera might see it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.random import random_uniform
from ..ops.validation import Bounds


@dataclass(frozen=True)
class TransformRanges:
    """The ranges of a patch's random transforms. Each is sampled uniformly."""

    max_rotation: float = 22.5  # In degrees.
    scale_range: tuple[float, float] = (0.8, 1.2)
    brightness_range: tuple[float, float] = (0.8, 1.2)

    def __post_init__(self) -> None:
        rotation: Any = self.max_rotation
        if not (isinstance(rotation, Real) and 0 <= float(rotation) <= 180):
            raise ValueError(f"max_rotation={rotation!r} is invalid: pass 0 to 180 degrees")
        object.__setattr__(self, "max_rotation", float(rotation))
        for name in ("scale_range", "brightness_range"):
            object.__setattr__(self, name, _parse_factor_range(name, getattr(self, name)))


def _parse_factor_range(name: str, value: Any) -> tuple[float, float]:
    try:
        low, high = map(float, value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < low <= high < math.inf:
        raise ValueError(
            f"{name}={value!r} is invalid: pass two factors with 0 < low <= high, such as "
            "(0.8, 1.2)"
        )
    return low, high


def validate_patch_fits(side: int, image_shape: Sequence[int]) -> None:
    if len(image_shape) != 4:
        raise ValueError(
            f'norm="patch" requires images [N, C, H, W], got shape {tuple(image_shape)}'
        )
    if side > min(image_shape[2:]):
        raise ValueError(
            "a patch of side eps={} is larger than the {}x{} images".format(side, *image_shape[2:])
        )


def convert_to_levels(values: Tensor, bounds: Bounds) -> Tensor:
    """The nearest of the 256 levels that span `bounds`, as uint8."""
    low, high = bounds
    return ((values - low) / (high - low) * 255).round().clamp(0, 255).byte()


def convert_from_levels(levels: Tensor, bounds: Bounds) -> Tensor:
    """Computed on the CPU, so that the values do not depend on the device."""
    low, high = bounds
    return (levels.cpu().float() / 255 * (high - low) + low).to(levels.device)


@dataclass
class Placement:
    """Where a patch lies in each image. It is rotated and scaled about its center."""

    side: int
    image_size: tuple[int, int]  # Height and width.
    corners: Tensor  # [N, 2] int64: the row and column of the upright patch's top left pixel.
    angles: Tensor  # [N, 1, 1] in radians.
    scales: Tensor  # [N, 1, 1]
    gains: Tensor  # [N, 1, 1, 1]: the factors of the brightness.

    @classmethod
    def draw(cls, keys: Tensor, side: int, images: Tensor, ranges: TransformRanges) -> Self:
        """Each image's placement depends only on its key."""
        height, width = images.shape[2:]
        rows, columns, angles, scales, gains = ((random_uniform(keys, 5) + 1) / 2).unbind(1)
        corners = [
            (fractions * count).long().clamp_max(count - 1)
            for fractions, count in ((rows, height - side + 1), (columns, width - side + 1))
        ]

        def scale_to_range(fractions: Tensor, low: float, high: float) -> Tensor:
            return (low + fractions.to(images.dtype) * (high - low)).view(-1, 1, 1)

        max_angle = math.radians(ranges.max_rotation)
        return cls(
            side,
            (height, width),
            torch.stack(corners, 1),
            scale_to_range(angles, -max_angle, max_angle),
            scale_to_range(scales, *ranges.scale_range),
            scale_to_range(gains, *ranges.brightness_range)[:, None],
        )

    def paste_upright(self, images: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The images with exactly `values` in one square, and that square's mask [N, 1, H, W]."""
        offsets = torch.arange(self.side, device=images.device)
        samples = torch.arange(len(images), device=images.device).view(-1, 1, 1)
        rows, columns = (self.corners[:, :, None] + offsets).unbind(1)
        index = samples, slice(None), rows[:, :, None], columns[:, None]
        patched, is_covered = images.clone(), torch.zeros_like(images[:, :1], dtype=torch.bool)
        patched[index], is_covered[index] = values.permute(1, 2, 0), True
        return patched, is_covered

    def paste_transformed(
        self, images: Tensor, values: Tensor, bounds: Bounds
    ) -> tuple[Tensor, Tensor]:
        """Like `paste_upright`, after rotation, scaling and a change of brightness."""
        low, high = bounds
        colors = ((values - low) * self.gains + low).clamp(low, high)
        # Offsets from the patch's center to each pixel's center, in half-sides of the patch.
        y, x = (
            (_create_centers(size, images) - center) / (self.scales * self.side / 2)
            for size, center in zip(self.image_size, self._get_centers(), strict=True)
        )
        grid = _rotate_grid(x, y.mT, -self.angles)
        layers = torch.cat([colors, torch.ones_like(colors[:, :1])], 1)
        warped = functional.grid_sample(layers, grid, align_corners=False)
        colors, opacity = warped[:, :-1], warped[:, -1:]
        return torch.addcmul(colors, images, 1 - opacity).clamp_(low, high), opacity > 0

    def compute_patch_gradient(self, grad: Tensor) -> Tensor:
        """Maps the gradient of `paste_transformed`'s images to [N, C, side, side]. The inverse warp
        approximates the adjoint, whose atomic additions would vary between runs on a GPU."""
        offsets = (_create_centers(self.side, grad) - self.side / 2) * self.scales
        grid = _rotate_grid(offsets, offsets.mT, self.angles)
        for axis, center, size in zip((1, 0), self._get_centers(), self.image_size, strict=True):
            grid[..., axis].add_(center).mul_(2 / size).sub_(1)
        sampled = functional.grid_sample(grad, grid, align_corners=False)
        return sampled * (self.gains * self.scales[:, None].square())

    def _get_centers(self) -> tuple[Tensor, ...]:
        """The row and the column, each [N, 1, 1]."""
        return (self.corners.to(self.scales.dtype) + self.side / 2)[:, :, None, None].unbind(1)


def _create_centers(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=like.dtype, device=like.device) + 0.5


def _rotate_grid(x: Tensor, y: Tensor, angles: Tensor) -> Tensor:
    """[N, H, W, 2] for `grid_sample`, from `x` [N, 1, W] and `y` [N, H, 1]."""
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y], 3)
