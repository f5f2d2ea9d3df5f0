"""One rule for each torch function that can be fused.

A convolution or linear layer returns a LazyTensor. Batch norm, a residual sum and the activation
attach to it. A rule returns None for a call that it does not cover, which then runs unfused.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._native import has_kernels
from ..._native.private_api import get_version
from ...ops.activation import CHANNEL_ALIGNMENT, Activation
from .. import policy
from ..signatures import expand_sizes
from .aliasing import WriteGuard
from .convolution import Geometry, MaxPool
from .elementwise import LayerNorm
from .lazy import ElementwiseNode, InputNode, LayerNode, LazyTensor, materialize
from .weights import BatchNorm, FoldedWeights

Rule = Callable[..., Tensor | None]
_KERNEL_DTYPES = torch.float32, torch.float16, torch.bfloat16


@dataclass(slots=True)
class RuleContext:
    weights: FoldedWeights  # Those of the current layer.
    guard: WriteGuard


def _get_node(value: Any, kind: type) -> Any:
    """The node behind a LazyTensor that has not been computed."""
    if type(value) is LazyTensor and value.value is None and type(value.node) is kind:
        return value.node
    return None


def _extend_node(lazy: Any, in_place: bool, **changes: Any) -> LazyTensor:
    node = replace(lazy.node, **changes)
    if not in_place:
        return LazyTensor(node, lazy.shape, lazy.dtype)
    lazy.node = node
    return lazy


def _fuse_convolution(
    context: RuleContext,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    weights = context.weights
    if isinstance(padding, str) or input.dim() != weight.dim() or not weights.owns(weight, bias):
        return None
    dim_count = weight.dim() - 2
    stride, padding, dilation = (expand_sizes(v, dim_count) for v in (stride, padding, dilation))
    geometry = Geometry(stride, padding, dilation, groups)
    spans = geometry.compute_spans(input.shape[2:], weight.shape[2:])
    if input.shape[1] != weight.shape[1] * groups or min(spans) < 0:
        return None  # torch reports the error.
    sizes = [span // step + 1 for span, step in zip(spans, stride, strict=True)]
    if dim_count == 1:
        geometry = Geometry((1, *stride), (0, *padding), (1, *dilation), groups)
    input_node = None
    is_square = dim_count == 2 and stride[0] == stride[1] and padding[0] == padding[1]
    if is_square and dilation == (1, 1) and groups == 1 and input.shape[1] <= 4:
        input_node = _get_node(input, InputNode) or InputNode(materialize(input).float())
    x = input_node.x if input_node else materialize(input)
    node = LayerNode(weights, x, weight, bias, geometry, get_version(x), input_node)
    return LazyTensor(node, (x.shape[0], weight.shape[0], *sizes), weights.dtype)


def _fuse_linear(
    context: RuleContext, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    weights = context.weights
    if weight.dim() != 2 or input.dim() < 2 or not weights.owns(weight, bias):
        return None
    x = materialize(input)
    node = LayerNode(weights, x, weight, bias, None, get_version(x))
    return LazyTensor(node, (*x.shape[:-1], weight.shape[0]), weights.dtype)


def _fuse_batch_norm(
    context: RuleContext,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    node, tensors = _get_node(input, LayerNode), (running_mean, running_var, weight, bias)
    if training or any(tensor is None for tensor in tensors) or not context.weights.owns(*tensors):
        return None
    batch_norm = BatchNorm(*tensors, eps)
    is_foldable = node and not node.batch_norm and not node.relu and node.residual is None
    if is_foldable and (node.geometry or input.dim() == 2):
        return _extend_node(input, False, batch_norm=batch_norm)
    if not _supports_affine(input) or running_mean.shape != input.shape[1:2]:
        return None
    x = materialize(input)
    node = ElementwiseNode(x, get_version(x), context.weights.get_affine(batch_norm))
    return LazyTensor(node, x.shape, x.dtype)


def _supports_affine(x: Tensor) -> bool:
    return x.dim() == 4 and x.shape[1] % CHANNEL_ALIGNMENT == 0 and x.dtype in _KERNEL_DTYPES


def _fuse_activation(input: Any, activation: Activation, in_place: bool) -> Tensor | None:
    node = _get_node(input, ElementwiseNode)
    if node and node.activation == Activation.IDENTITY:
        return _extend_node(input, in_place, activation=activation)
    node = _get_node(input, LayerNode)
    if activation == Activation.RELU:
        return _extend_node(input, in_place, relu=True) if node else None
    if (in_place and not node) or input.numel() % CHANNEL_ALIGNMENT:
        return None
    if input.dtype not in _KERNEL_DTYPES or not has_kernels(input):
        return None
    affine = None
    if (
        node
        and node.batch_norm
        and not node.relu
        and node.residual is None
        and _supports_affine(input)
    ):
        # The activation kernel applies batch norm at no cost, where cuDNN adds a bias separately.
        x, affine = (
            replace(node, batch_norm=None).compute(),
            node.weights.get_affine(node.batch_norm),
        )
    else:
        x = node.compute() if in_place else materialize(input)
    node = ElementwiseNode(x, get_version(x), affine, activation)
    if not in_place:
        return node.compute()
    input.node = node
    return input


def _fuse_relu(context: RuleContext, input: Tensor, inplace: bool = False) -> Tensor | None:
    return _fuse_activation(input, Activation.RELU, inplace)


def _fuse_silu(context: RuleContext, input: Tensor, inplace: bool = False) -> Tensor | None:
    return _fuse_activation(input, Activation.SILU, inplace)


def _fuse_gelu(context: RuleContext, input: Tensor, approximate: str = "none") -> Tensor | None:
    activation = {"none": Activation.GELU, "tanh": Activation.GELU_TANH}.get(approximate)
    return None if activation is None else _fuse_activation(input, activation, False)


def _fuse_layer_norm(
    context: RuleContext,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if weight is None or bias is None or not context.weights.owns(weight, bias):
        return None
    is_plain = tuple(normalized_shape) == input.shape[-1:] == weight.shape == bias.shape
    if (
        not is_plain
        or weight.dtype != torch.float32
        or not policy.should_use_layer_norm_kernel(input)
    ):
        return None
    return LayerNorm.apply(materialize(input), weight.detach(), bias.detach(), eps)


def _create_arithmetic_rule(operation: Any, in_place: bool) -> Rule:
    def fuse_arithmetic(
        context: RuleContext, left: Any = None, right: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor | None:
        if args or kwargs:
            return None
        input_node = _get_node(left, InputNode)
        if input_node and left.dim() == 4 and _is_channel_constant(right, left):
            context.guard.watch(right)
            constant = right.detach() if isinstance(right, Tensor) else right
            operations = (*input_node.operations, (operation, constant))
            return _extend_node(left, in_place, operations=operations)
        if operation is not torch.add or not isinstance(right, Tensor) or left is right:
            return None
        for lazy, other in [(left, right), (right, left)][: 1 if in_place else 2]:
            node = _get_node(lazy, LayerNode)
            accepts_residual = node and node.geometry and not node.relu and node.residual is None
            if accepts_residual and getattr(other, "shape", None) == lazy.shape:
                if other.dtype not in (torch.float32, lazy.dtype):
                    return None
                other = materialize(other)
                version = node.version + get_version(other)
                return _extend_node(lazy, in_place, residual=other, version=version)
        return None

    return fuse_arithmetic


def _is_channel_constant(constant: Any, x: Tensor) -> bool:
    if not isinstance(constant, Tensor):
        return isinstance(constant, int | float)
    if type(constant) is LazyTensor or constant.grad_fn is not None or constant.dtype != x.dtype:
        return False
    return constant.shape in ((x.shape[1], 1, 1), (1, x.shape[1], 1, 1), (1, 1, 1), (1,), ())


def _fuse_max_pool(
    context: RuleContext,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    window = [expand_sizes(value, 2) for value in (kernel_size, stride or kernel_size, padding)]
    is_plain = not ceil_mode and not return_indices and expand_sizes(dilation, 2) == (1, 1)
    is_square = all(rows == columns < 16 for rows, columns in window)
    if not (is_plain and is_square and input.dim() == 4 and input.shape[1] % 16 == 0):
        return None
    node = _get_node(input, LayerNode)
    relu = bool(node and node.relu)
    x = node.compute(skip_relu_backward=True) if relu else materialize(input)
    return MaxPool.apply(x, tuple(sizes[0] for sizes in window), relu)


def _fuse_attention(
    context: RuleContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """In bfloat16 on a few hundred tokens, matrix products beat the CPU's flash attention."""
    is_plain = attn_mask is None and not (dropout_p or is_causal or enable_gqa)
    is_cpu_bfloat16 = query.is_cpu and context.weights.dtype == torch.bfloat16
    if not (is_plain and is_cpu_bfloat16 and key.shape[-2] <= 1024):
        return None
    query, key, value = (t.to(context.weights.dtype) for t in materialize((query, key, value)))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return ((query * scale) @ key.mT).softmax(-1) @ value


def compute_logits(context: RuleContext, input: Any, **_: Any) -> Tensor | None:
    """Computes `input` in float32 if it is the uncomputed [N, C] output of a linear layer."""
    node = _get_node(input, LayerNode)
    if not node or node.geometry or node.batch_norm or node.relu or input.dim() != 2:
        return None
    input.value = node.compute_in_float32()
    return input


def _fuse_dropout(
    context: RuleContext, input: Tensor, p: float = 0.5, training: bool = True, **_: Any
) -> Tensor | None:
    return None if training else input


CONVOLUTIONS = {functional.conv1d, functional.conv2d}
RULES: dict[Any, Rule] = {
    **dict.fromkeys(CONVOLUTIONS, _fuse_convolution),
    functional.linear: _fuse_linear,
    functional.batch_norm: _fuse_batch_norm,
    **dict.fromkeys([functional.relu, torch.relu, Tensor.relu], _fuse_relu),
    **dict.fromkeys([torch.relu_, Tensor.relu_], lambda context, x: _fuse_relu(context, x, True)),
    functional.silu: _fuse_silu,
    functional.gelu: _fuse_gelu,
    functional.layer_norm: _fuse_layer_norm,
    functional.max_pool2d: _fuse_max_pool,
    functional.dropout: _fuse_dropout,
    functional.scaled_dot_product_attention: _fuse_attention,
    Tensor.float: compute_logits,
}
for _operation in (torch.add, torch.sub, torch.mul, torch.div):
    _name = _operation.__name__
    RULES[_operation] = RULES[getattr(Tensor, _name)] = _create_arithmetic_rule(_operation, False)
    RULES[getattr(Tensor, f"{_name}_")] = _create_arithmetic_rule(_operation, True)
