"""The stages that need no gradient."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...methods import METHODS
from .base import SuiteState

QUERY_NAMES = "square", "decision"
FULL_QUERY_COUNT, DECISION_QUERY_COUNT = 5000, 2500


class SquareRun(NamedTuple):
    """One row for each sample of the pool."""

    margin: Tensor  # The best, and at least the clean one.
    points: Tensor
    has_signal: Tensor


def run_square(
    state: SuiteState,
    condition: Tensor | None,
    query_count: int,
    is_warm: bool = False,
    prefix: str = "",
) -> SquareRun:
    margin, points = state.outcome.initial_margin.clone(), state.samples.images
    has_signal = torch.zeros_like(state.outcome.has_signal)
    loss = state.verifier.objective.get_suite_losses().search
    run = state.attack(
        f"{prefix}square", condition, start=state.outcome.adversarial if is_warm else None,
        method="square", steps=query_count, loss=loss, random_start=True,
    )  # fmt: skip
    if run is None:
        return SquareRun(margin, points, has_signal)
    index, result = run
    margin[index], has_signal[index] = margin[index].fmax(result.best_margin), result.has_signal
    return SquareRun(margin, points.index_copy(0, index, result.adversarial), has_signal)


def has_decision_attack(state: SuiteState) -> bool:
    return METHODS["decision"].supports_norm(state.context.options.threat_model_type)


def run_decision(
    state: SuiteState, condition: Tensor | None, query_count: int, prefix: str = ""
) -> None:
    changes: dict[str, Any] = {"method": "decision", "steps": query_count, "random_start": False}
    if state.context.spec.is_label_only and state.context.surrogate is None:
        METHODS["decision"].validate_options(replace(state.context.options, **changes))
    loss = state.context.options.objective_type.default_loss
    state.attack(f"{prefix}decision", condition, loss=loss, **changes)
