"""The per-sample inputs of an attack, and the state that its iterations update in place."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .batch import TensorBatch
from .model_kwargs import ModelKwargs


@dataclass
class Verification(TensorBatch):
    """Success, prediction and loss from the caller's own model."""

    success: Tensor  # bool
    predictions: Any
    loss: Tensor  # float64; -inf for a non-finite output.


@dataclass
class Samples(TensorBatch):
    images: Tensor  # In the caller's dtype and units.
    labels: Any  # The targets if the attack is targeted.
    eps: Tensor  # float64
    step_size: Tensor | None = None  # float64; None selects the method's default.
    mask: Tensor | None = None
    sample_index: Tensor | None = None  # In the data set. Random numbers depend on it.
    model_kwargs: ModelKwargs | None = None
    target_classes: Tensor | None = None  # Steers an untargeted attack toward one class.
    start: Tensor | None = None  # Replaces the method's starting point; stored like `images`.
    clean_verdict: Verification | None = None
    row: Tensor | None = None  # In the call, if it has `max_queries`.
    clean_output: Any = None  # The model's output for `images`, if this call has it already.
    seed_key: Tensor | None = None  # int64: replaces the stage's, so that rows can differ in it.
    loss_index: Tensor | None = None  # In the stage's losses, if it has several.

    def __len__(self) -> int:
        return self.images.shape[0]


@dataclass
class BatchState(TensorBatch):
    """One slot for each sample in flight. Images are contiguous, and float32 or float64."""

    samples: Samples
    origin: Tensor
    x: Tensor
    x_best: Tensor
    random_key: Tensor | None  # int64: a hash of the seed and the restart, plus `sample_index`.
    iteration: Tensor  # int64: how many points have been scored.
    active_mask: Tensor
    is_candidate: Tensor  # x_best appears adversarial, and the slot waits for verification.
    is_improved: Tensor  # This iteration's point is the best so far.
    is_moving: Tensor  # This iteration takes a step.
    has_signal: Tensor  # Some gradient was not zero or, without gradients, the margin changed.
    has_nonfinite_output: Tensor
    has_nonfinite_gradient: Tensor
    best_rank: Tensor  # float64, like the next three.
    best_margin: Tensor  # At x_best. A margin of at least 0 appears adversarial.
    best_loss: Tensor  # The highest loss at any point.
    initial_margin: Tensor
    method_state: Any = None  # The method's own TensorBatch or tensor.

    @classmethod
    def create(
        cls, samples: Samples, origin: Tensor, x: Tensor, x_best: Tensor, random_key: Tensor | None
    ) -> "BatchState":
        count = origin.shape[0]
        iteration = origin.new_zeros(count, dtype=torch.int64)
        flags = origin.new_zeros((7, count), dtype=torch.bool).unbind()
        flags[0].fill_(True)
        scores = origin.new_zeros((4, count), dtype=torch.float64).unbind()
        return cls(samples, origin, x, x_best, random_key, iteration, *flags, *scores)

    def __len__(self) -> int:
        return self.x.shape[0]

    @property
    def eps(self) -> Tensor:
        return self.samples.eps

    @property
    def mask(self) -> Tensor | None:
        return self.samples.mask


@dataclass
class MomentumState(TensorBatch):
    """What APGD's step reads and writes besides `x`."""

    x_previous: Tensor | None  # None steps without momentum.
    x_peak: Tensor  # The point with the highest loss, and its gradient.
    grad_peak: Tensor
    is_peak: Tensor
    should_restore: Tensor  # Step from x_peak instead of x.
