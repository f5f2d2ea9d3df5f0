"""AutoAttack (Croce and Hein, 2020) at its published budget."""

from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from ...core.objectives.classification import rank_other_classes
from ...core.options import AttackOptions
from ...methods import METHODS
from . import autoattack_notes as notes
from .base import Suite, SuiteState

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
            _run_dlr(state, "apgd-dlr")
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
    targets = ranking.T.contiguous()
    for restart in range(_SPARSE_RESTART_COUNT if is_sparse else 1):
        state.attack("apgd-ce", loss="ce", expects_early_success=restart == 0, **_APGD)
    for target in targets[: _SPARSE_TARGET_COUNT if is_sparse else None]:
        _run_dlr(state, "apgd-t", target)
    if context.options.is_adversarial is not None:
        context.notes[notes.CRITERION] = None
    for target in targets:
        state.attack("fab-t", target_classes=target, method="fab", steps=_STEPS, random_start=False)


def _run_dlr(state: SuiteState, name: str, target_classes: Tensor | None = None) -> None:
    """A sample whose first gradient is zero stays at its start, so it ends without a signal."""
    _, outcome = state.attack(name, target_classes=target_classes, loss="dlr", **_APGD)
    if outcome is not None and not (outcome.has_signal | outcome.success).all():
        state.context.notes[notes.ZERO_GRADIENT] = None
