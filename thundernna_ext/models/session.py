"""A model and its pass count, for the length of one public call."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .spec import ModelSpec


@dataclass(eq=False)
class ModelSession:
    """All attacks of an evaluation share one."""

    model: Any
    batch_size: int | None = None  # Of the caller's own batches, if they have been pooled.
    specs: dict[Any, ModelSpec] = field(default_factory=dict)  # By the shape of a sample.
    compared: set[Any] = field(default_factory=set)  # Engines and graphs that matched the model.
    pass_count: int = 0  # Forward passes of one sample that no result includes yet.

    def count_passes(self, count: int) -> None:
        """Called before the model runs on `count` samples."""
        self.pass_count += count

    def report_passes(self, counts: Tensor) -> Tensor:
        """Each sample's own `counts`, plus an even share of the passes that served them all."""
        share, remainder = divmod(self.pass_count - int(counts.sum()), max(len(counts), 1))
        self.pass_count = 0
        return counts + share + (torch.arange(len(counts), device=counts.device) < remainder)
