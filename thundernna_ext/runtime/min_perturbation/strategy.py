"""Decides which descents and attacks each sample gets."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from ...core.batch import find_indices, select_rows
from ...core.objectives.classification import get_classes, rank_other_classes
from ...core.options import AttackOptions
from ...core.state import Samples
from ...core.threat_models.patch import PatchThreatModel
from ...methods.decision import Decision
from ...methods.min_norm import BoundaryPoint, MinNormDescent
from ..context import AttackContext
from ..outcome import Outcome
from ..stage import Stage
from ..strategies import STRATEGIES
from ..strategy import Strategy
from ..suites.base import SuiteState
from ..suites.steering import iterate_steerings
from ..targets import rank_by_distance
from .counts import CountSearch
from .decision import search_labels_
from .line_search import LineSearch

DESCENT_NAME = "min_norm"
# With more other classes than the first count, only those that may be nearest are linearized.
_FULL_TARGET_COUNT, _MAX_TARGET_COUNT = 9, 100
_GUESS_SLACK = 1.5  # How much nearer than `rank_by_distance` suggests a class is assumed to be.
# A descent is trusted if its first and last gradients have at least this cosine. It is about 0.9 on
# ordinary networks, and about 0.1 on a robust MNIST network, which thresholds its input.
_MIN_ALIGNMENT = 0.25
_SHRINK_FACTOR = 0.97  # An untrusted distance stands once the cascade fails at this multiple of it.
_MAX_CASCADE_COUNT = 24
_CASCADE_NOTE = (
    "Gradients were unreliable for some samples, so the cascade bounded their distances."
)
_LINE_SEARCH_VERDICT_COUNT = 4  # What a descent leaves of `max_queries`.


class MinPerturbationStrategy(Strategy):
    """`samples.eps` is the largest distance to report, and may be infinite."""

    requires_eps = False

    def resolve_options(self, options: AttackOptions) -> AttackOptions:
        threat_model = options.threat_model_type
        if threat_model.descent_settings is None and not threat_model.is_discrete:
            raise ValueError(
                f"find_min_perturbation does not support norm={options.norm!r}: pass several "
                "budgets to evaluate instead"
            )
        if options.method == "decision" or options.output == "labels":
            Decision.validate_options(options)
        return options

    def estimate_passes(self, options: AttackOptions) -> int:
        if options.method == "decision" or options.output == "labels":
            return options.steps or Decision.default_steps
        return super().estimate_passes(options)

    def run(self, context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
        if not context.spec.is_independent and len(samples) > 1:
            raise ValueError(
                "A sample's output depends on the rest of its batch, so it has no smallest "
                "perturbation of its own: pass batch_size=1, or evaluate at fixed budgets"
            )
        search = _Search(context, samples)
        if context.options.method == "decision" or context.spec.is_label_only:
            if context.surrogate is not None:
                raise ValueError(
                    "find_min_perturbation follows no surrogate when it searches on labels: leave "
                    "out surrogate, or pass several budgets to evaluate"
                )
            search_labels_(context, search.samples, search.outcome)
        elif len(index := find_indices(~search.outcome.success)):
            is_trusted = search.descend_to_nearest_targets(index)
            search.shrink_with_cascade(index[~is_trusted])
        return search.outcome


def run_descent(
    context: AttackContext, samples: Samples, steps: int
) -> tuple[BoundaryPoint, Outcome]:
    """Each sample's best point, and an outcome that holds only its passes and flags.
    `samples.clean_verdict` must be set, so that the stage verifies nothing."""
    codec = copy.copy(context.codec)
    codec.is_quantized = False  # Only the line search rounds to the stored dtype.
    options = replace(context.options, steps=steps, random_start=False)
    outcome = Stage(
        replace(context, codec=codec), options, samples, method_type=MinNormDescent
    ).run()
    return outcome.method_result, outcome


class _Search:
    """The best confirmed point of each sample in one pool. Every `index` refers to that pool."""

    def __init__(self, context: AttackContext, samples: Samples) -> None:
        verifier = context.verifier
        self.logits = verifier.compute_clean_output(samples)
        verdict = verifier.verify(samples.images, samples, self.logits)
        self.context, self.samples = context, replace(samples, clean_verdict=verdict)
        index = torch.arange(len(samples), device=samples.eps.device)
        self.outcome = Outcome.create_unperturbed(samples, verdict.select(index))
        self.outcome.has_signal |= verdict.success
        self.outcome.attack_index = torch.full_like(index, -1)
        self.distance = torch.zeros_like(samples.eps).where(verdict.success, torch.inf)
        self.line_search = LineSearch(context, self.samples, self.outcome, self.distance)

    def descend_to_nearest_targets(self, index: Tensor) -> Tensor:
        """Returns whether the gradients of each sample can be trusted."""
        spec, threat_model = self.context.spec, self.context.codec.threat_model
        if spec.is_differentiable is False:
            return torch.zeros_like(index, dtype=torch.bool)
        if isinstance(threat_model, PatchThreatModel):  # Its few budgets are tried in turn.
            return torch.zeros_like(index, dtype=torch.bool)
        if threat_model.is_discrete:
            search = CountSearch(self.context, self.samples, self.outcome, self.distance)
            is_trusted = search.run(index, self.logits[index])
        elif self.context.verifier.objective.targeted:
            is_trusted = self._descend(index, None)
        else:
            targets, estimates = self._rank_targets(index)
            is_trusted = self._descend(index, targets[:, 0])
            settings = threat_model.descent_settings
            assert settings is not None
            max_estimate = settings.target_ratio * estimates[:, 0]
            for rank in range(1, targets.shape[1]):
                is_unbroken = self.distance[index].isinf() & self.samples.eps[index].isinf()
                is_near = (estimates[:, rank] <= max_estimate) | is_unbroken
                is_near &= self._can_descend(index)
                if not len(rows := find_indices(is_near & estimates[:, rank].isfinite())):
                    break
                self._descend(index[rows], targets[rows, rank])
        if spec.describe_defenses():
            return torch.zeros_like(is_trusted)
        is_trusted &= ~self._has_other_steering(index)
        return is_trusted & self.distance[index].minimum(self.samples.eps[index]).isfinite()

    def _has_other_steering(self, index: Tensor) -> Tensor:
        """Whether the cascade would follow a surrogate, or the logits before a post-processing."""
        state = SuiteState(
            self.context, replace(self.samples, clean_output=self.logits).select(index)
        )
        state.outcome.adversarial = self.outcome.adversarial[index]
        conditions = [each.condition for each in iterate_steerings(state) if each.prefix]
        return torch.stack([state.outcome.success, *conditions]).any(0)

    def shrink_with_cascade(self, index: Tensor) -> None:
        """Attacks just inside each sample's distance until the cascade fails there. The budget
        shrinks faster while the cascade keeps succeeding."""
        if not len(index):
            return
        context, outcome, cascade = self.context, self.outcome, STRATEGIES["cascade"]
        # A discrete search also comes here for every patch, and for samples beyond `max_eps`.
        threat_model, limit = context.codec.threat_model, self.samples.eps[index]
        is_routine = threat_model.is_discrete and (self.distance[index] > limit).all()
        if not (is_routine or isinstance(threat_model, PatchThreatModel)):
            context.notes[_CASCADE_NOTE] = None
        options = cascade.resolve_options(replace(context.options, method="cascade", steps=None))
        factor = torch.full_like(self.distance[index], _SHRINK_FACTOR)
        for _ in range(_MAX_CASCADE_COUNT):
            samples = self.samples.select(index)
            max_eps = samples.eps.minimum(context.codec.compute_max_distance(samples.images))
            samples.eps = context.codec.round_budget(max_eps.minimum(factor * self.distance[index]))
            is_broken = torch.zeros_like(factor, dtype=torch.bool)
            is_pending = context.can_afford(samples, 3 * context.verifier.passes_per_verdict)
            if len(rows := find_indices(is_pending & (samples.eps > 0))):
                attacked = cascade.run(
                    replace(context, options=options), samples.select(rows), True
                )
                outcome.add_work_(index[rows], attacked)
                is_broken[rows] = self._refine_successes(index[rows], attacked)
            nearest = context.codec.round_budget(_SHRINK_FACTOR * self.distance[index])
            rows = find_indices(is_broken | ((factor < _SHRINK_FACTOR) & (samples.eps < nearest)))
            factor = (factor**2).clamp_min(0.5).where(is_broken, _SHRINK_FACTOR)[rows]
            index = index[rows]
            if not len(index):
                break

    def _rank_targets(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The classes that may be nearest, and their linearized distances in ascending order."""
        samples, logits = self.samples.select(index), self.logits[index]
        labels = get_classes(samples.labels)
        targets = rank_other_classes(logits, labels, _FULL_TARGET_COUNT)
        guesses = torch.zeros_like(targets, dtype=torch.float64)
        if logits.shape[1] - 1 > _FULL_TARGET_COUNT:
            classes, distances = rank_by_distance(self.context, samples, logits, targets[:, :0])
            is_further = (classes[:, :, None] != targets[:, None]).all(2)
            count = min(_MAX_TARGET_COUNT, logits.shape[1] - 1)
            further = classes[is_further].view(len(classes), -1)
            targets = torch.cat([targets, further], 1)[:, :count]
            guesses = torch.empty_like(distances).scatter_(1, classes, distances).gather(1, targets)
        is_possible = logits.gather(1, targets).isfinite()
        estimates = torch.full_like(guesses, torch.inf)
        scale = estimates[:, 0].clone()  # The smallest quotient of an estimate and its guess.
        for rank in range(targets.shape[1]):
            is_far = guesses[:, rank] * scale > _GUESS_SLACK * estimates.amin(1)
            is_needed = is_possible[:, rank] & ~(is_far & (rank >= _FULL_TARGET_COUNT))
            if rank:  # Most of `max_queries` is for the descents.
                is_needed &= self.context.can_afford(samples, 8 * rank)
            if not len(rows := find_indices(is_needed)):
                break
            part = replace(samples, target_classes=targets[:, rank]).select(rows)
            point, work = run_descent(self.context, part, steps=1)
            self.outcome.add_work_(index[rows], work)
            estimates[rows, rank] = point.estimate
            scale[rows] = scale[rows].fmin(point.estimate / guesses[rows, rank])
        estimates, order = estimates.sort(dim=1, stable=True)
        return targets.gather(1, order), estimates

    def _can_descend(self, index: Tensor) -> Tensor:
        if self.context.verifier.queries is None:
            return torch.ones_like(index, dtype=torch.bool)
        pass_count = _LINE_SEARCH_VERDICT_COUNT * self.context.verifier.passes_per_verdict
        return self.context.can_afford(self.samples.select(index), pass_count)

    def _descend(
        self, index: Tensor, targets: Tensor | None, start: Tensor | None = None
    ) -> Tensor:
        """Runs one descent and confirms its point. Returns whether it can be trusted."""
        context, samples = self.context, self.samples.select(index)
        limit = self.distance[index].minimum(2 * samples.eps)
        samples = replace(samples, eps=limit, target_classes=targets, start=start)
        steps = context.options.steps or MinNormDescent.default_steps
        with context.verifier.reserve_verdicts(_LINE_SEARCH_VERDICT_COUNT):
            point, work = run_descent(context, samples, steps)
        self.outcome.add_work_(index, work)
        rows = find_indices(point.estimate < limit)
        attack_index = torch.full_like(rows, context.get_attack_index(DESCENT_NAME))
        self.line_search.run(index[rows], point.delta[rows], point.normal[rows], attack_index)
        return point.alignment >= _MIN_ALIGNMENT

    def _refine_successes(self, index: Tensor, attacked: Outcome) -> Tensor:
        """Takes and shrinks the successes of an attack. Returns where it was an improvement."""
        codec, outcome, images = self.context.codec, self.outcome, self.samples.images[index]
        distance = codec.compute_distance(attacked.adversarial, images)
        is_improved = attacked.success & (distance < self.distance[index])
        if not len(rows := find_indices(is_improved)):
            return is_improved
        outcome.take_points_(index, attacked, is_improved)
        index, attacked = index[rows], attacked.select(rows)
        assert attacked.verdict is not None
        assert attacked.attack_index is not None and outcome.attack_index is not None
        self.distance[index], outcome.attack_index[index] = distance[rows], attacked.attack_index
        if codec.threat_model.is_discrete:
            return is_improved
        delta = codec.decode(attacked.adversarial) - codec.decode(images[rows])
        rows = find_indices(self._can_descend(index))
        delta = delta[rows]
        self.line_search.run(
            index[rows], delta, torch.zeros_like(delta), attacked.attack_index[rows]
        )
        if self.context.spec.is_differentiable is False:
            return is_improved
        targets = None if self.context.verifier.objective.targeted else attacked.verdict.predictions
        if len(rows := find_indices(self._can_descend(index))):
            self._descend(index[rows], select_rows(targets, rows), outcome.adversarial[index[rows]])
        return is_improved
