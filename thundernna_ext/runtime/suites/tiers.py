"""The audit's attacks. Each starts afresh and ignores progress; together they hold AutoAttack's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...core.state import Samples
from ...methods import METHODS
from ..context import AttackContext
from ..outcome import Outcome
from . import queries
from .base import Suite, SuiteState
from .gradient_stages import (
    LONG_STEPS,
    PROBABLE_TARGET_COUNT,
    PROBE_TARGET_COUNT,
    SCREEN_STEPS,
    Attempt,
    GradientStages,
)
from .queries import run_decision, run_square
from .steering import iterate_steerings

_UNBOUNDED_STEPS = 50


@dataclass
class Tier(Suite):
    key: str
    description: str
    pass_count: int  # For a sample that survives it.
    run_attacks: Callable[[SuiteState], None]

    def run(self, context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
        """A sample that ran out of passes has no signal, so that it does not count as audited."""
        outcome = super().run(context, samples, has_verdicts)
        outcome.has_signal &= context.can_afford(samples)
        return outcome

    def run_stages(self, state: SuiteState) -> None:
        state.stage_count = (1 << 15) * (1 + TIERS.index(self))
        samples, pass_count = state.samples, self.pass_count * state.context.eot_samples
        is_affordable = state.context.select_affordable(~state.outcome.success, samples, pass_count)
        state.samples = replace(samples, eps=samples.eps.where(is_affordable, 0))
        self.run_attacks(state)
        state.samples = samples


def _run_apgd(state: SuiteState, steps: int) -> None:
    for steering in iterate_steerings(state):
        stages = GradientStages(state, steering)
        losses, attempts = stages.losses, [Attempt()]
        if stages.targets is None or (state.verifier.is_randomized and steps > SCREEN_STEPS):
            attempts.append(Attempt(loss=losses.restarts[-1]))
        else:
            stages.rank_remaining_targets()
            ranks = stages.list_ranks(0, PROBE_TARGET_COUNT)
            attempts += [Attempt(rank=rank, loss=losses.alternative) for rank in ranks]
        stages.attack("audit apgd", "apgd", steps, attempts)


def _run_short_apgd(state: SuiteState) -> None:
    _run_apgd(state, SCREEN_STEPS)


def _run_long_apgd(state: SuiteState) -> None:
    _run_apgd(state, state.context.options.steps or LONG_STEPS)


def _run_queries(state: SuiteState) -> None:
    """Scores can mislead Square as they do a gradient, and labels cannot."""
    if state.verifier.is_randomized and not state.context.spec.has_missing_gradient:
        return
    if not state.context.spec.is_label_only:
        run_square(state, None, queries.FULL_QUERY_COUNT, prefix="audit ")
    if queries.has_decision_attack(state):
        run_decision(state, None, queries.DECISION_QUERY_COUNT, "audit ")


def _run_fab(state: SuiteState) -> None:
    context, objective = state.context, state.verifier.objective
    is_supported = METHODS["fab"].supports_norm(context.options.threat_model_type)
    is_supported &= objective.is_classifier and objective.criterion is None
    if not is_supported or state.verifier.is_randomized:
        return
    for steering in iterate_steerings(state):
        if (stages := GradientStages(state, steering)).targets is not None:
            attempts = [Attempt(rank=rank) for rank in stages.list_ranks(0, PROBABLE_TARGET_COUNT)]
            stages.attack("audit fab", "fab", LONG_STEPS, attempts)


TIERS = [
    Tier("short", "short APGD runs", 220, _run_short_apgd),
    Tier("long", "full APGD runs", 2000, _run_long_apgd),
    Tier(
        "queries", "queries", queries.FULL_QUERY_COUNT + queries.DECISION_QUERY_COUNT, _run_queries
    ),
    Tier("fab", "FAB", 2700, _run_fab),
]


class UnboundedAttack(Suite):
    """The model's own gradient, with a budget that reaches every corner of the bounds."""

    def run(self, context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
        eps = context.codec.compute_max_distance(samples.images).where(samples.eps > 0, 0)
        return super().run(context, replace(samples, eps=context.codec.round_budget(eps)), True)

    def run_stages(self, state: SuiteState) -> None:
        if state.context.spec.is_differentiable is not False:
            result = state.attack(
                "unbounded", loss=state.context.options.objective_type.default_loss,
                step_size=state.samples.eps / 4, method="cosine_pgd",
                steps=_UNBOUNDED_STEPS, random_start=False,
            )  # fmt: skip
            state.outcome.has_signal |= result is not None  # A zero gradient fails the check.
