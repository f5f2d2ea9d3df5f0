"""AutoAttack (Croce and Hein, 2020) at its published budget."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from ...core.objectives.classification import rank_other_classes
from ...core.options import AttackOptions
from ...methods import METHODS
from . import autoattack_notes as notes
from .base import Run, Suite, SuiteState

_STEPS, _QUERY_COUNT = 100, 5000
_APGD: dict[str, Any] = {"method": "apgd", "steps": _STEPS, "random_start": True}
_SPARSE_RESTART_COUNT = _SPARSE_TARGET_COUNT = 5


class AutoAttack(Suite):
    """The standard version, or the `rand` version on a randomized model."""

    accepts_surrogate = False
    fixed_options: ClassVar[dict[str, Any]] = {**Suite.fixed_options, "steps": None, "restarts": 1}

    def validate_call(self, options: AttackOptions, targeted: bool) -> None:
        if targeted or not options.objective_type.is_classifier:
            raise ValueError(
                'method="autoattack" is an untargeted attack on a classifier: leave out targets '
                'and task, or use method="cascade"'
            )
        for name in ("fab", "square"):  # A criterion gets a note instead of FAB's error.
            METHODS[name].validate_options(replace(options, is_adversarial=None))

    def estimate_passes(self, options: AttackOptions) -> int:
        return 1000

    def run_stages(self, state: SuiteState) -> None:
        context = state.context
        context.notes.update(dict.fromkeys(notes.describe_model(context.spec, state.clean_output)))
        if state.verifier.is_randomized:
            state.attack("apgd-ce", loss="ce", **_APGD)
            _run_dlr(state, "apgd-dlr", [None])
            return
        has_gradient = context.spec.is_differentiable is not False
        if has_gradient:
            _run_gradient_stages(state)
        survivors = ~state.outcome.success
        state.attack(
            "square", method="square", steps=_QUERY_COUNT, loss="margin", random_start=True
        )
        if has_gradient and (survivors & state.outcome.success).any():
            context.notes[notes.SQUARE_SUCCESS] = None


def _run_gradient_stages(state: SuiteState) -> None:
    context = state.context
    is_sparse = context.codec.threat_model.is_sparse
    ranking = rank_other_classes(state.clean_output, state.samples.labels, notes.TARGET_COUNT)
    targets = list(ranking.T)
    for restart in range(_SPARSE_RESTART_COUNT if is_sparse else 1):
        state.attack("apgd-ce", loss="ce", expects_early_success=restart == 0, **_APGD)
    _run_dlr(state, "apgd-t", targets[: _SPARSE_TARGET_COUNT if is_sparse else None])
    if context.options.is_adversarial is not None:
        context.notes[notes.CRITERION] = None
    runs = [Run("ce", None, target) for target in targets]
    state.attack_all("fab-t", runs, method="fab", steps=_STEPS, random_start=False)


def _run_dlr(state: SuiteState, name: str, targets: Sequence[Tensor | None]) -> None:
    """A sample whose first gradient is zero stays at its start, so it ends without a signal."""
    results = state.attack_all(name, [Run("dlr", None, target) for target in targets], **_APGD)
    if not all(
        (outcome.has_signal | outcome.success).all() for _, outcome in filter(None, results)
    ):
        state.context.notes[notes.ZERO_GRADIENT] = None
