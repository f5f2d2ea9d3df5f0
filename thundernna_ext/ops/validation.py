"""Validation of the arguments that the step and the attacks share."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any

import torch
from torch import Tensor

Amount = float | Tensor  # One value for the batch, or one for each sample.
Bounds = tuple[float, float]
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
RULES, NORMS = ("reciprocal", "sign"), ("linf", "l2", "l1")


def validate_choice(name: str, value: Any, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"{name}={value!r} is unknown: use one of {', '.join(map(repr, allowed))}")


def validate_bounds(value: Any) -> Bounds:
    if value is None:
        return -math.inf, math.inf
    try:
        low, high = value
        low, high = float(low), float(high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise ValueError(f"bounds={value!r} is invalid: pass (low, high) with low < high, or None")
    return low, high


def validate_amount(name: str, value: Any, x: Tensor) -> Amount:
    """A finite number of at least zero, or a tensor of them with one for each sample of `x`."""
    if isinstance(value, float | int | Real):
        if not 0 <= float(value) < math.inf:
            raise ValueError(f"{name}={value} is invalid: pass a finite number of at least 0")
        return float(value)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        try:
            value = torch.as_tensor(value, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"{name}={value!r} is invalid: pass a number such as 4/255, or one for each sample"
            ) from None
    count = x.shape[0] if x.dim() else 0
    if value.dim() == 0 and not count:
        return validate_amount(name, value.item(), x)
    if value.dim() and (value.shape[0] != count or value.numel() != count):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}: pass one number, or {count} (one per sample)"
        )
    # Reading a GPU tensor would be a host sync. There the kernel takes bad values as zero.
    if value.is_cpu and count and not torch.compiler.is_compiling():
        for extreme in value.detach().aminmax():
            validate_amount(name, extreme.item(), x)
    if value.dim() != 1:
        value = value.reshape(-1).expand(count)
    return value.to(x.device)


def validate_mask(value: Any, x: Tensor) -> Tensor:
    """A boolean view with the shape of `x`."""
    value = torch.as_tensor(value, device=x.device)
    sizes = zip(value.shape[::-1], x.shape[::-1], strict=False)
    if value.dim() > x.dim() or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"mask has shape {tuple(value.shape)}: pass one that broadcasts to {tuple(x.shape)}"
        )
    return value.bool().expand(x.shape)


def _validate_like(name: str, tensor: Any, x: Tensor, narrower: bool = False) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}: pass a torch.Tensor")
    if tensor.shape != x.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}: pass {tuple(x.shape)}, like x")
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device} and x on {x.device}: use .to(x.device)")
    if tensor.dtype != x.dtype and not (narrower and tensor.dtype in FLOAT_DTYPES[:3]):
        raise TypeError(f"{name} is {tensor.dtype} and x is {x.dtype}: use .to(x.dtype)")


def validate_step_arguments(
    x: Tensor,
    grad: Tensor,
    origin: Tensor | None,
    out: Tensor | None,
    eps: Any,
    step_size: Any,
    scale: Any,
    rule: str,
    norm: str,
) -> tuple[Amount, Amount, Amount]:
    """Checks a step's arguments, and returns its eps, step size and scale."""
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_DTYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"x is {found}: pass a float16, bfloat16, float32 or float64 tensor")
    _validate_like("grad", grad, x, narrower=True)
    if origin is not None:
        _validate_like("origin", origin, x)
    if out is not None:
        _validate_like("out", out, x)
    validate_choice("rule", rule, RULES)
    validate_choice("norm", norm, NORMS)
    eps = validate_amount("eps", eps, x)
    step_size = eps if step_size is None else validate_amount("step_size", step_size, x)
    scale = 1.0 if scale is None else validate_amount("scale", scale, x)
    return eps, step_size, 0.0 if rule == "sign" else scale
