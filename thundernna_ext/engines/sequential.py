"""The sequential engine: a small chain of stock layers, run without autograd.

The module types say what the model computes, so it needs no tracing or profiling.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import require
from ..ops.sequential import CompiledChain, EagerChain, Layer, LayerKind, VjpFunction
from . import policy
from .signatures import expand_sizes


@dataclass
class SequentialEngine:
    chain: CompiledChain | EagerChain
    input_shape: Sequence[int]  # [C, H, W]
    chunk_size: int
    multiply_add_count: int
    ends_in_log_softmax: bool = False
    name: str = "sequential"

    def forward(self, x: Tensor, model_kwargs: Any = None) -> tuple[Tensor, VjpFunction]:
        output, compute_vjp = self._run(x, True)
        if x.dim() == 4 and not self.ends_in_log_softmax:
            return output, compute_vjp

        def compute_input_vjp(grad: Tensor) -> Tensor:
            if self.ends_in_log_softmax:
                grad = grad.addcmul(output.exp(), grad.sum(1, keepdim=True), value=-1)
            return compute_vjp(grad).reshape(x.shape)

        return output, compute_input_vjp

    def compute_output(self, x: Tensor, model_kwargs: Any = None) -> Tensor:
        return self._run(x, False)[0]

    def _run(self, x: Tensor, needs_vjp: bool) -> tuple[Tensor, VjpFunction]:
        x = x if x.dim() == 4 else x.reshape(x.shape[0], *self.input_shape)
        output, compute_vjp = self.chain.run(x, needs_vjp)
        return output.log_softmax(1) if self.ends_in_log_softmax else output, compute_vjp


def create_sequential_engine(
    model: Any, mean: Sequence[float] | None, std: Sequence[float] | None, sample: Tensor
) -> SequentialEngine:
    """The engine for `model((x - mean) / std)` on inputs like the batch `sample`. The model must be
    a small float32 chain of stock layers in eval mode, without hooks, with 2+ logits."""
    require(type(model) in _PARSERS)
    chain = ChainBuilder(sample)
    if mean is not None and std is not None:
        chain.add_normalization(mean, std)
    chain.add_module(model)
    return chain.build()


class ChainBuilder:
    def __init__(self, sample: Tensor) -> None:
        require(sample.dtype == torch.float32 and 2 <= sample.dim() <= 4)
        require(sample.is_cpu or sample.is_cuda)
        self.device = sample.device
        self.shape = tuple(sample.shape[1:])  # One sample's, as the next module receives it.
        height, width = (1, 1, *self.shape[1:])[-2:]
        self.input_shape = self.layer_shape = self.shape[0], height, width
        self.layers: list[Layer] = []
        self.multiply_add_count = self.weight_count = 0
        self.max_element_count = math.prod(self.shape)

    def build(self) -> SequentialEngine:
        """The chain must be small, and end in at least two logits."""
        has_logits = len(self.shape) == 1 and self.shape[0] > 1 and self.multiply_add_count > 0
        costs = self.multiply_add_count, self.weight_count, self.max_element_count
        # A ReLU's output is not a logit, and the model adapter has to interpret it.
        require(has_logits and not self.layers[-1].relu and policy.should_run_sequentially(*costs))
        is_cpu = self.device.type == "cpu"
        runner = CompiledChain(self.layers) if is_cpu else EagerChain(self.layers)
        # The CPU kernel keeps one block's activations at a time, so only the inputs bound a chunk.
        element_count = math.prod(self.input_shape) if is_cpu else self.max_element_count
        chunk_size = policy.get_chunk_size(self.device, element_count)
        chunk_size = -(-chunk_size // 64) * 64  # Whole SIMD blocks.
        return SequentialEngine(runner, self.input_shape, chunk_size, self.multiply_add_count)

    def add_module(self, module: Any) -> None:
        kind = type(module)
        if kind in _PARSERS:
            require(kind.forward is _FORWARDS[kind] and "forward" not in vars(module))
            _PARSERS[kind](self, module)
        else:  # Importing torchvision takes seconds, and a model that uses it has imported it.
            transforms = sys.modules.get("torchvision.transforms")
            require(transforms and kind is transforms.Normalize and len(self.shape) == 3)
            self.add_normalization(module.mean, module.std)

    def add_sequential(self, module: nn.Sequential) -> None:
        for child in module:
            self.add_module(child)

    def add_dropout(self, module: nn.Module) -> None:
        require(not module.training)

    def add_flatten(self, module: nn.Flatten) -> None:
        require(module.start_dim == 1 and module.end_dim in (-1, len(self.shape)))
        self.shape = (math.prod(self.shape),)

    def add_relu(self, _: nn.Module | None) -> None:
        if not self.layers:
            self._append(Layer(LayerKind.AVERAGE_POOL, self.layer_shape))  # The identity.
        self.layers[-1].relu = True

    def add_linear(self, weight: Tensor, bias: Tensor | None = None) -> None:
        require(self._get_tensor(weight).dim() == 2 and weight.shape[1:] == self.shape)
        count = weight.shape[0]
        layer = Layer(LayerKind.LINEAR, (count, 1, 1), self.layer_shape[1:], weight=weight)
        layer.bias = self._get_vector(bias, count)
        self.multiply_add_count += weight.numel()
        self.shape = (count,)
        self._append(layer)

    def add_convolution(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        count, channel_count, *kernel = self._get_tensor(weight).shape
        require(len(self.shape) == 1 + len(kernel) and self.shape[0] == channel_count)
        require(groups == max(expand_sizes(dilation, 1)) == 1)
        if isinstance(padding, str):
            require(padding == "valid" or all(size % 2 for size in kernel))
            padding = tuple(size // 2 * (padding == "same") for size in kernel)
        stride, padding = expand_sizes(stride, len(kernel)), expand_sizes(padding, len(kernel))
        layer = self._add_window(LayerKind.CONVOLUTION, count, kernel, stride, padding)
        layer.weight, layer.bias = weight, self._get_vector(bias, count)
        self.multiply_add_count += weight.numel() * layer.output_shape[1] * layer.output_shape[2]

    def add_convolution_module(self, module: nn.Conv1d | nn.Conv2d) -> None:
        require(module.padding_mode == "zeros")
        settings = module.stride, module.padding, module.dilation, module.groups
        self.add_convolution(module.weight, module.bias, *settings)

    def add_max_pool(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> None:
        require(expand_sizes(dilation, 2) == (1, 1) and not (ceil_mode or return_indices))
        self._add_pool(LayerKind.MAX_POOL, kernel_size, stride, padding)

    def add_average_pool(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> None:
        require(divisor_override is None and not ceil_mode)
        self._add_pool(LayerKind.AVERAGE_POOL, kernel_size, stride, padding)

    def add_adaptive_pool(self, output_size: Any) -> None:
        require(
            len(self.shape) == 3
            and not (isinstance(output_size, tuple | list) and None in output_size)
        )
        sizes = list(zip(self.shape[1:], expand_sizes(output_size, 2), strict=True))
        require(all(size % count == 0 for size, count in sizes))
        self._add_pool(LayerKind.AVERAGE_POOL, [size // count for size, count in sizes], None, 0)

    def _add_pool(self, kind: LayerKind, kernel: Any, stride: Any, padding: Any) -> None:
        require(len(self.shape) == 3 and expand_sizes(padding, 2) == (0, 0))
        kernel = expand_sizes(kernel, 2)
        stride = kernel if stride is None else expand_sizes(stride, 2) or kernel
        self._add_window(kind, self.shape[0], kernel, stride, (0, 0))

    def add_batch_norm(self, module: nn.BatchNorm1d | nn.BatchNorm2d) -> None:
        require(not module.training and (len(self.shape) == 3) == (type(module) is nn.BatchNorm2d))
        self.add_affine(
            module.running_mean, module.running_var, module.weight, module.bias, module.eps
        )

    def add_affine(self, mean: Any, variance: Any, weight: Any, bias: Any, eps: float) -> None:
        """(x - mean) / sqrt(variance + eps) * weight + bias, for each channel."""
        tensors = mean, variance, weight, bias
        mean, variance, weight, bias = (self._get_vector(t, self.shape[0]) for t in tensors)
        require(mean is not None and variance is not None)
        layer = Layer(LayerKind.BATCH_NORM, self.layer_shape, weight=weight, bias=bias)
        layer.statistics, layer.eps = (mean, variance), float(eps)
        self._append(layer)

    def add_normalization(self, mean: Any, std: Any) -> None:
        for values in (mean, std):
            require(isinstance(values, tuple | list) and len(values) in (1, self.shape[0]))
            require(all(isinstance(value, int | float) for value in values))
        require(min(std) > 0)
        statistics = _create_statistics(tuple(mean), tuple(std), self.shape[0], self.device)
        self._append(Layer(LayerKind.BATCH_NORM, self.layer_shape, statistics=statistics))

    def _add_window(
        self, kind: LayerKind, count: int, kernel: Any, stride: Any, padding: Any
    ) -> Layer:
        if is_1d := len(kernel) == 1:
            kernel, stride, padding = (1, *kernel), (1, *stride), (0, *padding)
        _, height, width = self.layer_shape
        height = (height + 2 * padding[0] - kernel[0]) // stride[0] + 1
        width = (width + 2 * padding[1] - kernel[1]) // stride[1] + 1
        layer = Layer(kind, (count, height, width), tuple(kernel), tuple(stride), padding)
        self.shape = (count, width) if is_1d else (count, height, width)
        self._append(layer)
        return layer

    def _append(self, layer: Layer) -> None:
        require(min(self.layer_shape) > 0 and min(layer.output_shape) > 0)
        self.layers.append(layer)
        self.layer_shape = layer.output_shape
        self.max_element_count = max(self.max_element_count, math.prod(layer.output_shape))

    def _get_tensor(self, tensor: Any) -> Tensor:
        require(type(tensor) in (nn.Parameter, Tensor) and tensor.dtype == torch.float32)
        require(tensor.device == self.device and tensor.layout == torch.strided)
        require(tensor.is_contiguous())
        self.weight_count += tensor.numel()
        return tensor

    def _get_vector(self, tensor: Any, count: int) -> Any:
        require(tensor is None or self._get_tensor(tensor).shape == (count,))
        return tensor


@cache  # Never evicted, since a CUDA graph may read these tensors after the call.
def _create_statistics(
    mean: tuple[float, ...], std: tuple[float, ...], channel_count: int, device: torch.device
) -> tuple[Tensor, ...]:
    """The mean and the variance of the batch norm that equals (x - mean) / std."""
    variance = tuple(value**2 for value in std)
    rows = [row * (channel_count // len(row)) for row in (mean, variance)]
    return torch.tensor(rows, dtype=torch.float32, device=device).unbind()


_PARSERS: dict[Any, Callable[[ChainBuilder, Any], None]] = {
    nn.Sequential: ChainBuilder.add_sequential,
    nn.Identity: lambda *_: None,
    **dict.fromkeys([nn.Dropout, nn.Dropout1d, nn.Dropout2d], ChainBuilder.add_dropout),
    nn.Flatten: ChainBuilder.add_flatten,
    nn.ReLU: ChainBuilder.add_relu,
    nn.Linear: lambda chain, m: chain.add_linear(m.weight, m.bias),
    **dict.fromkeys([nn.Conv1d, nn.Conv2d], ChainBuilder.add_convolution_module),
    nn.MaxPool2d: lambda chain, m: chain.add_max_pool(
        m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode, m.return_indices
    ),
    nn.AvgPool2d: lambda chain, m: chain.add_average_pool(
        m.kernel_size, m.stride, m.padding, m.ceil_mode, True, m.divisor_override
    ),
    nn.AdaptiveAvgPool2d: lambda chain, m: chain.add_adaptive_pool(m.output_size),
    **dict.fromkeys([nn.BatchNorm1d, nn.BatchNorm2d], ChainBuilder.add_batch_norm),
}
_FORWARDS = {kind: kind.forward for kind in _PARSERS}
