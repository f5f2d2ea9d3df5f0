"""Compares a GPU's loop kernels with the CPU's on first use, and falls back if they differ."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .._native import use_eager_kernels
from ..core.threat_models import THREAT_MODELS
from ..methods import METHODS
from .diagnosis import warn_caller

RunMethod = Callable[[Callable[[Tensor], Tensor], Tensor, str], Tensor]  # (model, images, method)

_MIN_AGREEMENT = 0.9  # Rounding may flip a sign or a comparison in a few places.
_checked: set[tuple[torch.device, str, str]] = set()


def _run_toy_model(x: Tensor) -> Tensor:
    """Elementwise, so that it starts neither cuBLAS nor cuDNN."""
    return ((x - 0.4) * x).view(len(x), 6, -1).sum(2)


def check_kernels(device: torch.device, norm: str, methods: Iterable[str], run: RunMethod) -> None:
    """`run` takes a few steps of a method. Each method is checked once in a process."""
    for method in methods:
        is_supported = METHODS[method].supports_norm(THREAT_MODELS[norm])
        if not is_supported or (device, norm, method) in _checked:
            continue
        _checked.add((device, norm, method))  # First, since `run` comes through here too.
        images = torch.rand(4, 3, 10, 10, generator=torch.Generator().manual_seed(0))
        expected = run(_run_toy_model, images, method)
        actual = run(_run_toy_model, images.to(device), method).cpu()
        agreement = ((actual - expected).abs() < 1e-4).float().mean().item()
        if not agreement >= _MIN_AGREEMENT:
            use_eager_kernels(device.type)
            warn_caller(
                f"The {device.type} kernels of method={method!r} match the CPU's in only "
                f"{agreement:.0%} of the elements; falling back to their slower eager equivalents."
            )
