"""The JSON-compatible record of how an evaluation ran."""

import math
import platform
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import Any

import torch

from ..core.options import AttackOptions


def create_settings(options: AttackOptions) -> dict[str, Any]:
    settings = {name: value for name, value in vars(options).items() if value is not None}
    return {**_convert_to_json(settings), "versions": dict(_get_versions())}


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if hasattr(value, "tolist"):
        is_small = torch.Size(value.shape).numel() <= 64
        return (
            _convert_to_json(value.tolist()) if is_small else f"array of shape {tuple(value.shape)}"
        )
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    return getattr(value, "__qualname__", type(value).__qualname__)


@cache
def _get_versions() -> dict[str, str]:
    try:
        version = metadata.version("thundernna_ext")
    except metadata.PackageNotFoundError:  # Imported from a source tree.
        version = "unknown"
    return {
        "thundernna_ext": version,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
