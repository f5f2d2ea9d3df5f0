"""Channels-last convolution and pooling. They save only what the input gradient needs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._native import private_api
from ...ops.max_pool import max_pool, max_pool_backward
from ...ops.patchify import patchify, patchify_backward
from ...ops.winograd import pack_winograd_weight, winograd
from .. import policy
from .weights import FoldedLayer

_CHANNELS_LAST = torch.channels_last
_relu_backward = torch.ops.aten.threshold_backward.default


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def compute_spans(self, input_sizes: Any, kernel_sizes: Any) -> list[int]:
        """The largest offset of a window in the padded input, for each dimension."""
        dims = zip(input_sizes, kernel_sizes, self.padding, self.dilation, strict=True)
        return [
            size + 2 * pad - dilation * (kernel - 1) - 1 for size, kernel, pad, dilation in dims
        ]


_SAME_SIZE = Geometry((1, 1), (1, 1), (1, 1), 1)


class Convolution(torch.autograd.Function):
    """relu(conv(x) + bias + residual). With `skip_relu_backward`, the next layer applies it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Any,
        layer: FoldedLayer,
        geometry: Geometry,
        relu: bool,
        skip_relu_backward: bool,
    ) -> Tensor:
        x = x.contiguous(memory_format=_CHANNELS_LAST)
        if residual is not None:
            residual = residual.contiguous(memory_format=_CHANNELS_LAST)
        ctx.uses_winograd = geometry == _SAME_SIZE and policy.should_use_winograd(
            x, layer.weight, layer.pass_count, ("winograd", False) in layer.packed_weights
        )
        if ctx.uses_winograd:
            out = _convolve_winograd(x, residual, layer, relu, is_backward=False)
        else:
            convolve = _convolve_onednn if policy.has_onednn_kernels(x) else _convolve_torch
            out = convolve(x, residual, layer, geometry, relu)
        spans = geometry.compute_spans(x.shape[2:], layer.weight.shape[2:])
        ctx.output_padding = [n % step for n, step in zip(spans, geometry.stride, strict=True)]
        ctx.layer, ctx.geometry = layer, geometry
        ctx.save_for_backward(out if relu and not skip_relu_backward else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (out,), grad = ctx.saved_tensors, grad.contiguous(memory_format=_CHANNELS_LAST)
        if out is not None:
            grad = _relu_backward(grad, out, 0)
        grad_input = _convolve_transposed(ctx, grad) if ctx.needs_input_grad[0] else None
        return grad_input, grad if ctx.needs_input_grad[1] else None, None, None, None, None


def _convolve_transposed(ctx: Any, grad: Tensor) -> Tensor:
    layer, (stride, padding, dilation, groups) = ctx.layer, ctx.geometry
    if ctx.uses_winograd:
        return _convolve_winograd(grad, None, layer, False, is_backward=True)
    if not policy.has_onednn_kernels(grad):
        return functional.conv_transpose2d(
            grad, layer.weight, None, stride, padding, ctx.output_padding, groups, dilation
        )
    settings = padding, ctx.output_padding, stride, dilation, groups
    pack = private_api.pack_transposed_convolution_weight
    weight = layer.get_packed_weight("backward", pack, layer.weight, settings, grad.shape)
    return private_api.convolve_transposed_packed(grad, weight, settings)


def _convolve_winograd(
    x: Tensor, residual: Any, layer: FoldedLayer, relu: bool, is_backward: bool
) -> Tensor:
    key = "winograd", is_backward
    packed = layer.get_packed_weight(key, pack_winograd_weight, layer.weight, is_backward)
    shape = x.shape[0], layer.weight.shape[is_backward], *x.shape[2:]
    out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=_CHANNELS_LAST)
    residual = None if residual is None else _to_nhwc(residual)
    bias = None if is_backward else layer.bias
    winograd(_to_nhwc(x), packed, bias, residual, relu, out.permute(0, 2, 3, 1))
    return out


def _convolve_onednn(
    x: Tensor, residual: Any, layer: FoldedLayer, geometry: Geometry, relu: bool
) -> Tensor:
    settings = geometry.padding, geometry.stride, geometry.dilation, geometry.groups
    pack = private_api.pack_convolution_weight
    weight = layer.get_packed_weight("forward", pack, layer.weight, settings, x.shape)
    # torch has no fused sum for groups, and that of torch 2.10 fails on a single pixel.
    if residual is not None and (geometry.groups > 1 or residual.shape[2:] == (1, 1)):
        out = private_api.convolve_packed(x, weight, layer.bias, settings)
        return _apply_epilogue_(out, residual, relu)
    return private_api.convolve_packed(x, weight, layer.bias, settings, residual, relu)


def _convolve_torch(
    x: Tensor, residual: Any, layer: FoldedLayer, geometry: Geometry, relu: bool
) -> Tensor:
    weight, bias = layer.weight, layer.bias
    is_aligned = weight.shape[0] % 8 == weight.shape[1] % 8 == 0
    if x.is_cuda and relu and geometry.groups == 1 and is_aligned:
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *geometry)
    return _apply_epilogue_(functional.conv2d(x, weight, bias, *geometry), residual, relu)


def _apply_epilogue_(out: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    out = out if residual is None else out.add_(residual)
    return out.relu_() if relu else out


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: tuple[int, int, int], relu: bool) -> Tensor:
        out, ctx.indices = max_pool(_to_nhwc(x), *window, relu)
        ctx.settings = *x.shape[2:], *window
        return out.permute(0, 3, 1, 2).detach()  # Not a view, so that it can be written to.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_input = max_pool_backward(_to_nhwc(grad), ctx.indices, *ctx.settings)
        return grad_input.permute(0, 3, 1, 2), None, None


class Patchify(torch.autograd.Function):
    """Normalizes, pads, casts and applies space-to-depth in one pass; see csrc/ops/patchify."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, affine: Any, stride: int, padding: int, grid: Any, weight: Tensor
    ) -> Tensor:
        out = weight.new_empty(x.shape[0], *grid, weight.shape[1])
        patchify(x.contiguous(), affine, stride, padding, out)
        ctx.settings, ctx.shape = (affine, stride, padding), x.shape
        ctx.covers_input = all(
            count * stride - padding >= size for count, size in zip(grid, x.shape[2:], strict=True)
        )
        return out.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        allocate = grad.new_empty if ctx.covers_input else grad.new_zeros
        grad_input = allocate(ctx.shape, dtype=torch.float32)
        patchify_backward(grad_input, *ctx.settings, _to_nhwc(grad))
        return grad_input, None, None, None, None, None


def _to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()
