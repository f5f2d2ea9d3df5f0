"""Compares a fast engine's first pass with the caller's own model, and counts its passes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.batch import select_rows
from ..core.boxes import get_comparable_output
from ..core.engine import Engine, Kwargs, VjpFunction
from ..core.errors import UnsupportedError
from ..models import ModelSession

# The fraction of a step's first-order gain that may be lost, and the relative error of the
# gradient's norm. Losing 5% leaves ResNet-18 up to 0.4 points more accurate after one step; losing
# 21% leaves ResNet-50 1.8 points more.
MAX_GRADIENT_ERROR = 0.1
# The error of the output relative to its spread, in full and in low precision.
MAX_OUTPUT_ERROR, MAX_LOW_PRECISION_ERROR = 0.02, 0.15
_COMPARED_ROWS = slice(2)


class PassRecord(NamedTuple):
    """The first samples of one pass."""

    x: Tensor
    model_kwargs: Kwargs
    output: Any
    grad_output: Any = None
    grad: Tensor | None = None


class CheckedEngine:
    """With `is_output_pending` it compares the first sample's output. Given `on_agreement`, it also
    compares two samples' gradients, and calls it if they agree. `engine` does no extra work."""

    def __init__(
        self, engine: Engine, reference: Engine, session: ModelSession, is_low_precision: bool
    ) -> None:
        self.engine, self.reference, self.name = engine, reference, engine.name
        self.session, self.is_low_precision = session, is_low_precision
        self.is_output_pending, self.output_error = False, 0.0
        self.on_agreement: Callable[[], Any] | None = None
        self.records: list[PassRecord] | None = None  # If set, it receives each pass instead.

    def forward(self, x: Tensor, model_kwargs: Kwargs = None) -> tuple[Any, VjpFunction]:
        output, compute_vjp = self._count_pass(self.engine.forward, x, model_kwargs)
        if not (self.is_output_pending or self.on_agreement or self.records is not None):
            return output, compute_vjp

        def compute_checked_vjp(grad_output: Tensor) -> Tensor:
            grad = compute_vjp(grad_output)
            self._submit(PassRecord(x, model_kwargs, output, grad_output, grad))
            return grad

        return output, compute_checked_vjp

    def compute_output(self, x: Tensor, model_kwargs: Kwargs = None) -> Any:
        output = self._count_pass(self.engine.compute_output, x, model_kwargs)
        if self.is_output_pending or self.records is not None:
            self._submit(PassRecord(x, model_kwargs, output))
        return output

    def compare(self, record: PassRecord, with_gradient: bool = False) -> None:
        """Raises UnsupportedError unless the caller's own model agrees with `record`."""
        x, model_kwargs, output, grad_output, grad = record
        if grad is None or not (with_gradient or self.on_agreement):
            expected = self.reference.compute_output(*select_rows((x, model_kwargs), slice(1)))
            self._compare_outputs(select_rows(output, slice(1)), expected)
            return
        expected, compute_vjp = self.reference.forward(x, model_kwargs)
        self._compare_outputs(output, expected)
        _compare_gradients(grad, compute_vjp(grad_output))
        on_agreement, self.on_agreement = self.on_agreement, None
        if on_agreement is not None:
            on_agreement()

    def _count_pass(self, run: Callable[..., Any], x: Tensor, model_kwargs: Kwargs) -> Any:
        """The adapter counts only the passes that reach the model's own Python."""
        expected_count = self.session.pass_count + x.shape[0]
        result = run(x, model_kwargs)
        self.session.pass_count = max(self.session.pass_count, expected_count)
        return result

    def _submit(self, record: PassRecord) -> None:
        record = select_rows(record, _COMPARED_ROWS)
        if self.records is None:
            self.compare(record)
        else:  # The step that follows overwrites x.
            self.records[:] = [record._replace(x=record.x.clone())]

    def _compare_outputs(self, actual: Any, expected: Any) -> None:
        actual, expected = map(get_comparable_output, (actual, expected))
        if actual.shape != expected.shape:
            raise UnsupportedError(f"its output has the shape {actual.shape}, not {expected.shape}")
        actual, expected = actual.flatten(1).cpu(), expected.flatten(1).cpu()
        is_shared = (expected < -1e4) & actual.isclose(
            expected, 0.01
        )  # Classes that are ruled out.
        actual, expected = actual.masked_fill(is_shared, 0), expected.masked_fill(is_shared, 0)
        spread = expected - expected.mean(1, keepdim=True) if expected.shape[1] > 1 else expected
        error = float((actual - expected).norm() / spread.norm().clamp_min(1e-30))
        if not error <= (MAX_LOW_PRECISION_ERROR if self.is_low_precision else MAX_OUTPUT_ERROR):
            raise UnsupportedError(f"its output differs from the model's by {error:.1%}")
        self.output_error = max(self.output_error, float((actual - expected).abs().max()))
        self.is_output_pending = False


def _compare_gradients(actual: Tensor, expected: Tensor) -> None:
    """A sign step needs the signs, an L2 step the direction, and FAB the norm too."""
    actual, expected = (grad.flatten().cpu().double() for grad in (actual, expected))
    norm_ratio, scale = actual.norm() / expected.norm(), expected.abs().sum()
    errors = {
        "signs": 1 - actual.sign().dot(expected) / scale,
        "direction": 1 - torch.cosine_similarity(actual, expected, 0, 1e-300),
        "norm": (norm_ratio - 1).abs(),
    }
    for name, error in errors.items():
        if scale != 0 and not error <= MAX_GRADIENT_ERROR:
            raise UnsupportedError(
                f"its gradient differs from the model's by {error:.0%} in {name}"
            )
