"""The transfer attack: momentum over the gradients of randomly transformed inputs."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .random import draw_splitmix64, draw_uniform
from .search import Evaluation, Search
from .tensors import broadcast_rows


def run_transfer(search: Search) -> Tensor:
    x, draw_count = search.create_start(), search.options.eot_samples or 1
    step_size = search.get_step_size(min(max(2.5 / search.steps, 0.25), 1))
    is_image, momentum = x.dim() == 4 and min(x.shape[2:]) >= 8, torch.zeros_like(x)
    for step in range(search.steps):
        counters = range(step * draw_count, (step + 1) * draw_count)
        draws = [_evaluate(search, search.quantize(x), counter, is_image) for counter in counters]
        loss, margin, grad = (sum(values[1:], values[0]) for values in zip(*draws, strict=True))
        search.record(x, loss / draw_count, margin / draw_count)
        momentum = momentum + (_smooth(grad) if is_image else grad)
        x = search.apply_step(x, momentum, step_size)
    return search.finish(x) if search.early_stop else x


def _evaluate(search: Search, x: Tensor, counter: int, is_image: bool) -> Evaluation:
    """The gradient is masked, and has unit mean magnitude."""
    keys = [draw_splitmix64(key, counter) for key in search.random_keys]
    is_transformed = counter % 5 != 0
    if is_image:
        extent = min(math.sqrt(search.steps * (search.options.eot_samples or 1) / 40), 1.2)
        numbers = draw_uniform(keys, 6).double() * (extent * is_transformed)
        matrices = torch.stack([_create_matrix(row, *x.shape[2:]) for row in numbers])
        loss, margin, grad = search.evaluate(_warp(x, matrices))
        grad = _warp(grad, matrices.inverse())
    else:
        radius = search.batch.eps * is_transformed
        loss, margin, grad = search.evaluate(search.draw_neighbor(x, radius, keys))
    grad = grad.nan_to_num().where(search.batch.mask, 0)
    magnitude = grad.abs().mean(-1).reshape(len(x), -1).double().mean(1).to(grad.dtype)
    return Evaluation(loss, margin, grad / broadcast_rows(magnitude.where(magnitude > 0, 1), grad))


def _create_matrix(numbers: Tensor, height: int, width: int) -> Tensor:
    """The map from output to input coordinates, homogeneous and in float64."""
    angle, zoom, stretch_x, stretch_y, shift_x, shift_y = numbers.tolist()
    cos, sin = math.cos(angle * 0.2), math.sin(angle * 0.2)
    scale_x, scale_y = (math.exp(zoom * 0.25 + v * 0.075) for v in (stretch_x, stretch_y))
    return numbers.new_tensor(
        [
            [cos * scale_x, -sin * (height / width) * scale_y, shift_x * 0.15],
            [sin / (height / width) * scale_x, cos * scale_y, shift_y * 0.15],
            [0, 0, 1],
        ]
    )


def _warp(images: Tensor, matrices: Tensor) -> Tensor:
    y, x = ((2 * torch.arange(side).double() + 1) / side - 1 for side in images.shape[2:])
    per_x, per_y, offset = matrices[:, None, None, :2].unbind(4)
    grid = (x[:, None] * per_x + offset).to(images) + (y[:, None, None] * per_y).to(images)
    return functional.grid_sample(images, grid, align_corners=False)


def _smooth(grad: Tensor) -> Tensor:
    padded = functional.pad(grad, (1, 1, 1, 1))
    padded = 3 * padded[:, :, 1:-1] + padded[:, :, :-2] + padded[:, :, 2:]
    return 3 * padded[..., 1:-1] + padded[..., :-2] + padded[..., 2:]
