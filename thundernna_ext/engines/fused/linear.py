"""Linear layers. They save only what the input gradient needs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._native import private_api
from .. import policy
from .weights import FoldedLayer


def apply_linear(x: Tensor, layer: FoldedLayer, relu: bool) -> Tensor:
    if policy.should_pack_linear(x, layer.weight):
        return Linear.apply(x, layer, relu)
    out = functional.linear(x, layer.weight, layer.bias)
    return out.relu_() if relu else out


class Linear(torch.autograd.Function):
    """relu(x W' + bias) through oneDNN, with a packed weight for each direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FoldedLayer, relu: bool) -> Tensor:
        out = _multiply_packed(x, layer, False, relu)
        ctx.layer = layer
        ctx.save_for_backward(out if relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (out,) = ctx.saved_tensors
        grad = grad if out is None else torch.ops.aten.threshold_backward.default(grad, out, 0)
        return _multiply_packed(grad, ctx.layer, True, False), None, None


def _multiply_packed(x: Tensor, layer: FoldedLayer, is_backward: bool, relu: bool) -> Tensor:
    source, bias = (layer.weight.T, None) if is_backward else (layer.weight, layer.bias)
    row_count = x.numel() // x.shape[-1]
    weight = layer.get_packed_weight(is_backward, private_api.pack_linear_weight, source, row_count)
    return private_api.apply_linear_packed(x, weight, bias, relu)
