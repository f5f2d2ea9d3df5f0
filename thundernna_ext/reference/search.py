"""One search from one start: evaluates the model, and keeps each sample's best point."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.options import AttackOptions
from ..models import ModelAdapter
from .losses import Criterion
from .projection import compute_step
from .random import draw_from_unit_ball, draw_from_unit_sphere
from .storage import StorageFormat
from .tensors import broadcast_rows, select_rows


class Batch(NamedTuple):
    images: Tensor
    classes: Tensor
    eps: Tensor
    mask: Tensor
    sample_index: Tensor
    step_size: Tensor | None
    target_classes: Tensor | None = None

    def select(self, rows: Tensor | slice) -> "Batch":
        return Batch._make(None if values is None else values[rows] for values in self)


class Evaluation(NamedTuple):
    loss: Tensor
    margin: Tensor
    grad: Tensor


@dataclass
class Search:
    """Under `early_stop` the model sees only the samples that are not yet adversarial."""

    model: ModelAdapter
    options: AttackOptions
    storage: StorageFormat
    criterion: Criterion
    batch: Batch
    random_keys: list[int]

    def __post_init__(self) -> None:
        self.steps: int = self.options.steps
        self.early_stop = self.options.early_stop or self.options.method in ("square", "fab")
        self.origin = self.x_best = self.storage.decode(self.batch.images)
        self.best_rank: Tensor | None = None
        self.active_mask = torch.ones_like(self.batch.classes, dtype=torch.bool)

    def create_start(self) -> Tensor:
        if not self.options.random_start:
            return self.origin
        return self.draw_neighbor(self.origin, self.batch.eps, self.random_keys)

    def create_surface_start(self, radius: Tensor) -> Tensor:
        if not self.options.random_start:
            return self.origin
        origin, keys = self.origin, self.random_keys
        direction = draw_from_unit_sphere(keys, self.batch.mask, self.options.norm, origin.dtype)
        x = origin + direction * broadcast_rows(radius.to(origin.dtype), origin)
        return self.project(x, radius)

    def draw_neighbor(self, center: Tensor, radius: Tensor, keys: list[int]) -> Tensor:
        norm, bounds = self.options.norm, (self.storage.low, self.storage.high)
        direction = draw_from_unit_ball(keys, self.batch.mask, norm, center.dtype)
        x = center + direction * broadcast_rows(radius.to(center.dtype), center)
        return compute_step(x, x, center, radius, 0.0, 0.0, norm, *bounds)

    def get_step_size(self, eps_multiple: float) -> Tensor:
        step_size = self.batch.step_size
        return self.batch.eps * eps_multiple if step_size is None else step_size

    def apply_step(
        self, x: Tensor, grad: Tensor, step_size: Tensor | float, scale: Tensor | float = 0.0
    ) -> Tensor:
        constraints = self.options.norm, self.storage.low, self.storage.high
        grad = grad.where(self.batch.mask, 0)
        return compute_step(x, grad, self.origin, self.batch.eps, step_size, scale, *constraints)

    def project(self, x: Tensor, radius: Tensor) -> Tensor:
        constraints = self.options.norm, self.storage.low, self.storage.high
        return compute_step(x, x, self.origin, radius, 0.0, 0.0, *constraints)

    def quantize(self, x: Tensor) -> Tensor:
        return self.storage.quantize(x, self.batch.images, self.batch.eps)

    def encode(self, x: Tensor) -> Tensor:
        return self.storage.encode(x, self.batch.images, self.batch.eps)

    def visit(self, x: Tensor, with_gradient: bool = True) -> Evaluation:
        """Evaluates `x` and records it."""
        evaluation = self.evaluate_within(x, self.batch.eps, with_gradient)
        self.record(x, evaluation.loss, evaluation.margin)
        return evaluation

    def evaluate_within(self, x: Tensor, radius: Tensor, with_gradient: bool = True) -> Evaluation:
        """Evaluates `x` as it would be stored within `radius`, `eot_samples` times."""
        x = self.storage.quantize(x, self.batch.images, radius)
        draw_count = self.options.eot_samples or 1
        draws = [self.evaluate(x, with_gradient) for _ in range(draw_count)]
        mean = Evaluation._make(sum(values) / draw_count for values in zip(*draws, strict=True))
        return mean._replace(grad=mean.grad.where(self.batch.mask, 0))

    def evaluate(self, x: Tensor, with_gradient: bool = True) -> Evaluation:
        """One pass. The results are zero for inactive samples."""
        if not self.active_mask.any():
            zeros = torch.zeros_like(self.batch.eps)
            return Evaluation(zeros, zeros, torch.zeros_like(x))
        point = x[self.active_mask].requires_grad_(with_gradient)
        with torch.set_grad_enabled(with_gradient):
            logits, loss = self._run_model(point)
        grad = self._differentiate(loss, point) if with_gradient else torch.zeros_like(point)
        margin = self.criterion.compute_margin(logits, self.batch.classes[self.active_mask])
        return Evaluation._make(map(self._scatter, (loss.double(), margin, grad)))

    def record(self, x: Tensor, loss: Tensor, margin: Tensor) -> None:
        if self.best_rank is None:
            self.x_best, self.best_rank = x, torch.full_like(loss, -torch.inf)
        rank = self.criterion.compute_rank(loss, margin)
        is_candidate = self.active_mask & (margin >= 0) & self.early_stop
        is_best = is_candidate | (self.active_mask & ~margin.isnan() & (rank >= self.best_rank))
        self.x_best = select_rows(is_best, x, self.x_best)
        self.best_rank = rank.where(is_best, self.best_rank)
        if is_candidate.any():
            with torch.no_grad():
                logits = self.model(self.storage.to_model_input(self.encode(x)[is_candidate]))
            is_confirmed = self.criterion.is_adversarial(logits, self.batch.classes[is_candidate])
            self.active_mask[is_candidate] = ~is_confirmed

    def finish(self, x: Tensor) -> Tensor:
        """The best point, given the last one. A single step is returned unscored."""
        if self.steps == 1 and not self.early_stop:
            return x
        self.visit(x, with_gradient=False)
        return self.x_best

    def compute_curvature(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The gradient at `x`, and a function that multiplies by the Hessian."""
        if not self.active_mask.any():
            return torch.zeros_like(x), torch.zeros_like
        point = self.quantize(x)[self.active_mask].requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            grad = self._differentiate(self._run_model(point)[1], point, create_graph=True)

        def multiply(vector: Tensor) -> Tensor:
            if not grad.requires_grad:
                return torch.zeros_like(vector)
            projection = (grad * vector[self.active_mask]).sum()
            return self._scatter(torch.autograd.grad(projection, point, materialize_grads=True)[0])

        return self._scatter(grad), multiply

    def _run_model(self, point: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.batch.select(self.active_mask)
        logits = self.model(self.storage.normalize(point))
        return logits, self.criterion.compute_loss(logits, batch.classes, batch.target_classes)

    def _differentiate(self, loss: Tensor, point: Tensor, create_graph: bool = False) -> Tensor:
        if self.model.spec.is_differentiable is False:
            raise RuntimeError(self.model.describe_missing_gradient())
        return torch.autograd.grad(loss.sum(), point, create_graph=create_graph)[0]

    def _scatter(self, values: Tensor) -> Tensor:
        result = values.new_zeros(len(self.active_mask), *values.shape[1:])
        result[self.active_mask] = values.detach()
        return result
