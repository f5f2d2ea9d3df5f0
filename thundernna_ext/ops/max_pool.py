"""Max pooling of [N, H, W, C] tensors, with an optional ReLU and one byte for each index."""

import torch
from torch import Tensor

from .._native import register_operator


def _fake_forward(
    x: Tensor, kernel: int, stride: int, padding: int, relu: bool
) -> tuple[Tensor, Tensor]:
    height, width = ((size + 2 * padding - kernel) // stride + 1 for size in x.shape[1:3])
    out = x.new_empty(x.shape[0], height, width, x.shape[3])
    return out, torch.empty_like(out, dtype=torch.uint8)


def _fake_backward(grad: Tensor, indices: Tensor, height: int, width: int, *_: int) -> Tensor:
    return grad.new_empty(grad.shape[0], height, width, grad.shape[3])


max_pool = register_operator("max_pool", _fake_forward)
max_pool_backward = register_operator("max_pool_backward", _fake_backward)
