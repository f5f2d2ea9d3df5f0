"""Random geometric transforms of images [N, C, H, W], for transfer attacks."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.random import random_uniform

MIN_IMAGE_SIDE = 8
# The largest magnitudes at range 1: radians, logarithms of factors, and half-sides.
MAX_ROTATION, MAX_ZOOM, MAX_STRETCH, MAX_SHIFT = 0.2, 0.25, 0.075, 0.15


def is_image_batch(x: Tensor) -> bool:
    return x.dim() == 4 and min(x.shape[2:]) >= MIN_IMAGE_SIDE


@dataclass
class AffineTransform:
    """Output position p of a sample reads its input at `matrix @ p + shift`, in the coordinates
    of `grid_sample`. Both are float64."""

    matrix: Tensor  # [N, 2, 2]
    shift: Tensor  # [N, 2]

    @classmethod
    def draw(cls, random_key: Tensor, extents: Tensor, size: torch.Size) -> Self:
        """Rotation, zoom, stretch and shift. A sample whose extent is 0 gets the identity."""
        numbers = random_uniform(random_key, 6).double() * extents[:, None]
        angle = numbers[:, 0] * MAX_ROTATION
        zoom = (numbers[:, 1:2] * MAX_ZOOM + numbers[:, 2:4] * MAX_STRETCH).exp()
        cos, sin, aspect = angle.cos(), angle.sin(), size[0] / size[1]
        rotation = torch.stack([cos, -sin * aspect, sin / aspect, cos], 1).view(-1, 2, 2)
        return cls(rotation * zoom[:, None], numbers[:, 4:] * MAX_SHIFT)

    def apply(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        x, y = (
            (2 * torch.arange(side, dtype=torch.float64, device=images.device) + 1) / side - 1
            for side in (width, height)
        )
        columns = self.matrix[:, :, :1] * x + self.shift[:, :, None]
        rows = self.matrix[:, :, 1:] * y
        grid = columns.to(images.dtype)[:, :, None] + rows.to(images.dtype)[:, :, :, None]
        return functional.grid_sample(images, grid.permute(0, 2, 3, 1), align_corners=False)

    def invert(self, images: Tensor) -> Tensor:
        """Applies the inverse transform. For a gradient this approximates the adjoint of `apply`
        up to a factor, without the atomic additions that make the adjoint vary on a GPU."""
        a, b, c, d = self.matrix.flatten(1).unbind(1)
        inverse = (torch.stack([d, -b, -c, a], 1) / (a * d - b * c)[:, None]).view(-1, 2, 2)
        return AffineTransform(inverse, -(inverse * self.shift[:, None]).sum(2)).apply(images)


def smooth_gradient(grad: Tensor) -> Tensor:
    """Filters both spatial dimensions with [1, 3, 1], a Gaussian of about 0.6 pixels."""
    for dim in (2, 3):
        smoothed, length = grad * 3, grad.shape[dim] - 1
        smoothed.narrow(dim, 1, length).add_(grad.narrow(dim, 0, length))
        smoothed.narrow(dim, 0, length).add_(grad.narrow(dim, 1, length))
        grad = smoothed
    return grad
