"""Finds the plain chain of layers behind a small model that has a `forward` of its own.

The model's Python runs on two samples, and each torch call on the current activation becomes a
layer of the sequential engine. Any other use of an activation, such as a branch on its values or a
second consumer, rejects the model. Every call traces again, so no change to the model is missed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._native.private_api import pytree
from ..core.errors import call_foreign, decline_foreign_errors, require
from .sequential import ChainBuilder, SequentialEngine
from .signatures import has_signature

_METADATA = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
_METADATA |= {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")
}
_RESHAPES = {
    Tensor.view,
    Tensor.reshape,
    Tensor.flatten,
    Tensor.contiguous,
    Tensor.clone,
    Tensor.float,
}
_RESHAPES |= {Tensor.to, torch.flatten, torch.reshape}
_SOFTMAXES = {functional.softmax, torch.softmax, Tensor.softmax}
_LOG_SOFTMAXES = {functional.log_softmax, torch.log_softmax, Tensor.log_softmax}


def trace_chain(
    function: Callable[[Tensor], Any], x: Tensor, ends_in_softmax: bool
) -> SequentialEngine:
    """The engine for `function` on inputs like `x` [2, ...]. It omits a final softmax, as the
    model's adapter does."""
    tracer = _ChainTracer(x.detach().requires_grad_().clone())
    with decline_foreign_errors(), tracer:
        output = function(tracer.current)
    require(tracer.is_valid and output is tracer.current)
    require((tracer.head in _SOFTMAXES) == ends_in_softmax)
    return replace(tracer.chain.build(), ends_in_log_softmax=tracer.head in _LOG_SOFTMAXES)


class _ChainTracer(TorchFunctionMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.chain, self.current = ChainBuilder(x), x
        self.activations = {id(x): x}
        self.head: Any = None
        self.is_valid = True

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return func(*args, **kwargs)
        operands = [*args, *kwargs.values()]
        if any(
            isinstance(operand, list | tuple | dict) and type(operand) is not torch.Size
            for operand in operands
        ):
            operands = pytree.tree_leaves(operands)
        used = [operand for operand in operands if id(operand) in self.activations]
        if not used:
            return call_foreign(func, *args, **kwargs)
        # The model may catch the error, so the flag records it too.
        was_valid, self.is_valid = self.is_valid, False
        require(len(used) == 1 and bool(args) and args[0] is self.current and self.head is None)
        require(torch.is_grad_enabled() and "out" not in kwargs)  # No custom autograd function.
        result = call_foreign(func, *args, **kwargs)
        require(isinstance(result, Tensor) and result.dtype == torch.float32)
        if func in _SOFTMAXES or func in _LOG_SOFTMAXES:
            require(
                result.dim() == 2 and (args[1] if len(args) > 1 else kwargs.get("dim")) in (1, -1)
            )
            self.head = func
        elif func in _RESHAPES:
            if result.shape != self.current.shape:
                self.chain.shape = (self.current[0].numel(),)
        else:
            require(func in _RULES and has_signature(_RULES[func], len(args) - 1, *kwargs))
            _RULES[func](self.chain, *args[1:], **kwargs)
        require(result.shape == (2, *self.chain.shape))
        self.current = self.activations[id(result)] = result
        self.is_valid = was_valid
        return result


def _add_batch_norm(
    chain: ChainBuilder,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> None:
    require(not training)
    chain.add_affine(running_mean, running_var, weight, bias, eps)


def _add_dropout(
    chain: ChainBuilder, p: float = 0.5, training: bool = True, inplace: bool = False
) -> None:
    require(not training)


def _create_arithmetic_rule(name: str) -> Callable[[ChainBuilder, Any], None]:
    def add_arithmetic(chain: ChainBuilder, other: Any) -> None:
        """With one constant for each channel, as in a normalization."""
        require(isinstance(other, Tensor | float | int))
        constant, count = torch.as_tensor(other).detach().float(), chain.shape[0]
        shape = (1,) * (len(chain.shape) + 1 - constant.dim()) + tuple(constant.shape)
        require(shape[0] == 1 and shape[1] == constant.numel() and constant.numel() in (1, count))
        values, zeros, ones = (
            constant.flatten().expand(count).contiguous(),
            torch.zeros(count),
            torch.ones(count),
        )
        if name in ("add", "sub"):
            chain.add_affine(values if name == "sub" else -values, ones, None, None, 0.0)
        else:
            chain.add_affine(zeros, ones, values if name == "mul" else 1 / values, None, 0.0)

    return add_arithmetic


_RULES: dict[Any, Callable[..., None]] = {
    **dict.fromkeys([functional.conv1d, functional.conv2d], ChainBuilder.add_convolution),
    functional.linear: ChainBuilder.add_linear,
    **dict.fromkeys(
        [functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_],
        lambda chain, inplace=False: chain.add_relu(None),
    ),
    **dict.fromkeys([functional.max_pool2d, torch.max_pool2d], ChainBuilder.add_max_pool),
    functional.avg_pool2d: ChainBuilder.add_average_pool,
    functional.adaptive_avg_pool2d: ChainBuilder.add_adaptive_pool,
    functional.batch_norm: _add_batch_norm,
    **dict.fromkeys([functional.dropout, functional.dropout1d, functional.dropout2d], _add_dropout),
    **{
        function: _create_arithmetic_rule(name)
        for name in ("add", "sub", "mul", "div")
        for function in (getattr(torch, name), getattr(Tensor, name), getattr(Tensor, f"{name}_"))
    },
}
