"""Runs a model with straight-through gradients. Its forward values do not change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._native.private_api import pytree
from .bpda import substitute_gradient
from .dependence import REMAINDERS, Dependence, DependenceTracker, is_flat_operation
from .inventory import ModelInventory
from .operations import AFFINE_LAYERS, COPIES, iterate_tensors
from .outputs import convert_arrays

_LEVEL_SCALES = (1.0, 255.0, 1 / 255)


def _estimate_slope(value: Tensor, source: Tensor) -> Tensor:
    """Each row's least-squares slope of `value` on `source`. A codec can return 0..255, and a
    wrong scale would unbalance the model's branches. A slope near 1 is the identity."""
    shape = (len(value), -1) if value.dim() else (1, 1)
    rows = [
        tensor.detach().to(value.device, torch.float32).reshape(shape) for tensor in (value, source)
    ]
    centered_value, centered_source = (row - row.mean(1, keepdim=True) for row in rows)
    slope = (centered_value * centered_source).sum(1) / centered_source.square().sum(1)
    slope = torch.where(centered_value.any(1) & slope.isfinite(), slope, 1.0)
    for scale in _LEVEL_SCALES:
        slope = torch.where((slope > scale / 2) & (slope < scale * 2), scale, slope)
    return slope.reshape(value.shape[:1] + (1,) * (value.dim() - 1))


def _compute_surrogate(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """The differentiable counterpart of a flat operation."""
    x = args[0]
    if name in ("floor_divide", "div"):
        return x / (args[1] if len(args) > 1 else kwargs["other"])
    if name in REMAINDERS:
        return x * 0
    return -x if name in ("le", "lt", "less", "less_equal") else x.clone()


class _SurrogateMode(DependenceTracker):
    """A flat floating-point operation gets its surrogate at once. A value that has left autograd
    (an integer cast, a comparison, numpy, no_grad) is reconnected when it is next used as a float,
    to the tensor that it came from or to the input, whichever has its shape."""

    reconnects_early = True  # Otherwise only at affine layers and at the output.

    def call_operation(
        self, func: Any, name: str, is_in_place: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if not torch.is_grad_enabled() or "out" in kwargs:
            return super().call_operation(func, name, is_in_place, args, kwargs)
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
        if name == "requires_grad" and is_in_place and self.reconnects_early and args[0].grad_fn:
            raise RuntimeError("The model starts a backward pass of its own")
        # A detached factor of a connected tensor is a gate, as in x * (x > 0).float().
        is_gate = name == "mul" and any(map(self.is_connected, iterate_tensors(args)))
        is_property = getattr(func, "__name__", "") in ("__get__", "__set__")
        is_early = self.reconnects_early and not (is_gate or is_property or name in COPIES)
        if is_early or name in AFFINE_LAYERS:
            first = 1 if is_in_place else 0
            args = (*args[:first], *map(self.reconnect, args[first:]))
        x = args[0] if args else None
        if not (is_flat_operation(name, kwargs) and isinstance(x, Tensor) and self.is_connected(x)):
            return super().call_operation(func, name, is_in_place, args, kwargs)
        value = func(x.detach().clone() if is_in_place else x, *args[1:], **kwargs)
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return super().call_operation(func, name, is_in_place, args, kwargs)
        value = substitute_gradient(value, _compute_surrogate(name, args, kwargs).expand_as(value))
        result = x.copy_(value) if is_in_place else value
        self.set_dependence(result, Dependence())
        return result

    def reconnect(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.reconnect, value))
        if not isinstance(value, Tensor) or value.requires_grad:
            return value
        dependence = self.get_dependence(value)
        if dependence is None or not value.is_floating_point() or not value.numel():
            return value
        for source in (dependence.source, self.x):
            if source is not None and source.shape == value.shape:
                surrogate = source.to(value.device) * _estimate_slope(value, source)
                value = substitute_gradient(value.clone(), surrogate)  # It may be written later.
                self.set_dependence(value, Dependence())
                break
        return value

    def reconnect_output(self, output: Any) -> Any:
        return pytree.tree_map(self.reconnect, convert_arrays(output, self.x.device))


class SurrogateModel:
    """`model`, with straight-through gradients whenever its input requires gradients."""

    def __init__(self, model: Callable[..., Any], inventory: ModelInventory) -> None:
        self._model, self._inventory = model, inventory
        self._reconnects_early = True

    def __call__(self, x: Tensor, **model_kwargs: Any) -> Any:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self._model(x, **model_kwargs)
        mode = _SurrogateMode(self._inventory, x)
        mode.reconnects_early = self._reconnects_early
        try:
            return mode.run(lambda copy: self._model(copy, **model_kwargs), mode.reconnect_output)
        except (RuntimeError, TypeError, AttributeError) as error:
            if not self._reconnects_early or isinstance(error, torch.OutOfMemoryError):
                raise
        self._reconnects_early = False  # The model needs its detached tensors to stay detached.
        return self(x, **model_kwargs)
