"""A model and its pass count, for the length of one public call."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .spec import ModelSpec


class QueryBudgetError(ValueError):
    def __init__(self) -> None:
        super().__init__(
            "max_queries leaves too few passes to test the model, take a step and verify it: "
            "raise it, or pass more samples at once, since they share the test"
        )


@dataclass(eq=False)
class ModelSession:
    """All attacks of an evaluation share one."""

    model: Any
    batch_size: int | None = None  # Of the caller's own batches, if they have been pooled.
    specs: dict[Any, ModelSpec] = field(default_factory=dict)  # By the shape of a sample.
    max_batch_sizes: dict[Any, int] = field(default_factory=dict)  # So far, by the same shape.
    compared: set[Any] = field(default_factory=set)  # Engines and graphs that matched the model.
    pass_count: int = 0  # Forward passes of one sample that no result includes yet.
    max_pass_count: int | None = None  # From `max_queries`.
    min_query_count: int = 0  # What a further attack on a sample needs of `max_queries`.
    surrogate: "ModelSession | None" = None

    def count_passes(self, count: int) -> None:
        """Called before the model runs on `count` samples."""
        if self.max_pass_count is not None and self.pass_count + count > self.max_pass_count:
            raise QueryBudgetError
        self.pass_count += count

    def report_passes(self, counts: Tensor) -> Tensor:
        """Each sample's own `counts`, plus an even share of the passes that served them all."""
        share, remainder = divmod(self.pass_count - int(counts.sum()), max(len(counts), 1))
        self.pass_count, self.max_pass_count = 0, None
        return counts + share + (torch.arange(len(counts), device=counts.device) < remainder)
