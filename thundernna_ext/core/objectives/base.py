"""What an attack maximizes, and what counts as a success."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..._native.private_api import pytree
from ...ops.validation import validate_choice

SampleFunction = Callable[[Any, Any], Tensor]  # (output, labels) -> [N]


class Score(NamedTuple):
    loss: Tensor  # [N] float64
    margin: Tensor  # [N] float64: at least 0 for a candidate success, NaN for a non-finite output.
    grad_output: Any  # The gradient of the summed loss, like the output; None if not requested.


class SuiteLosses(NamedTuple):
    """The built-in losses of the cascade's stages."""

    ascent: str
    search: str  # For black-box runs, and the small steps that continue them.
    restarts: tuple[str, ...]  # One restart for each.
    # Toward one of `rank_targets`: the loss whose values it gives, and another for variety.
    targeted: str = "margin"
    alternative: str = "margin"


class Objective(ABC):
    """If `targeted`, the `labels` of every method are the targets. `is_adversarial` is the
    caller's replacement for the method of that name."""

    output_kind: ClassVar[str] = "logits"  # How the model adapter reads the output.
    loss_names: ClassVar[Collection[str]] = ("ce",)
    default_loss: ClassVar[str] = "ce"
    has_criterion: ClassVar[bool] = True  # It defines a success without the caller's help.
    is_graded: ClassVar[bool] = False  # Some successes are better than others.
    prefers_random_start: ClassVar[bool] = False
    is_classifier: ClassVar[bool] = False  # Logits [N, C], and one class for each sample.
    is_dense: ClassVar[bool] = False  # One class for each pixel, so accuracy counts pixels.
    has_dataset_metric: ClassVar[bool] = False  # It falls even after a sample's first success.
    settings: ClassVar[tuple[str, ...]] = ()  # Options of this task alone, which are attributes.
    is_warp_invariant: ClassVar[bool] = False  # The labels hold for a shifted or resized input.
    compares_clean_loss: ClassVar[bool] = False  # The clean input may have the highest loss.
    # (output, labels) -> the mean loss of `adversarial_loss`, if the task has one.
    compute_training_loss: ClassVar[Callable[..., Tensor] | None] = None
    ranks_by_loss = False  # The best point has the highest loss, not the highest margin.

    def __init__(
        self,
        loss: str | SampleFunction,
        targeted: bool,
        is_adversarial: SampleFunction | None = None,
    ) -> None:
        self.loss, self.targeted, self.criterion = loss, targeted, is_adversarial
        if callable(loss):
            self.ranks_by_loss = True
        elif not self.loss_names:
            raise ValueError(
                "this task requires loss=, a function of (output, labels) that returns one value "
                "to maximize for each sample"
            )
        else:
            validate_choice("loss", loss, self.loss_names)

    @property
    def is_capturable(self) -> bool:
        """Whether `score` can be replayed from a CUDA graph in a later call."""
        return False

    @abstractmethod
    def prepare_labels(self, name: str, labels: Any, sample_count: int) -> Any:
        """The argument `name`, validated, as a tensor or a nest of tensors with N rows."""

    def validate_labels(self, labels: Any, output: Any, name: str = "labels") -> None:  # noqa: B027
        """Raises if the labels of all samples do not fit `output`, which covers some of them."""

    @abstractmethod
    def predict(self, output: Any) -> Any:
        """The predictions, which are also the default labels."""

    @abstractmethod
    def compute_loss(self, output: Any, labels: Any) -> Tensor:
        """The built-in loss [N], which is maximized."""

    @abstractmethod
    def compute_margin(self, output: Any, labels: Any) -> Tensor:
        """[N], at least 0 wherever `is_adversarial` holds."""

    def is_adversarial(self, output: Any, labels: Any) -> Tensor:
        return self.compute_margin(output, labels) > 0

    def parse_labels(self, name: str, labels: Any, count: int, ignore_index: int | None) -> Any:
        """`prepare_labels`, with -1 in place of `ignore_index`."""
        labels = self.prepare_labels(name, labels, count)
        return labels if ignore_index is None else labels.masked_fill(labels == ignore_index, -1)

    def get_reported_labels(self, output: Any, labels: Any) -> Any:
        """The labels as an evaluation records them."""
        return labels

    def export_predictions(self, predictions: Any) -> Any:
        """The result of `predict`, as `Result.predictions` shows it."""
        return predictions

    def predict_like(self, output: Any, labels: Any) -> Any:
        """`predict`, in the form of the reported labels."""
        return self.predict(output)

    def rank_targets(self, output: Any, labels: Any, count: int) -> tuple[Tensor, Tensor] | None:
        """The float64 margins and the indices, [N, at most `count`], of the nearest values of
        `target_classes`. None if `score` takes no `target_classes`."""
        return None

    def adapt_to_shared_perturbation(self) -> "Objective":
        """The objective for `fit_universal`."""
        return self

    def get_suite_losses(self) -> SuiteLosses:
        return SuiteLosses(self.default_loss, self.default_loss, (self.default_loss,) * 2)

    def is_finite(self, output: Any) -> Tensor:
        """[N] bool. A logit of -inf is a class that the model rules out, so it is accepted."""
        leaves = filter(_is_floating_point, pytree.tree_leaves(output))
        rows = [leaf.reshape(leaf.shape[0], -1) for leaf in leaves if leaf.dim()]
        if self.output_kind in ("features", "raw"):
            return torch.stack([row.isfinite().all(1) for row in rows]).all(0)
        return rows[0].amax(1).isfinite()

    def evaluate_loss(self, output: Any, labels: Any) -> Tensor:
        """The caller's loss if there is one, else the built-in one."""
        if callable(self.loss):
            return _call_per_sample("loss", self.loss, output, labels)
        return self.compute_loss(output, labels)

    def compute_verdict_loss(self, output: Any, labels: Any) -> Tensor:
        """The loss in float64, by which restarts are compared."""
        return self.evaluate_loss(output, labels).detach().double()

    def evaluate_success(self, output: Any, labels: Any) -> Tensor:
        """The caller's criterion if there is one, else the built-in one."""
        if self.criterion is None:
            return self.is_adversarial(output, labels)
        return _call_per_sample("is_adversarial", self.criterion, output, labels).bool()

    def score(
        self, output: Any, labels: Any, target_classes: Tensor | None, with_gradient: bool
    ) -> Score:
        """Differentiates the loss with autograd. `output` has no graph."""
        margin = self.compute_margin(output, labels).double()
        if self.criterion is not None:
            success = self.evaluate_success(output, labels)
            margin = torch.where(success, margin.abs().clamp_min(1e-30), margin.clamp_max(-1e-30))
        margin = margin.where(self.is_finite(output), torch.nan)
        if not with_gradient:
            return Score(self.evaluate_loss(output, labels).detach().double(), margin, None)
        leaves, structure = pytree.tree_flatten(output)
        leaves = [v.detach().requires_grad_() if _is_floating_point(v) else v for v in leaves]
        loss = self.evaluate_loss(pytree.tree_unflatten(leaves, structure), labels)
        if not loss.requires_grad:
            raise ValueError("loss is detached from the output: use differentiable operations")
        variables = list(filter(_is_floating_point, leaves))
        grads = torch.autograd.grad(loss.sum(), variables, allow_unused=True)
        grad_output = grads[0] if isinstance(output, Tensor) else grads
        return Score(loss.detach().double().contiguous(), margin, grad_output)


def _is_floating_point(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _call_per_sample(name: str, function: SampleFunction, output: Any, labels: Any) -> Tensor:
    count = next(filter(_is_floating_point, pytree.tree_leaves(output))).shape[0]
    remedy = (
        "It is called on any subset of the batch, so it must not close over per-sample data: "
        'pass that data as `labels` with task="custom", which slices it with the images'
    )
    try:
        values = function(output, labels)
    except (RuntimeError, ValueError, IndexError) as error:
        if not any(word in str(error).lower() for word in ("size", "shape")):
            raise
        raise ValueError(f"{name} failed on {count} samples ({error}). {remedy}") from error
    if not isinstance(values, Tensor) or values.shape != (count,):
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"{name} must return one value for each of the {count} samples, as with "
            f'reduction="none", got {found}. {remedy}'
        )
    return values
