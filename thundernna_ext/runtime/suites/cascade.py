"""The default evaluation: a sample's own progress makes it eligible for each larger budget.

Progress is a ratio: the margin that remains over the margin that has been gained. A sample whose
ratio is far above zero after a short attack is not broken by a long one, unless its gradient
misleads, which a short black-box run reveals. docs/methods.md lists the stages.
"""

from typing import Any

import torch
from torch import Tensor

from ...core.engine import Engine
from ...engines.factories import create_reference_engine
from ..probing import load_inputs
from .base import Suite, SuiteState

_SCREEN_STEPS, _SCREEN_TARGET_COUNT = 10, 3
_PROBE_STEPS, _PROBE_TARGET_COUNT, _CLOSE_PROBE_TARGET_COUNT = 2, 9, 30
_SHORT_STEPS, _LONG_STEPS = 30, 100
# A stage runs on the samples, or the targets, whose ratio is under its threshold.
_PROBE_RATIO, _SHORT_RATIO, _LONG_RATIO, _RESTART_RATIO = 1.0, 0.3, 0.06, 0.02
_SHORT_TARGET_COUNT = 3
# Gradients mislead if the first black-box run gains this fraction of what they gained.
_MISLEADING_GAIN = 0.45
_MISLEADING_FACTOR = 4  # It multiplies the thresholds for such a sample.
# Sparse perturbations have many local optima, so more samples get more random starts.
_SPARSE_FACTOR, _SPARSE_REPEAT_COUNT = 3, 3
_FIRST_QUERY_COUNT = 100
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
_FULL_QUERY_COUNT = 5000
_NOISY_STEPS = 40
_HYBRID_NAME = "square+pgd"
_POLISH_STEPS, _POLISH_STEP_SIZE = 20, 0.25  # In units of eps.


def compute_ratio(best: Tensor, initial: Tensor) -> Tensor:
    """The remaining margin over the margin gained; infinite without a gain."""
    return (-best / (best - initial).clamp_min(0)).nan_to_num(torch.inf, torch.inf)


class GradientStages:
    """The gradient attacks on one engine. If the objective ranks no targets, there is one
    target: the objective itself."""

    def __init__(self, state: SuiteState, engine: Engine | None = None, prefix: str = "") -> None:
        self.state, self.engine, self.prefix = state, engine, prefix
        self.options = state.context.options
        self.targets: Tensor | None = None  # [N, T]
        self.best_margin = state.outcome.initial_margin.clone()
        self.initial_gaps = self.best_margin[:, None]
        objective = state.verifier.objective
        self.losses = objective.get_suite_losses()
        if not objective.targeted and objective.criterion is None:
            output, labels = state.clean_output, state.samples.labels
            if ranking := objective.rank_targets(output, labels, _CLOSE_PROBE_TARGET_COUNT):
                self.initial_gaps, self.targets = ranking
        self.best_gaps = self.initial_gaps.clone()  # The target's logit minus the label's.

    def get_ratio(self) -> Tensor:
        """Each sample's smallest ratio."""
        overall = compute_ratio(self.best_margin, self.state.outcome.initial_margin)
        return overall.minimum(self._get_target_ratios().amin(1))

    def run_screen(self) -> None:
        count = self.initial_gaps.shape[1]
        for rank in range(min(count, _SCREEN_TARGET_COUNT)):
            self._attack(
                "screen", None, rank, "cosine_pgd", _SCREEN_STEPS, expects_early_success=rank == 0
            )

    def run_probes(self) -> None:
        """Two steps toward each less probable class, and the screen's ten where they get far."""
        is_close = self.get_ratio() < _SHORT_RATIO
        for rank in range(_SCREEN_TARGET_COUNT, self.initial_gaps.shape[1]):
            self._attack(
                "screen",
                None if rank < _PROBE_TARGET_COUNT else is_close,
                rank,
                "cosine_pgd",
                _PROBE_STEPS,
            )
            is_promising = self._get_target_ratios()[:, rank] < _PROBE_RATIO
            self._attack("screen", is_promising, rank, "cosine_pgd", _SCREEN_STEPS)

    def run_escalation(self, factor: Tensor | float) -> None:
        """APGD with growing budgets. `factor` multiplies each sample's thresholds."""
        steps = self.options.steps or (
            _SHORT_STEPS if self.state.verifier.is_randomized else _LONG_STEPS
        )
        repeat_count = self.options.restarts
        if self.options.threat_model_type.is_sparse:
            factor, repeat_count = factor * _SPARSE_FACTOR, repeat_count * _SPARSE_REPEAT_COUNT
        for _ in range(repeat_count):
            self._attack_best_targets(
                "apgd", factor * _SHORT_RATIO, min(steps, _SHORT_STEPS), _SHORT_TARGET_COUNT
            )
            self._attack("apgd", self.get_ratio() < factor * _LONG_RATIO, None, "apgd", steps)
            self._attack_best_targets("apgd", factor * _LONG_RATIO, steps, 2)
            for loss in self.losses.restarts:
                is_near = self.get_ratio() < factor * _RESTART_RATIO
                self._attack("restart", is_near, None, "apgd", steps, loss)
        self.run_polish(
            "restart", self.get_ratio() < factor * _LONG_RATIO, self.state.outcome.adversarial
        )

    def run_noise_tolerant(self) -> None:
        """Many small steps on every survivor, since noise blurs both gradients and ratios."""
        step_size = self.state.samples.eps * _POLISH_STEP_SIZE
        steps = min(self.options.steps or _NOISY_STEPS, _NOISY_STEPS)
        self._attack("eot", None, None, "cosine_pgd", steps, step_size=step_size)

    def run_polish(self, name: str, condition: Tensor, start: Tensor) -> None:
        """Small steps from a good point. After a black-box run they break more samples than ten
        times as many further queries do, since that point lies where the gradient is of use."""
        step_size, loss = self.state.samples.eps * _POLISH_STEP_SIZE, self.losses.search
        self._attack(
            name,
            condition,
            None,
            "cosine_pgd",
            _POLISH_STEPS,
            loss,
            start=start,
            step_size=step_size,
        )

    def _get_target_ratios(self) -> Tensor:
        return compute_ratio(self.best_gaps, self.initial_gaps)

    def _attack_best_targets(
        self, name: str, threshold: Tensor | float, steps: int, count: int
    ) -> None:
        ratios, ranks = self._get_target_ratios().sort(dim=1, stable=True)
        for column in range(min(count, ranks.shape[1])):
            self._attack(name, ratios[:, column] < threshold, ranks[:, column], "apgd", steps)

    def _attack(
        self,
        name: str,
        condition: Tensor | None,
        rank: Tensor | int | None,
        method: str,
        steps: int,
        loss: str | None = None,
        **more: Any,
    ) -> None:
        """`rank` selects each sample's target; None attacks with `loss` and no target."""
        targets, loss = None, loss or self.losses.ascent
        if rank is not None:
            rank = torch.as_tensor(rank, device=self.best_gaps.device).expand(len(self.best_gaps))
            if self.targets is not None:
                targets, loss = self.targets.gather(1, rank[:, None])[:, 0], "margin"
        index, result = self.state.attack(
            self.prefix + name, condition, target_classes=targets, engine=self.engine,
            method=method, steps=steps, loss=loss, random_start=method == "apgd", **more,
        )  # fmt: skip
        if result is None:
            return
        self.best_margin[index] = self.best_margin[index].fmax(result.best_margin)
        if rank is not None:
            gaps = result.best_margin if self.targets is None else result.best_loss
            self.best_gaps[index, rank[index]] = self.best_gaps[index, rank[index]].fmax(gaps)


def _create_gradient_stages(state: SuiteState) -> list[GradientStages]:
    """The model's own gradient if it has one, then a straight-through one if it needs that."""
    context, spec, actions = state.context, state.context.spec, []
    stages = [] if spec.is_differentiable is False else [GradientStages(state)]
    if state.verifier.is_randomized:
        actions.append(
            f"Each gradient was averaged over {context.eot_samples} passes, and each verdict is "
            f"the majority of at least {state.verifier.passes_per_verdict} fresh passes."
        )
    if spec.obstacles or spec.has_missing_gradient:
        surrogate = context.engines.adapter.with_surrogate_gradients()
        x, model_kwargs = load_inputs(
            context.codec, state.samples, slice(1 if spec.is_independent else None)
        )
        surrogate(x.detach().requires_grad_(), model_kwargs)
        if surrogate.spec.is_differentiable:
            engine = create_reference_engine(surrogate, context.codec)
            stages.append(GradientStages(state, engine, "straight-through "))
            actions.append(
                "It was also attacked with a straight-through gradient, and the unmodified model "
                "confirmed each success."
            )
    if spec.has_missing_gradient:
        actions.append("Square, which needs no gradient, gave the verdict on the survivors.")
    if defenses := spec.describe_defenses():
        context.notes[" ".join([*defenses, *actions])] = None
    return stages


class Screen(Suite):
    """The cascade's first stage alone."""

    def run_stages(self, state: SuiteState) -> None:
        stages = _create_gradient_stages(state)
        for gradient_stages in stages:
            gradient_stages.run_screen()
        if not stages:
            _run_square(state, None, _FIRST_QUERY_COUNT)


class Cascade(Suite):
    def run_stages(self, state: SuiteState) -> None:
        stages, outcome = _create_gradient_stages(state), state.outcome
        has_missing_gradient = state.context.spec.has_missing_gradient
        for gradient_stages in stages:
            gradient_stages.run_screen()
            if state.verifier.is_randomized:
                gradient_stages.run_noise_tolerant()
            gradient_stages.run_probes()
        if state.verifier.is_randomized and not has_missing_gradient:
            for gradient_stages in stages:  # Each query would cost as much as a gradient's passes.
                gradient_stages.run_escalation(1.0)
            return
        initial, has_gradient = outcome.initial_margin, outcome.has_signal.clone()
        gradient_gain = outcome.best_margin - initial
        square_margin, points = _run_square(state, None, _FIRST_QUERY_COUNT)
        has_unreliable_gradient = square_margin - initial >= _MISLEADING_GAIN * gradient_gain
        for gradient_stages in stages:
            gradient_stages.run_polish(_HYBRID_NAME, has_unreliable_gradient, points)
            is_approximate = has_unreliable_gradient | (gradient_stages.engine is not None)
            gradient_stages.run_escalation(torch.where(is_approximate, _MISLEADING_FACTOR, 1.0))

        def run_hybrid(condition: Tensor, query_count: int, is_warm: bool) -> None:
            _, points = _run_square(state, condition, query_count, is_warm)
            for gradient_stages in stages:
                gradient_stages.run_polish(_HYBRID_NAME, condition, points)

        run_hybrid(~has_gradient | has_missing_gradient, _FULL_QUERY_COUNT, False)
        for query_count, is_warm, threshold in _QUERY_STAGES:
            is_eligible = compute_ratio(outcome.best_margin, initial) < threshold
            run_hybrid(has_unreliable_gradient & is_eligible, query_count, is_warm)


def _run_square(
    state: SuiteState, condition: Tensor | None, query_count: int, is_warm: bool = False
) -> tuple[Tensor, Tensor]:
    """Each sample's best margin and point in this run. The margin is at least the clean one."""
    margin, points = state.outcome.initial_margin.clone(), state.samples.images
    loss = state.verifier.objective.get_suite_losses().search
    index, result = state.attack(
        "square", condition, start=state.outcome.adversarial if is_warm else None,
        method="square", steps=query_count, loss=loss, random_start=True,
    )  # fmt: skip
    if result is None:
        return margin, points
    margin[index] = margin[index].fmax(result.best_margin)
    return margin, points.index_copy(0, index, result.adversarial)
