"""The sequential engine: a small chain of stock layers, run without autograd.

It applies only where the module types alone determine what the model computes, so it needs no
tracing, profiling or comparison with the model.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .._native import private_api
from ..ops.sequential import CompiledChain, EagerChain, Layer, LayerKind, VjpFunction
from . import policy


class SequentialEngine:
    name = "sequential"

    def __init__(
        self,
        chain: CompiledChain | EagerChain,
        input_shape: Sequence[int],
        chunk_size: int,
        multiply_add_count: int,
    ) -> None:
        self.chain, self.input_shape = chain, input_shape  # [C, H, W]
        self.chunk_size, self.multiply_add_count = chunk_size, multiply_add_count

    def forward(self, x: Tensor, model_kwargs: Any = None) -> tuple[Tensor, VjpFunction]:
        output, compute_vjp = self._run(x, model_kwargs, True)
        if x.dim() == 4:
            return output, compute_vjp
        shape = x.shape
        return output, lambda grad_output: compute_vjp(grad_output).reshape(shape)

    def compute_output(self, x: Tensor, model_kwargs: Any = None) -> Tensor:
        return self._run(x, model_kwargs, False)[0]

    def _run(self, x: Tensor, model_kwargs: Any, needs_vjp: bool) -> tuple[Tensor, VjpFunction]:
        if model_kwargs:
            raise TypeError(f"nn.Sequential takes no model_kwargs, got {sorted(model_kwargs)}")
        x = x if x.dim() == 4 else x.reshape(x.shape[0], *self.input_shape)
        return self.chain.run(x, needs_vjp)


def create_sequential_engine(
    model: Any, mean: Sequence[float] | None, std: Sequence[float] | None, sample: Tensor
) -> SequentialEngine | None:
    """The engine for `model((x - mean) / std)` on inputs like the batch `sample`. Returns None
    unless the model is a small float32 chain of stock layers in eval mode with 2+ logits."""
    if type(model) not in _PARSERS or sample.dtype != torch.float32 or not 2 <= sample.dim() <= 4:
        return None
    if not (sample.is_cpu or sample.is_cuda):
        return None
    chain = ChainBuilder(sample)
    try:
        if mean is not None and std is not None:
            chain.add_normalization(mean, std)
        chain.add_module(model)
    except UnsupportedError:
        return None
    return None if private_api.has_module_hooks(chain.modules) else chain.build()


class UnsupportedError(Exception):
    pass


def require(condition: bool) -> None:
    if not condition:
        raise UnsupportedError


class ChainBuilder:
    def __init__(self, sample: Tensor) -> None:
        self.device = sample.device
        self.shape = tuple(sample.shape[1:])  # One sample's, as the next module receives it.
        height, width = (1, 1, *self.shape[1:])[-2:]
        self.input_shape = self.layer_shape = self.shape[0], height, width
        self.modules: list[nn.Module] = []
        self.layers: list[Layer] = []
        self.multiply_add_count = self.weight_count = 0
        self.max_element_count = math.prod(self.shape)

    def build(self) -> SequentialEngine | None:
        """Returns None unless the chain is small and ends in at least two logits."""
        has_logits = len(self.shape) == 1 and self.shape[0] > 1 and self.multiply_add_count > 0
        costs = self.multiply_add_count, self.weight_count, self.max_element_count
        # A ReLU's output is not a logit, and the model adapter has to interpret it.
        if not has_logits or self.layers[-1].relu or not policy.should_run_sequentially(*costs):
            return None
        is_cpu = self.device.type == "cpu"
        runner = CompiledChain(self.layers) if is_cpu else EagerChain(self.layers)
        # The CPU kernel keeps one block's activations at a time, so only the inputs bound a chunk.
        element_count = math.prod(self.input_shape) if is_cpu else self.max_element_count
        chunk_size = policy.get_chunk_size(self.device, element_count)
        chunk_size = -(-chunk_size // 64) * 64  # Whole SIMD blocks.
        return SequentialEngine(runner, self.input_shape, chunk_size, self.multiply_add_count)

    def add_module(self, module: Any) -> None:
        kind = type(module)
        require(isinstance(module, nn.Module) and "forward" not in vars(module))
        self.modules.append(module)
        if kind in _PARSERS:
            require(kind.forward is _FORWARDS[kind])
            _PARSERS[kind](self, module)
        else:  # Importing torchvision takes seconds, and a model that uses it has imported it.
            transforms = sys.modules.get("torchvision.transforms")
            require(transforms is not None and kind is transforms.Normalize)
            require(len(self.shape) == 3)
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

    def add_linear(self, module: nn.Linear) -> None:
        weight = self._get_tensor(module.weight)
        require(weight.dim() == 2 and weight.shape[1:] == self.shape)
        count = weight.shape[0]
        layer = Layer(LayerKind.LINEAR, (count, 1, 1), self.layer_shape[1:], weight=weight)
        layer.bias = self._get_vector(module.bias, count)
        self.multiply_add_count += weight.numel()
        self.shape = (count,)
        self._append(layer)

    def add_convolution(self, module: nn.Conv1d | nn.Conv2d) -> None:
        weight, padding = self._get_tensor(module.weight), module.padding
        count, channel_count, *kernel = weight.shape
        require(len(self.shape) == 1 + len(kernel) and self.shape[0] == channel_count)
        require(module.groups == max(module.dilation) == 1 and module.padding_mode == "zeros")
        if isinstance(padding, str):
            require(padding == "valid" or all(size % 2 for size in kernel))
            padding = tuple(size // 2 * (padding == "same") for size in kernel)
        layer = self._add_window(LayerKind.CONVOLUTION, count, kernel, module.stride, padding)
        layer.weight, layer.bias = weight, self._get_vector(module.bias, count)
        self.multiply_add_count += weight.numel() * layer.output_shape[1] * layer.output_shape[2]

    def add_pool(self, module: nn.MaxPool2d | nn.AvgPool2d) -> None:
        if isinstance(module, nn.MaxPool2d):
            require(module.dilation in (1, (1, 1)) and not module.return_indices)
            kind = LayerKind.MAX_POOL
        else:
            require(module.divisor_override is None)
            kind = LayerKind.AVERAGE_POOL
        self.add_pool_window(
            kind, module.kernel_size, module.stride, module.padding, module.ceil_mode
        )

    def add_pool_window(
        self, kind: LayerKind, kernel: Any, stride: Any, padding: Any, ceil_mode: bool
    ) -> None:
        require(len(self.shape) == 3 and padding in (0, (0, 0)) and not ceil_mode)
        self._add_window(kind, self.shape[0], _to_pair(kernel), _to_pair(stride), (0, 0))

    def add_adaptive_pool(self, module: nn.AdaptiveAvgPool2d) -> None:
        require(len(self.shape) == 3)
        sizes = list(zip(self.shape[1:], _to_pair(module.output_size), strict=True))
        require(all(size % count == 0 for size, count in sizes))
        kernel = [size // count for size, count in sizes]
        self._add_window(LayerKind.AVERAGE_POOL, self.shape[0], kernel, kernel, (0, 0))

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


def _to_pair(value: Any) -> tuple[int, ...]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    require(len(pair) == 2 and all(type(size) is int and size > 0 for size in pair))
    return pair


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
    nn.Linear: ChainBuilder.add_linear,
    **dict.fromkeys([nn.Conv1d, nn.Conv2d], ChainBuilder.add_convolution),
    **dict.fromkeys([nn.MaxPool2d, nn.AvgPool2d], ChainBuilder.add_pool),
    nn.AdaptiveAvgPool2d: ChainBuilder.add_adaptive_pool,
    **dict.fromkeys([nn.BatchNorm1d, nn.BatchNorm2d], ChainBuilder.add_batch_norm),
}
_FORWARDS = {kind: kind.forward for kind in _PARSERS}
