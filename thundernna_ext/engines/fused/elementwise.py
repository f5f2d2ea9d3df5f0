"""Batch norm with an activation, and layer norm. They compute only the input gradient."""

from typing import Any

import torch
from torch import Tensor

from ...ops.activation import Activation, activate
from ...ops.layer_norm import layer_norm, layer_norm_backward


class Activate(torch.autograd.Function):
    """activation(x * affine[0] + affine[1]) over dimension 1. `affine` needs a 4-D `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, affine: Tensor | None, activation: Activation) -> Tensor:
        ctx.is_channels_last = affine is not None or (x.dim() == 4 and x.stride(1) == 1)
        ctx.affine, ctx.activation = affine, int(activation)
        x = _to_dense(x, ctx.is_channels_last)
        ctx.save_for_backward(x)
        return _run_activation(ctx, x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _run_activation(ctx, ctx.saved_tensors[0], grad), None, None


def _to_dense(x: Tensor, is_channels_last: bool) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last) if is_channels_last else x.contiguous()
    return x.clone() if x.storage_offset() * x.itemsize % 16 else x


def _run_activation(ctx: Any, x: Tensor, grad: Tensor | None) -> Tensor:
    result = out = torch.empty_like(x)
    grad = None if grad is None else _to_dense(grad, ctx.is_channels_last)
    if ctx.is_channels_last:
        x, out = x.permute(0, 2, 3, 1), out.permute(0, 2, 3, 1)
        grad = None if grad is None else grad.permute(0, 2, 3, 1)
    activate(x, ctx.affine, ctx.activation, grad, out)
    return result


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        out, statistics = torch.empty_like(x), x.new_empty(*x.shape[:-1], 2, dtype=torch.float32)
        layer_norm(x, weight, bias, eps, statistics, out)
        ctx.save_for_backward(x, weight, statistics)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, statistics = ctx.saved_tensors
        grad_input = torch.empty_like(x)
        layer_norm_backward(x, weight, statistics, grad.contiguous(), grad_input)
        return grad_input, None, None, None
