"""`LossOracle`: an engine and an objective, as one function from a point to its loss."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batch import concatenate, select_rows
from .codec import InputCodec
from .engine import Engine
from .objectives import Objective
from .objectives.base import Score
from .state import BatchState, Samples


class LossEvaluation(NamedTuple):
    loss: Tensor  # [N] float64
    margin: Tensor  # [N] float64
    grad: Tensor | None  # Like x, contiguous, and zero outside the mask.


class LossVariant(NamedTuple):
    name: str
    has_target: bool  # It reads `Samples.target_classes`.


class LossOracle:
    """`validate_output` is called with each output before the labels index it. Samples with a
    `loss_index` are scored by that entry of `variants` instead of `objective`."""

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        codec: InputCodec,
        validate_output: Callable[[Any], None],
        eot_samples: int = 1,
        variants: Mapping[LossVariant, Objective] | None = None,
    ) -> None:
        self.variants = variants or {}
        self.engine, self.objective, self.codec = engine, objective, codec
        self.validate_output, self.eot_samples = validate_output, eot_samples

    def evaluate(
        self, state: BatchState, x: Tensor | None = None, with_gradient: bool = True
    ) -> LossEvaluation:
        """Scores `x`, by default `state.x`, as it will be once it is stored. With several
        `eot_samples` it returns the means over that many passes."""
        x = self.codec.quantize(state.x if x is None else x, state.origin, state.samples)
        loss, margin, grad = self.evaluate_once(state, x, with_gradient)
        if self.eot_samples > 1:
            for _ in range(self.eot_samples - 1):
                draw = self.evaluate_once(state, x, with_gradient)
                loss, margin = loss + draw.loss, margin + draw.margin
                grad = None if grad is None or draw.grad is None else grad + draw.grad
            loss, margin = loss / self.eot_samples, margin / self.eot_samples
            grad = None if grad is None else grad / self.eot_samples
        return LossEvaluation(loss, margin, None if grad is None else apply_mask(grad, state))

    def evaluate_once(self, state: BatchState, x: Tensor, with_gradient: bool) -> LossEvaluation:
        samples = state.samples
        if with_gradient:
            output, compute_vjp = self.engine.forward(x, samples.model_kwargs)
        else:
            output = self.engine.compute_output(x, samples.model_kwargs)
        self.validate_output(output)
        score = self._score(output, samples, with_gradient)
        grad = compute_vjp(score.grad_output) if with_gradient else None
        return LossEvaluation(score.loss, score.margin, grad)

    def _score(self, output: Any, samples: Samples, with_gradient: bool) -> Score:
        labels, targets, loss_index = samples.labels, samples.target_classes, samples.loss_index
        if loss_index is None:
            return self.objective.score(output, labels, targets, with_gradient)
        scores = [
            objective.score(output, labels, targets if variant.has_target else None, with_gradient)
            for variant, objective in self.variants.items()
        ]
        scores = scores if with_gradient else [each._replace(grad_output=None) for each in scores]
        rows = torch.arange(len(samples), device=loss_index.device)
        return select_rows(concatenate(scores), rows.add_(loss_index, alpha=len(samples)))

    def compute_curvature(
        self, state: BatchState, x: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The loss's gradient at `x`, and a function that multiplies by its Hessian. It needs
        the autograd engine."""
        samples = state.samples
        grad, multiply = self.engine.compute_curvature(  # type: ignore[attr-defined]
            self.codec.quantize(x, state.origin, samples),
            samples.model_kwargs,
            lambda output: self.objective.evaluate_loss(output, samples.labels),
        )
        return apply_mask(grad, state), lambda vector: apply_mask(multiply(vector), state)


def apply_mask(grad: Tensor, state: BatchState) -> Tensor:
    return (grad if state.mask is None else torch.where(state.mask, grad, 0)).contiguous()
