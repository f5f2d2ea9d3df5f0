"""Linear layers. They save only what the input gradient needs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._native import private_api
from ...ops.activation import Activation
from ...ops.matmul import EPILOGUE_ALIGNMENT, multiply_matrices
from .. import policy
from .weights import FoldedLayer


def apply_linear(x: Tensor, layer: FoldedLayer, relu: bool) -> Tensor:
    if policy.should_pack_linear(x, layer.weight):
        return Linear.apply(x, layer, relu, _multiply_packed)
    if policy.should_use_matmul_kernel(x, layer.weight):
        return Linear.apply(x, layer, relu, _multiply_unpacked)
    out = functional.linear(x, layer.weight, layer.bias)
    return out.relu_() if relu else out


class Linear(torch.autograd.Function):
    """relu(x W' + bias) on the CPU, where `multiply` computes the product in either direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FoldedLayer, relu: bool, multiply: Any) -> Tensor:
        out = multiply(x, layer, False, relu)
        ctx.layer, ctx.multiply = layer, multiply
        ctx.save_for_backward(out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (out,) = ctx.saved_tensors
        grad = grad if out is None else torch.ops.aten.threshold_backward.default(grad, out, 0)
        return ctx.multiply(grad, ctx.layer, True, False), None, None, None


def _multiply_packed(x: Tensor, layer: FoldedLayer, is_backward: bool, relu: bool) -> Tensor:
    source, bias = (layer.weight.T, None) if is_backward else (layer.weight, layer.bias)
    row_count = x.numel() // x.shape[-1]
    weight = layer.get_packed_weight(is_backward, private_api.pack_linear_weight, source, row_count)
    return private_api.apply_linear_packed(x, weight, bias, relu)


def _multiply_unpacked(x: Tensor, layer: FoldedLayer, is_backward: bool, relu: bool) -> Tensor:
    weight, bias = (layer.weight, None) if is_backward else (layer.weight.T, layer.bias)
    activation = Activation.RELU if relu else Activation.IDENTITY
    return multiply_matrices(x.contiguous(), weight, bias, activation=activation)


def can_fuse_feed_forward(x: Tensor, weight: Tensor) -> bool:
    """For the input and the weight of the first linear layer."""
    is_aligned = weight.shape[0] % EPILOGUE_ALIGNMENT == 0
    uses_kernel = policy.should_use_matmul_kernel(x, weight)
    return is_aligned and uses_kernel and not policy.should_pack_linear(x, weight)


class FeedForward(torch.autograd.Function):
    """second(activation(first(x))) in float32 on the CPU. The first product's epilogue applies the
    activation and saves its derivative, which the matching backward product applies."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, first: FoldedLayer, activation: Activation, second: FoldedLayer
    ) -> Tensor:
        ctx.weights, shape = (first.weight, second.weight), (*x.shape[:-1], len(first.weight))
        derivative = x.new_empty(shape) if ctx.needs_input_grad[0] else None
        hidden = multiply_matrices(
            x.contiguous(), first.weight.T, first.bias, activation=activation, derivative=derivative
        )
        ctx.save_for_backward(derivative)
        return multiply_matrices(hidden, second.weight.T, second.bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        first_weight, second_weight = ctx.weights
        grad = multiply_matrices(grad.contiguous(), second_weight, factor=ctx.saved_tensors[0])
        return multiply_matrices(grad, first_weight), None, None, None
