"""Broadcasting of per-sample values."""

import torch
from torch import Tensor


def broadcast_rows(values: Tensor, like: Tensor) -> Tensor:
    """Views `values` [N] so that it broadcasts against `like` [N, ...]."""
    return values.reshape(-1, *[1] * (like.dim() - 1)) if values.dim() else values


def select_rows(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return torch.where(broadcast_rows(condition, if_true), if_true, if_false)
