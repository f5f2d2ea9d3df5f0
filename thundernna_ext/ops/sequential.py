"""The forward pass and the input gradient of a chain of small float32 layers, without autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from .._native import register_operator

VjpFunction = Callable[[Tensor], Tensor]

_forward, _backward = (register_operator(f"sequential_{name}") for name in ("forward", "backward"))
_aten = torch.ops.aten
# The samples in two SIMD registers.
_BLOCK_SIZE = {"AVX512": 32, "AVX2": 16}.get(torch.backends.cpu.get_cpu_capability(), 8)
_BLOCK_COST = _BLOCK_SIZE / 4  # The time of one block, in units of one sample alone.


class LayerKind(IntEnum):
    """Matches csrc/ops/sequential/plan.h."""

    CONVOLUTION = 0
    LINEAR = 1  # Its kernel covers the whole input.
    BATCH_NORM = 2
    MAX_POOL = 3
    AVERAGE_POOL = 4


@dataclass(slots=True)
class Layer:
    """Maps [N, C, H, W] to [N, *output_shape], and then applies a ReLU if `relu`."""

    kind: LayerKind
    output_shape: tuple[int, int, int]
    kernel: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = (0, 0)
    weight: Tensor | None = None
    bias: Tensor | None = None
    statistics: tuple[Tensor, ...] = ()  # Batch norm's mean and variance.
    eps: float = 0.0
    relu: bool = False


class CompiledChain:
    """Runs each pass as one operator call on the CPU. It reads the live weights in place."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self.program: list[int] = []
        self.tensors: list[Tensor] = []
        self.eps = [layer.eps for layer in layers]
        self.mask_count = 0
        for layer in layers:
            channel_count, height, width = layer.output_shape
            element_count = self.output_size = channel_count * height * width
            channel_count = layer.statistics[0].numel() if layer.statistics else channel_count
            self.program += (layer.kind, channel_count, *layer.kernel, *layer.stride)
            self.program += (*layer.padding, int(layer.relu))
            self.tensors += layer.statistics
            for tensor in (layer.weight, layer.bias):
                self.program.append(int(tensor is not None))
                if tensor is not None:
                    self.tensors.append(tensor)
            tap_count = layer.kernel[0] * layer.kernel[1] * (layer.kind == LayerKind.MAX_POOL)
            self.mask_count += element_count * (layer.relu + tap_count)

    def run(self, x: Tensor, needs_vjp: bool) -> tuple[Tensor, VjpFunction]:
        """Returns [N, features] for [N, C, H, W], and the vector-Jacobian product."""
        shape, masks = x.shape, None
        block_size = _select_block_size(shape[0])
        if needs_vjp:
            masks = x.new_empty(-(-shape[0] // block_size), self.mask_count, 2, dtype=torch.int16)
        out = x.new_empty(shape[0], self.output_size)
        arguments = self.program, self.eps, self.tensors, block_size, masks
        _forward(x.contiguous(), *arguments, out)

        def compute_vjp(grad_output: Tensor) -> Tensor:
            grad_input = out.new_empty(shape)
            _backward(grad_output.contiguous(), *arguments, grad_input)
            return grad_input

        return out, compute_vjp


def _select_block_size(sample_count: int) -> int:
    thread_count = torch.get_num_threads()
    batched_cost = -(-sample_count // (_BLOCK_SIZE * thread_count)) * _BLOCK_COST
    return 1 if -(-sample_count // thread_count) <= batched_cost else _BLOCK_SIZE


class EagerChain:
    """`CompiledChain` in torch's own operators, for any device. It reads no tensor value."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers

    @torch.no_grad()
    def run(self, x: Tensor, needs_vjp: bool) -> tuple[Tensor, VjpFunction]:
        steps: list[tuple[VjpFunction, Tensor | None]] = []
        for layer in self.layers:
            out, backward = _run_layer(layer, x)
            x = out.view(x.shape[0], *layer.output_shape)
            x = x.relu_() if layer.relu else x
            if needs_vjp:
                steps.append((backward, x if layer.relu else None))
        shape = x.shape

        @torch.no_grad()
        def compute_vjp(grad_output: Tensor) -> Tensor:
            grad = grad_output.reshape(shape)
            for backward, activation in reversed(steps):
                if activation is not None:
                    grad = _aten.threshold_backward.default(grad, activation, 0)
                grad = backward(grad)
            return grad

        return x.flatten(1), compute_vjp


def _run_layer(layer: Layer, x: Tensor) -> tuple[Tensor, VjpFunction]:
    weight, bias, window = layer.weight, layer.bias, (layer.kernel, layer.stride)
    if layer.kind == LayerKind.BATCH_NORM:
        mean, variance = layer.statistics
        scale = (variance + layer.eps).rsqrt_()
        scale = (scale if weight is None else scale.mul_(weight))[:, None]
        shape = x.shape[0], mean.shape[0], x.shape[1:].numel() // mean.shape[0]
        out = (x.reshape(shape) - mean[:, None]).mul_(scale)
        out = out if bias is None else out.add_(bias[:, None])
        return out, lambda grad: (grad.reshape(shape) * scale).view(x.shape)
    if layer.kind == LayerKind.MAX_POOL:
        out, indices = _aten.max_pool2d_with_indices.default(x, *window)
        unpool = _aten.max_pool2d_with_indices_backward.default
        return out, lambda grad: unpool(grad, x, *window, (0, 0), (1, 1), False, indices)
    if layer.kind == LayerKind.AVERAGE_POOL:
        unpool = _aten.avg_pool2d_backward.default
        out = functional.avg_pool2d(x, *window)
        return out, lambda grad: unpool(grad, x, *window, (0, 0), False, True, None)
    assert weight is not None
    if layer.kind == LayerKind.LINEAR:
        out = functional.linear(x.flatten(1), weight, bias)
        return out, lambda grad: (grad.flatten(1) @ weight).view(x.shape)
    kernel = weight.view(*weight.shape[:2], *layer.kernel)
    settings = layer.stride, layer.padding, (1, 1), False, (0, 0), 1, (True, False, False)
    out = functional.conv2d(x, kernel, bias, layer.stride, layer.padding)
    return out, lambda grad: _aten.convolution_backward.default(grad, x, kernel, None, *settings)[0]
