"""The default evaluation: a sample's own progress makes it eligible for each larger budget.

runtime/audit.py tests that shortcut afterwards. docs/cascade.md describes both.
"""

from torch import Tensor

from ...core.threat_models.l0 import L0ThreatModel
from ...ops.broadcast import copy_where_
from . import queries
from .base import Suite, SuiteState
from .gradient_stages import GradientStages, compute_ratio
from .queries import SquareRun, has_decision_attack, run_decision, run_square
from .steering import STRAIGHT_THROUGH, iterate_steerings

# Gradients mislead if the first black-box run gains this fraction of what they gained.
_MISLEADING_GAIN = 0.45
_MISLEADING_FACTOR = 4  # It multiplies the thresholds for such a sample.
_FIRST_QUERY_COUNT = 100
# The first run's gain is noisy. Samples under _RETEST_RATIO get a second run with twice the
# queries, for which _RETEST_GAIN replaces _MISLEADING_GAIN.
_RETEST_RATIO, _RETEST_GAIN = 0.5, 0.55
# Among a few values, queries gain much on any model. So under a discrete norm the first of the
# later runs must confirm an unreliable gradient, by this fraction of its gain.
_CONFIRMING_GAIN = 0.85
# Later black-box runs: the query count, whether it continues from the sample's best point, and the
# ratio under which a sample with an unreliable gradient is eligible.
_QUERY_STAGES = (
    (500, False, 1.5),
    (1000, True, 0.4),
    (1000, False, 0.25),
    (2000, True, 0.15),
    (5000, False, 0.08),
    (2000, True, 0.04),
)
# Of those query counts and ratios under L0, where gradients mislead the most.
_L0_FACTORS = 2, 4
_HYBRID_NAME = "square+pgd"


def _describe_defenses(state: SuiteState) -> None:
    context, actions = state.context, []
    if state.verifier.is_randomized:
        actions.append(
            f"Each gradient was averaged over {context.eot_samples} passes, and each verdict is "
            f"the majority of at least {state.verifier.passes_per_verdict} fresh passes."
        )
    can_query = not context.spec.is_label_only or has_decision_attack(state)
    if context.spec.has_missing_gradient and can_query:
        actions.append("Square or a search on labels gave the verdict on the survivors.")
    if defenses := context.spec.describe_defenses():
        context.notes[" ".join([*defenses, *actions])] = None


class Screen(Suite):
    """The cascade's first stage, and its first queries if the model has no gradient."""

    def run_stages(self, state: SuiteState) -> None:
        _describe_defenses(state)
        for steering in iterate_steerings(state):
            GradientStages(state, steering).run_screen()
        if state.context.spec.is_label_only:
            run_decision(state, None, _FIRST_QUERY_COUNT)
        elif state.context.spec.is_differentiable is False:  # A substitute may be uninformative.
            run_square(state, None, _FIRST_QUERY_COUNT)


class Cascade(Suite):
    """`restart` selects the random numbers, and the suites `then` follow on the survivors."""

    is_audited = True

    def __init__(self, restart: int = 0, then: tuple[Suite, ...] = ()) -> None:
        self.first_stage, self.then = restart << 20, then

    def run_stages(self, state: SuiteState) -> None:
        _describe_defenses(state)
        state.stage_count = self.first_stage
        stages = _run_gradient_stages(state)
        state.stage_count = self.first_stage + (1 << 14)
        # On a randomized model each query would cost as much as a gradient's passes.
        if not state.verifier.is_randomized or state.context.spec.has_missing_gradient:
            _run_query_stages(state, stages)
        for suite in self.then:
            suite.run_stages(state)


def _run_gradient_stages(state: SuiteState) -> list[GradientStages]:
    all_stages = []
    for steering in iterate_steerings(state):
        all_stages.append(stages := GradientStages(state, steering))
        stages.run_screen()
        if state.verifier.is_randomized:
            stages.run_noise_tolerant()
        stages.run_probes()
        is_approximate = steering.prefix == STRAIGHT_THROUGH and not state.verifier.is_randomized
        stages.run_escalation(_MISLEADING_FACTOR if is_approximate else 1)
        if not steering.prefix:
            stages.run_one_step()
        if isinstance(state.context.codec.threat_model, L0ThreatModel):
            stages.run_value_bisection()
    return all_stages


def _find_unreliable_gradients(
    state: SuiteState, gradient_gain: Tensor
) -> tuple[Tensor, SquareRun]:
    """The samples on which short black-box runs gain too much, and the best of those runs."""
    initial = state.outcome.initial_margin
    first = run_square(state, None, _FIRST_QUERY_COUNT)
    is_unreliable = first.margin - initial >= _MISLEADING_GAIN * gradient_gain
    is_near = compute_ratio(initial + gradient_gain, initial) < _RETEST_RATIO
    second = run_square(state, is_near & ~is_unreliable, 2 * _FIRST_QUERY_COUNT)
    is_unreliable |= second.margin - initial > _RETEST_GAIN * gradient_gain
    points = second.points.clone()
    copy_where_(points, first.points, first.margin >= second.margin)
    return is_unreliable, first._replace(points=points)


def _run_query_stages(state: SuiteState, all_stages: list[GradientStages]) -> None:
    outcome, initial = state.outcome, state.outcome.initial_margin
    has_gradient, gradient_gain = outcome.has_signal.clone(), outcome.best_margin - initial
    if state.context.spec.is_label_only:
        run_decision(state, None, queries.FULL_QUERY_COUNT)
        return
    has_unreliable_gradient, first = _find_unreliable_gradients(state, gradient_gain)
    for stages in all_stages:
        stages.run_polish(_HYBRID_NAME, has_unreliable_gradient & first.has_signal, first.points)
        if not stages.steering.prefix:
            stages.run_unpromising_targets(has_unreliable_gradient)
            stages.run_escalation(_MISLEADING_FACTOR, has_unreliable_gradient)

    def run_hybrid(condition: Tensor, query_count: int, is_warm: bool) -> SquareRun:
        run = run_square(state, condition, query_count, is_warm)
        for stages in all_stages:
            stages.run_polish(_HYBRID_NAME, condition, run.points)
        return run

    is_flat = ~first.has_signal & has_decision_attack(state)
    run_decision(state, is_flat, queries.FULL_QUERY_COUNT)
    needs_queries = (~has_gradient | state.context.spec.has_missing_gradient) & ~is_flat
    run_hybrid(needs_queries, queries.FULL_QUERY_COUNT, False)
    if has_decision_attack(state):  # Without a gradient of their own, the scores may mislead.
        needs_decision = ~has_gradient | (state.context.spec.is_differentiable is False)
        run_decision(state, needs_decision & ~is_flat, queries.DECISION_QUERY_COUNT)
    threat_model = state.context.codec.threat_model
    count_factor, ratio_factor = _L0_FACTORS if isinstance(threat_model, L0ThreatModel) else (1, 1)
    for index, (query_count, is_warm, threshold) in enumerate(_QUERY_STAGES):
        is_eligible = compute_ratio(outcome.best_margin, initial) < threshold * ratio_factor
        run = run_hybrid(has_unreliable_gradient & is_eligible, query_count * count_factor, is_warm)
        if index == 0 and threat_model.is_discrete:
            has_unreliable_gradient &= run.margin - initial >= _CONFIRMING_GAIN * gradient_gain
