"""The fused attack step."""

import warnings

import torch
from torch import Tensor

from .. import _native as native
from .broadcast import flatten_samples, unsqueeze_like
from .eager_step import step_eagerly
from .l1_step import compute_projected_l1_step
from .validation import Amount, Bounds, validate_bounds, validate_mask, validate_step_arguments

__all__ = ["step"]

_step = native.register_operator("step", lambda x, *_: torch.empty_like(x))
_step_into = native.register_operator("step_into")
_warned_devices: set[str] = set()


def step(
    x: Tensor,
    grad: Tensor,
    origin: Tensor | None = None,
    *,
    eps: Amount,
    step_size: Amount | None = None,
    rule: str = "reciprocal",
    norm: str = "linf",
    bounds: Bounds | None = (0, 1),
    scale: Amount | None = None,
    mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Moves `x` up the gradient, and projects it onto the budget around `origin` and the bounds.

        move = sign(grad) * min(step_size, 1 / (scale * |grad|))    rule="reciprocal"
        move = sign(grad) * step_size                               rule="sign"
        move = step_size * grad / norm(grad)                        norm="l2", either rule
        move = largest |grad| first, each up to its bound           norm="l1", either rule

    Args:
        x: [N, ...] in float16, bfloat16, float32 or float64, in any layout.
        grad: the shape of `x`, in its dtype or one of at most 32 bits. Zero and NaN do not move.
        origin: the center of the budget, like `x`. Defaults to `x`.
        eps, step_size, scale: a number or [N]. `step_size` defaults to `eps`, `scale` to 1.
        bounds: (low, high), or None for the dtype's whole range.
        mask: broadcasts to `x`. Elements where it is zero take no step.
        out: where to write, like `x`. It may be one of the inputs.

    Returns:
        A tensor like `x`, without a graph, no further than `eps` from `origin`, exactly.
    """
    eps, size, scale = validate_step_arguments(
        x, grad, origin, out, eps, step_size, scale, rule, norm
    )
    if mask is not None:
        mask = validate_mask(mask, x)
    return launch_step(x, grad, origin, eps, size, scale, norm, validate_bounds(bounds), mask, out)


def launch_step(
    x: Tensor,
    grad: Tensor,
    origin: Tensor | None,
    eps: Amount,
    size: Amount,
    scale: Amount,
    norm: str,
    bounds: Bounds,
    mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`step` on arguments that are already checked. A scale of zero is the sign rule."""
    if norm == "l1" or not native.has_kernels(x):
        origin = x if origin is None else origin
        if norm == "l1":
            moved = compute_projected_l1_step(x, grad, origin, eps, size, bounds, mask)
        else:
            warn_about_missing_kernels(x.device.type)
            grad = grad if mask is None else grad.where(mask, 0)
            moved = step_eagerly(x, grad, origin, eps, size, scale, norm, bounds)
        if out is None:
            return moved
        out.detach().copy_(moved)
        return out
    if norm == "l2" and grad.dtype == torch.float64 and grad.numel():
        grad = _rescale_gradient(grad.detach(), mask)
    per_sample: list[Tensor | None] = [None, None, None]
    numbers = [eps, size, scale]
    for position, value in enumerate((eps, size, scale)):
        if not isinstance(value, float):
            per_sample[position], numbers[position] = value, 0.0
    if out is None:
        return _step(x, grad, origin, mask, *per_sample, *numbers, *bounds, native.NORMS[norm])
    _step_into(x, grad, origin, mask, *per_sample, *numbers, *bounds, native.NORMS[norm], out)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def _rescale_gradient(grad: Tensor, mask: Tensor | None) -> Tensor:
    """The kernel sums squares in float64, which only a float64 gradient can underflow."""
    grad = grad.nan_to_num() if mask is None else grad.nan_to_num() * mask
    peak = flatten_samples(grad).abs().amax(1)
    return (grad / unsqueeze_like(peak, grad)).reshape(grad.shape)


def warn_about_missing_kernels(device: str) -> None:
    if device not in _warned_devices:
        _warned_devices.add(device)
        remedy = "reinstall with nvcc on the PATH" if device == "cuda" else "use CUDA or the CPU"
        warnings.warn(
            f"This build has no {device} kernel, so the slower eager equivalent runs: {remedy}.",
            stacklevel=4,
        )
