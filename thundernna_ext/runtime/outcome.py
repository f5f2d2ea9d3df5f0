"""What attacks have found out about each sample."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.batch import TensorBatch, find_indices, select_rows
from ..core.state import Samples, Verification


@dataclass
class Outcome(TensorBatch):
    """The fields that `BatchState` also has mean the same here."""

    adversarial: Tensor  # Stored like the caller's images.
    verdict: Verification | None
    gradient_passes: Tensor
    forward_passes: Tensor
    has_signal: Tensor
    has_nonfinite_output: Tensor
    has_nonfinite_gradient: Tensor
    best_margin: Tensor
    best_loss: Tensor
    initial_margin: Tensor
    attack_index: Tensor | None = None  # In a suite: the stage that succeeded, or -1.
    method_result: Any = None  # See `Method.get_result`.

    @classmethod
    def create_unperturbed(cls, samples: Samples, verdict: Verification | None) -> "Outcome":
        count = len(samples)
        passes = samples.eps.new_zeros((2, count), dtype=torch.int64)
        flags = samples.eps.new_zeros((3, count), dtype=torch.bool)
        scores = samples.eps.new_full((3, count), -torch.inf)
        return cls(samples.images.clone(), verdict, *passes, *flags, *scores)

    def __len__(self) -> int:
        return self.gradient_passes.shape[0]

    @property
    def success(self) -> Tensor:
        assert self.verdict is not None
        return self.verdict.success

    def add_work_(self, index: Tensor, other: "Outcome") -> None:
        """Adds the passes and the flags of `other`, a later attack on the samples at `index`."""
        self.gradient_passes.index_add_(0, index, other.gradient_passes)
        self.forward_passes.index_add_(0, index, other.forward_passes)
        self.has_signal[index] |= other.has_signal
        self.has_nonfinite_output[index] |= other.has_nonfinite_output
        self.has_nonfinite_gradient[index] |= other.has_nonfinite_gradient

    def take_points_(self, index: Tensor, other: "Outcome", condition: Tensor) -> None:
        """Takes the points of `other`, with their verdicts, where `condition` holds."""
        rows = find_indices(condition)
        if not len(rows):
            return
        index = index[rows]
        self.adversarial.index_copy_(0, index, select_rows(other.adversarial, rows))
        self.best_margin.index_copy_(0, index, other.best_margin[rows])
        if self.verdict is not None and other.verdict is not None:
            self.verdict.assign_(index, other.verdict.select(rows))
