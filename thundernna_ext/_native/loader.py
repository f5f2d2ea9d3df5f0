"""Loads the compiled kernels."""

import pkgutil
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_PACKAGE = "thundernna_ext"


def _load_library(name: str) -> None:
    spec = find_spec(f"{_PACKAGE}.{name}")
    if spec is None or spec.origin is None:
        raise ImportError(f"{name} was not built")
    torch.ops.load_library(spec.origin)


# Python started in a checkout imports the source directory. The installed copy has the binaries.
if find_spec(f"{_PACKAGE}._C") is None:
    sys.modules[_PACKAGE].__path__ = pkgutil.extend_path(sys.modules[_PACKAGE].__path__, _PACKAGE)

try:
    build = import_module(f"{_PACKAGE}._C")
    _capability = torch.backends.cpu.get_cpu_capability().lower()
    _load_library(f"_cpu_{_capability if _capability in ('avx2', 'avx512') else 'default'}")
    HAS_CUDA: bool = build.with_cuda and torch.version.cuda is not None
    if HAS_CUDA:
        _load_library("_cuda")
except (ImportError, OSError) as error:
    raise ImportError(
        f"thundernna_ext's compiled kernels are missing or broken ({error}). "
        "With torch 2.10 or later, run `pip install .` in the checkout."
    ) from error

NORMS = {name: int(value) for name, value in build.Norm.__members__.items()}
LOSSES = {name: int(value) for name, value in build.Loss.__members__.items()}
kernels = torch.ops.thundernna
_library = torch.library.Library("thundernna", "FRAGMENT")
_eager_kernels: dict[str, Callable[..., Any]] = {}


def use_eager_kernels(device_type: str) -> None:
    """Replaces each compiled kernel that has an eager equivalent, for the rest of the process."""
    while _eager_kernels:
        _library.impl(*_eager_kernels.popitem(), device_type.upper(), allow_override=True)


def has_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu or (HAS_CUDA and tensor.is_cuda)


def register_operator(
    name: str,
    fake_kernel: Callable[..., Any] = lambda *_: None,
    eager_kernel: Callable[..., Any] | None = None,
) -> Any:
    """Returns the operator. The default `fake_kernel` suits one that only mutates its arguments.
    `eager_kernel` takes the same arguments, and runs on devices that have no compiled kernel."""
    if eager_kernel is not None:
        _library.impl(name, eager_kernel, "CompositeExplicitAutograd")
        _eager_kernels[name] = eager_kernel
    torch.library.register_fake(f"thundernna::{name}", fake_kernel, lib=_library)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # Results have no graph.
    return getattr(kernels, name).default
