"""Finds the samples without a verdict, and warns about them once for each call."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from torch import Tensor

from ..core.batch import find_indices
from ..core.errors import PACKAGE_DIRECTORY
from ..core.state import Samples
from .context import AttackContext
from .outcome import Outcome

_NONFINITE_GRADIENT = (
    "The gradient of {} holds NaN or inf. NaN elements did not move: look for a square root, "
    "logarithm or division at zero."
)
_INTERNAL_PREFIXES = PACKAGE_DIRECTORY, os.path.splitext(contextlib.__file__)[0]
_deferred_warnings = ContextVar[dict[object, tuple[str, type[Warning]]] | None](
    "deferred_warnings", default=None
)


class MaskedGradientWarning(UserWarning):
    """Some samples had no usable gradient, so their survival says nothing about robustness."""


@contextlib.contextmanager
def defer_warnings(deferred: dict[object, tuple[str, type[Warning]]]) -> Iterator[None]:
    """Collects the warnings in `deferred`, one of each kind, instead of issuing them."""
    token = _deferred_warnings.set(deferred)
    try:
        yield
    finally:
        _deferred_warnings.reset(token)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Attributes the warning to the first frame outside this package."""
    if (deferred := _deferred_warnings.get()) is not None:
        deferred.setdefault(
            category if category is MaskedGradientWarning else message, (message, category)
        )
        return
    warnings.warn(message, category, stacklevel=2, skip_file_prefixes=_INTERNAL_PREFIXES)


@dataclass
class Diagnosis:
    """Counts the samples whose survival says nothing about robustness."""

    masked_count: int = 0
    nonfinite_gradient_count: int = 0
    nonfinite_output_count: int = 0

    def update(self, context: AttackContext, samples: Samples, outcome: Outcome) -> Tensor:
        """Returns which samples are masked."""
        has_nonfinite_output = outcome.has_nonfinite_output
        if outcome.verdict is not None:
            has_nonfinite_output = (
                has_nonfinite_output | outcome.verdict.loss.isneginf()
            ) & ~outcome.success
        is_candidate = outcome.has_signal <= (has_nonfinite_output | outcome.has_nonfinite_gradient)
        if not is_candidate.any():
            return is_candidate
        if len(index := find_indices(outcome.has_nonfinite_output | has_nonfinite_output)):
            context.verifier.compute_clean_output(
                samples.select(index)
            )  # Raises if it is the cause.
        has_no_signal = ~outcome.has_signal & ~has_nonfinite_output
        if outcome.verdict is not None:  # A sample that was a success from the start needs none.
            has_no_signal &= ~outcome.success | (outcome.gradient_passes > 0)
        self.masked_count += int(has_no_signal.sum())
        self.nonfinite_gradient_count += int(outcome.has_nonfinite_gradient.sum())
        if self.nonfinite_gradient_count:
            context.notes[_NONFINITE_GRADIENT.format("some samples")] = None
        self.nonfinite_output_count += int(has_nonfinite_output.sum())
        return has_no_signal | has_nonfinite_output

    def warn(self) -> None:
        if self.nonfinite_output_count:
            message = (
                f"The output of {self.nonfinite_output_count} sample(s) is NaN or inf inside "
                "the budget. Such a point is neither a success nor a sign of robustness."
            )
        elif self.nonfinite_gradient_count:
            message = _NONFINITE_GRADIENT.format(f"{self.nonfinite_gradient_count} sample(s)")
        elif self.masked_count:
            message = (
                f"The gradient is masked (all zero) for {self.masked_count} sample(s), so "
                'surviving does not show robustness. Use method="cascade", or wrap rounding and '
                "other flat steps in thundernna_ext.straight_through."
            )
        else:
            return
        warn_caller(message, MaskedGradientWarning)
