"""Combines one value for each sample with [N, ...] tensors."""

from typing import Any

import torch
from torch import Tensor


def unsqueeze_like(value: Any, like: Tensor) -> Any:
    """Reshapes [N] to broadcast against `like`. A plain number is returned unchanged."""
    if isinstance(value, Tensor):
        return value.reshape(value.shape + (1,) * (like.dim() - 1))
    return value


def flatten_samples(tensor: Tensor) -> Tensor:
    return tensor.flatten(1) if tensor.dim() > 1 else tensor.reshape(-1, 1)


def copy_where_(destination: Tensor, source: Tensor, condition: Tensor) -> None:
    """Copies the samples of `source` for which `condition` [N] holds."""
    torch.where(unsqueeze_like(condition, destination), source, destination, out=destination)
