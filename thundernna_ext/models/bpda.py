"""A step that runs as it is in the forward pass and as the identity in the backward pass (BPDA)."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class _SubstituteGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], surrogate: Tensor) -> Tensor:
        return values[0].detach()  # In a list, the value is no input of this node.

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, Tensor]:
        return None, grad_output


def substitute_gradient(value: Tensor, surrogate: Tensor) -> Tensor:
    """The exact bits and strides of `value`, with the gradient of `surrogate`."""
    return _SubstituteGradient.apply([value], surrogate)


def _convert_to_array(x: Tensor) -> np.ndarray:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def _call_on_accepted_type(function: Callable[[Any], Any], x: Tensor) -> Any:
    """Tries a copy of `x` as a tensor, as a CPU tensor and as a numpy array."""
    try:
        return function(x.clone())
    except (TypeError, AttributeError, ValueError) as error:
        for convert in (_convert_to_array,) if x.is_cpu else (Tensor.cpu, _convert_to_array):
            try:
                return function(convert(x.clone()))
            except (TypeError, AttributeError, ValueError) as other:
                error.add_note(f"With the input converted for numpy: {other!r}")
        raise


class StraightThrough(nn.Module):
    """A module, to fit in `nn.Sequential`, and a descriptor, to decorate methods."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        if not isinstance(function, nn.Module):
            functools.update_wrapper(self, function, ("__name__", "__doc__"), updated=())

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        index = next((i for i, arg in enumerate(args) if isinstance(arg, Tensor)), None)
        if index is None:
            raise TypeError(
                "A straight_through function requires a tensor as a positional argument"
            )
        x = args[index]
        with torch.no_grad():
            value = _call_on_accepted_type(
                lambda copy: self.function(*args[:index], copy, *args[index + 1 :], **kwargs),
                x.detach(),
            )
            if not isinstance(value, Tensor):
                value = torch.from_numpy(np.array(value, order="C"))
            if value.shape != x.shape:
                raise ValueError(
                    f"straight_through requires a function that keeps its input's shape "
                    f"{tuple(x.shape)}, got {tuple(value.shape)}: reshape or resize outside it"
                )
            value = value.to(x.device, x.dtype)
        return substitute_gradient(value, x) if x.requires_grad else value


def straight_through(function: Callable[..., Any]) -> StraightThrough:
    """Gives a non-differentiable step, such as a JPEG codec, the gradient of the identity.

    Args:
        function: maps a batch to a tensor or an array of the same shape. It receives a detached
            copy of the batch: as a tensor or, if it rejects a tensor, as a numpy array.

    Returns:
        A module that returns the value of `function`, in the dtype and on the device of its input.
    """
    if not callable(function):
        raise TypeError(f"function is a {type(function).__name__}: pass a function or an nn.Module")
    return StraightThrough(function)
