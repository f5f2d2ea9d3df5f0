"""AutoAttack (Croce and Hein, 2020) at its published budget."""

from typing import Any, ClassVar

from ...core.objectives.classification import rank_other_classes
from ...core.options import AttackOptions
from ...methods import METHODS
from .base import Suite, SuiteState

_STEPS, _QUERY_COUNT, _TARGET_COUNT = 100, 5000, 9
_SPARSE_RESTART_COUNT = _SPARSE_TARGET_COUNT = 5


class AutoAttack(Suite):
    """The standard version, or the `rand` version on a randomized model."""

    fixed_options: ClassVar[dict[str, Any]] = {**Suite.fixed_options, "steps": None, "restarts": 1}

    def validate_call(self, options: AttackOptions, targeted: bool) -> None:
        if targeted or not options.objective_type.is_classifier:
            raise ValueError(
                'method="autoattack" is an untargeted attack on a classifier: leave out targets '
                'and task, or use method="cascade"'
            )
        for name in ("fab", "square"):
            METHODS[name].validate_options(options)

    def estimate_passes(self, options: AttackOptions) -> int:
        return 1000

    def run_stages(self, state: SuiteState) -> None:
        context, logits = state.context, state.clean_output
        apgd: dict[str, Any] = {"method": "apgd", "steps": _STEPS, "random_start": True}
        if state.verifier.is_randomized:
            context.notes["The model is randomized, so AutoAttack's rand version ran."] = None
            state.attack("apgd-ce", loss="ce", **apgd)
            state.attack("apgd-dlr", loss="dlr", **apgd)
            return
        is_sparse = context.codec.threat_model.is_sparse
        if defenses := context.spec.describe_defenses():
            advice = 'AutoAttack does not adapt to that; method="cascade" does.'
            context.notes[" ".join([*defenses, advice])] = None
        if context.spec.is_differentiable is not False:
            targets = rank_other_classes(logits, state.samples.labels, _TARGET_COUNT).T.contiguous()
            for restart in range(_SPARSE_RESTART_COUNT if is_sparse else 1):
                state.attack("apgd-ce", loss="ce", expects_early_success=restart == 0, **apgd)
            for target in targets[: _SPARSE_TARGET_COUNT if is_sparse else None]:
                state.attack("apgd-t", target_classes=target, loss="dlr", **apgd)
            for target in targets:
                state.attack(
                    "fab-t", target_classes=target, method="fab", steps=_STEPS, random_start=False
                )
        state.attack(
            "square", method="square", steps=_QUERY_COUNT, loss="margin", random_start=True
        )
