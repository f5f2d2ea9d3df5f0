"""Intercepts a model's torch calls and dispatches each to a fusion rule or to torch itself."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._native import private_api
from ...core.errors import UnsupportedError, call_foreign, decline_foreign_errors
from ..signatures import has_signature
from .aliasing import CONDITIONAL_ALIASES, UNTRACKED_ACCESSES, WriteGuard
from .lazy import InputNode, LazyInputError, LazyTensor, materialize
from .rules import CONVOLUTIONS, RULES, RuleContext, compute_logits
from .weights import FoldedWeights

ModelFunction = Callable[..., Any]  # (x, model_kwargs) -> output

_METADATA = {Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
_METADATA |= {
    getattr(Tensor, name).__get__
    for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "itemsize")
}
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
# These select their own dtypes, read only an operand's shape, or need float32 statistics.
_KEEPS_DTYPES = {
    *(Tensor.to, Tensor.type_as, Tensor.__setitem__, Tensor.expand_as),
    *(Tensor.reshape_as, functional.batch_norm),
}


def fuse(
    function: ModelFunction, weights: FoldedWeights, leading_weights: Sequence[FoldedWeights] = ()
) -> ModelFunction:
    """Returns `function` with fused layers. It never writes to `x`, and builds an autograd graph
    only if `x.requires_grad`. The first convolutions, and the layers between them, take their
    weights from `leading_weights`, one entry each."""
    is_lazy = True

    def run_pass(x: Tensor, model_kwargs: Any) -> Any:
        guard = WriteGuard()
        for one in {weights, *leading_weights}:
            guard.watch_weights(one.get_watched_tensors())
        mode = _FusionMode(weights, leading_weights, guard, is_lazy)
        model_input = mode.track(LazyTensor(InputNode(x), x.shape, x.dtype))
        with decline_foreign_errors(), mode:
            output = function(model_input, model_kwargs)
        compute_logits(mode.context, output)
        output = materialize(output)
        del model_input
        # The caller may overwrite `x`, so placeholders that the model has stored are computed now.
        materialize([reference() for reference in mode.placeholders])
        guard.check()
        return output

    def run_fused(x: Tensor, model_kwargs: Any = None) -> Any:
        nonlocal is_lazy
        # Inference tensors have no version counters, which the write checks need.
        with torch.inference_mode(False), torch.set_grad_enabled(x.requires_grad):
            x = x.clone() if x.is_inference() else x
            try:
                return run_pass(x, model_kwargs)
            except LazyInputError:
                is_lazy = False  # Every layer is computed at once, which still uses its kernel.
            return run_pass(x, model_kwargs)

    return run_fused


class _FusionMode(TorchFunctionMode):
    def __init__(
        self,
        weights: FoldedWeights,
        leading_weights: Sequence[FoldedWeights],
        guard: WriteGuard,
        is_lazy: bool,
    ) -> None:
        super().__init__()
        self.default_weights, self.leading_weights = weights, iter(leading_weights)
        self.context = RuleContext(leading_weights[0] if leading_weights else weights, guard)
        self.is_lazy, self.is_grad_enabled = is_lazy, torch.is_grad_enabled()
        self.placeholders: list[weakref.ref[LazyTensor]] = []

    def track(self, tensor: Tensor) -> Tensor:
        if not self.is_lazy:
            return materialize(tensor)
        if type(tensor) is LazyTensor:
            self.placeholders.append(weakref.ref(tensor))
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        with private_api.disable_subclass_overrides():
            if func in _METADATA:
                value = args[0].value if type(args[0]) is LazyTensor else None
                return func(args[0] if value is None else value, *args[1:], **kwargs)
            if torch.is_grad_enabled() != self.is_grad_enabled:
                if LazyTensor in types:
                    raise LazyInputError("the model uses no_grad or a custom autograd function")
            elif (rule := RULES.get(func)) and has_signature(rule, len(args), *kwargs):
                if func in CONVOLUTIONS:
                    self.context.weights = next(self.leading_weights, self.default_weights)
                result = rule(self.context, *args, **kwargs)
                if result is not None:
                    return self.track(result)
            return self._run_unfused(func, materialize(args), materialize(kwargs))

    def _run_unfused(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs `func` itself, with float32 operands cast to the dtype of the activations."""
        if func == _GET_DATA and self.context.weights.owns(args[0]):
            return args[0].detach()  # Unlike .data, it shares the version counter.
        if func in UNTRACKED_ACCESSES or (func is Tensor.view and _has_dtype(args, kwargs)):
            raise UnsupportedError(f"the model accesses a tensor's memory through {func}")
        if func is Tensor.view:  # The model may rely on a layout that has changed.
            func, args, kwargs = Tensor.reshape, (*args, *kwargs.values()), {}
        func = Tensor.reshape_as if func is Tensor.view_as else func
        dtype = self.context.weights.dtype
        operands = args[0] if args and type(args[0]) in (list, tuple) else args
        if (
            dtype != torch.float32
            and func not in _KEEPS_DTYPES
            and any(getattr(operand, "dtype", None) == dtype for operand in operands)
        ):
            start = int(func.__name__.endswith("_") and not func.__name__.endswith("__"))
            args = (*args[:start], *map(self._downcast, args[start:]))
            kwargs = {key: v if key == "out" else self._downcast(v) for key, v in kwargs.items()}
        result = call_foreign(func, *args, **kwargs)
        if func in CONDITIONAL_ALIASES:
            self.context.guard.watch(result, *args[:1], *kwargs.values())
        return result

    def _downcast(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._downcast, value))
        if not (isinstance(value, Tensor) and value.dtype == torch.float32 and value.dim() > 0):
            return value
        weights, guard = self.context.weights, self.context.guard
        copy = weights.cast(value)  # The function may write to it, or return a view of it.
        if weights.owns(value):
            guard.watch_weights([copy])
        else:
            guard.watch(value, copy)
        return copy


def _has_dtype(args: Any, kwargs: Any) -> bool:
    return "dtype" in kwargs or isinstance(args[-1], torch.dtype)
