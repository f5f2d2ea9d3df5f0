"""Compares a fast engine's first pass with the caller's own model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._native.private_api import pytree
from ..core.engine import Engine, Kwargs, VjpFunction

# The fraction of a sign step's first-order gain that may be lost. Losing 5% leaves ResNet-18 up to
# 0.4 points more accurate after one step; losing 21% leaves ResNet-50 1.8 points more.
MAX_GAIN_LOSS = 0.1
# The error of the output relative to its spread, in full and in low precision.
MAX_OUTPUT_ERROR, MAX_LOW_PRECISION_OUTPUT_ERROR = 0.02, 0.15


class DisagreementError(RuntimeError):
    pass


class CheckedEngine:
    """Compares the first sample's output. Given `on_agreement`, it also compares the first two
    samples' gradients, and calls it if they agree. The fast engine does no extra work."""

    def __init__(
        self,
        engine: Engine,
        reference: Engine,
        is_low_precision: bool,
        on_agreement: Callable[[], None] | None,
    ) -> None:
        self.engine, self.reference, self.on_agreement = engine, reference, on_agreement
        self.name, self.is_output_pending = engine.name, True
        self.max_error = MAX_LOW_PRECISION_OUTPUT_ERROR if is_low_precision else MAX_OUTPUT_ERROR

    def forward(self, x: Tensor, model_kwargs: Kwargs = None) -> tuple[Any, VjpFunction]:
        output, compute_vjp = self.engine.forward(x, model_kwargs)
        on_agreement = self.on_agreement
        if on_agreement is None:
            self.check_output(x, model_kwargs, output)
            return output, compute_vjp
        expected, compute_expected_vjp = self.reference.forward(*_take_first(x, model_kwargs, 2))
        self._compare_outputs(output[:2], expected)

        def compute_checked_vjp(grad_output: Tensor) -> Tensor:
            grad = compute_vjp(grad_output)
            _compare_gradients(grad[:2], compute_expected_vjp(grad_output[:2]))
            self.on_agreement = None
            on_agreement()
            return grad

        return output, compute_checked_vjp

    def compute_output(self, x: Tensor, model_kwargs: Kwargs = None) -> Any:
        output = self.engine.compute_output(x, model_kwargs)
        self.check_output(x, model_kwargs, output)
        return output

    def check_output(self, x: Tensor, model_kwargs: Kwargs, output: Tensor) -> None:
        if self.is_output_pending:
            expected = self.reference.compute_output(*_take_first(x, model_kwargs, 1))
            self._compare_outputs(output[:1], expected)

    def _compare_outputs(self, actual: Tensor, expected: Tensor) -> None:
        actual, expected = actual.flatten(1).cpu(), expected.flatten(1).cpu()
        is_shared = (actual == expected) & ~expected.isfinite()  # Classes that are ruled out.
        actual, expected = actual.masked_fill(is_shared, 0), expected.masked_fill(is_shared, 0)
        if expected.shape[1] > 1:
            difference, spread = (actual - expected).std(1), expected.std(1)
        else:
            difference, spread = (actual - expected).abs(), expected.abs()
        error = float(difference.sum() / spread.sum().clamp_min(1e-30))
        if not error <= self.max_error:
            raise DisagreementError(f"its output differs from the model's by {error:.0%}")
        self.is_output_pending = False


def _take_first(x: Tensor, model_kwargs: Kwargs, count: int) -> tuple[Tensor, Kwargs]:
    def take_rows(tensor: Tensor) -> Tensor:
        return tensor[:count] if tensor.shape[:1] == x.shape[:1] else tensor

    return x[:count], model_kwargs and pytree.tree_map_only(Tensor, take_rows, model_kwargs)


def _compare_gradients(actual: Tensor, expected: Tensor) -> None:
    actual, expected = actual.cpu(), expected.cpu()
    lost = float(1 - (actual.sign() * expected).sum() / expected.abs().sum())
    if expected.any() and not lost <= MAX_GAIN_LOSS:
        raise DisagreementError(f"its gradient is {lost:.0%} weaker than the model's")
