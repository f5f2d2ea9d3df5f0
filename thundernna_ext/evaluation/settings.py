"""The JSON-compatible record of how an evaluation ran."""

import json
import platform
from functools import cache
from importlib import metadata
from typing import Any

import torch

from ..core.options import AttackOptions


def create_settings(options: AttackOptions) -> dict[str, Any]:
    settings = {name: value for name, value in vars(options).items() if value is not None}
    text = json.dumps(settings | {"versions": _get_versions()}, default=_describe_object)
    return json.loads(text, parse_constant=lambda name: str(float(name)))  # JSON has no inf or NaN.


def _describe_object(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        return getattr(value, "__qualname__", type(value).__qualname__)
    shape = torch.Size(value.shape)
    return value.tolist() if shape.numel() <= 64 else f"array of shape {tuple(shape)}"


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
