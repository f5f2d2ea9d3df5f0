"""Layers that have been called but not yet computed, so that later operations can be fused in."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._native import private_api
from ...core.boxes import DetectorOutput
from ...core.errors import UnsupportedError
from ...ops.activation import Activation
from .convolution import Convolution, Geometry, Patchify
from .elementwise import Activate
from .linear import apply_linear
from .weights import BatchNorm, FoldedWeights


@dataclass(slots=True)
class InputNode:
    """The input, after additions and multiplications by one constant for each channel."""

    x: Tensor
    operations: tuple[tuple[Any, Any], ...] = ()  # (torch.add, sub, mul or div; the constant)

    def compute(self) -> Tensor:
        x = self.x if self.operations else self.x.clone()
        for operation, constant in self.operations:
            x = operation(x, constant)
        return x

    def compute_affine(self) -> Tensor | None:
        """[2, C, 1, 1]: each channel's scale and shift."""
        if not self.operations:
            return None
        affine = self.x.new_zeros(2, self.x.shape[1], 1, 1)
        affine[0].fill_(1)
        for operation, constant in self.operations:
            rows = affine[1:] if operation in (torch.add, torch.sub) else affine
            operation(rows, constant, out=rows)
        return affine


@dataclass(slots=True)
class LayerNode:
    """relu(batch_norm(convolution or linear(x)) + residual), where each stage is optional."""

    weights: FoldedWeights
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry | None  # None for a linear layer. A 1-D convolution has a height of 1.
    version: int  # The summed versions of `x` and `residual` when the model passed them.
    input_node: InputNode | None = None  # Set for a first convolution, which reads patches.
    batch_norm: BatchNorm | None = None
    residual: Tensor | None = None
    relu: bool = False

    def compute(self, skip_relu_backward: bool = False) -> Tensor:
        x, residual, geometry = self.get_input(), self.residual, self.geometry
        patch_size = geometry.stride[0] if geometry and self.input_node else 0
        layer = self.weights.get_layer(self.weight, self.bias, self.batch_norm, patch_size)
        dtype = self.weights.dtype
        if geometry is None:
            return apply_linear(x.to(dtype), layer, self.relu)
        if self.input_node:
            spans = geometry.compute_spans(x.shape[2:], self.weight.shape[2:])
            kernel = layer.weight.shape[2:]
            grid = [span // patch_size + size for span, size in zip(spans, kernel, strict=True)]
            affine, padding = self.input_node.compute_affine(), geometry.padding[0]
            x = Patchify.apply(x, affine, patch_size, padding, grid, layer.weight)
            geometry = Geometry((1, 1), (0, 0), (1, 1), 1)
        if is_1d := x.dim() == 3:
            x, residual = x.unsqueeze(2), None if residual is None else residual.unsqueeze(2)
        residual = None if residual is None else residual.to(dtype)
        out = Convolution.apply(
            x.to(dtype), residual, layer, geometry, self.relu, skip_relu_backward
        )
        return out.squeeze(2) if is_1d else out

    def compute_in_float32(self) -> Tensor:
        """For the last linear layer: it costs little, and rounded logits would distort the loss."""
        bias = None if self.bias is None else self.bias.detach()
        return functional.linear(self.get_input().float(), self.weight.detach(), bias)

    def get_input(self) -> Tensor:
        inputs = (self.x,) if self.residual is None else (self.x, self.residual)
        _check_version(inputs, self.version)
        return self.x


@dataclass(slots=True)
class ElementwiseNode:
    """activation(batch_norm(x)), where no convolution can absorb them."""

    x: Tensor
    version: int
    affine: Tensor | None  # [2, C]: the batch norm's scale and shift.
    activation: Activation = Activation.IDENTITY

    def compute(self) -> Tensor:
        _check_version((self.x,), self.version)
        return Activate.apply(self.x, self.affine, self.activation)


def _check_version(inputs: tuple[Tensor, ...], version: int) -> None:
    if sum(map(private_api.get_version, inputs)) != version:
        raise UnsupportedError(
            "the model overwrites a layer's input before the layer's output is read"
        )


class LazyTensor(Tensor):
    """A placeholder for a node's result. The first function that cannot be fused computes it."""

    node: InputNode | LayerNode | ElementwiseNode
    value: Tensor | None

    @staticmethod
    def __new__(cls: Any, node: Any, shape: Any, dtype: torch.dtype) -> "LazyTensor":
        # With requires_grad, a custom autograd function that returns its input reaches
        # __torch_dispatch__. Without it, that function's backward would be skipped silently.
        lazy = private_api.create_wrapper_tensor(
            cls, shape, dtype, node.x.device, torch.is_grad_enabled()
        )
        lazy.node, lazy.value = node, None
        return lazy

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached by a placeholder that the model stored, and that is read after the pass."""
        return func(*materialize(args), **materialize(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise LazyInputError(f"the model calls {func} from outside Python")


class LazyInputError(UnsupportedError):
    """A LazyTensor reached code that cannot compute it, or where autograd cannot track it."""


def materialize(value: Any) -> Any:
    """`value` with every LazyTensor in it computed."""
    kind = type(value)
    if kind is LazyTensor:
        if value.value is None:
            value.value = value.node.compute()
        return value.value
    if kind is tuple or kind is list:
        return kind(map(materialize, value))
    if kind is DetectorOutput:
        return kind._make(map(materialize, value))
    return {key: materialize(item) for key, item in value.items()} if kind is dict else value
