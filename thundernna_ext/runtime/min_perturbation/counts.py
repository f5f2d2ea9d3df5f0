"""The fewest values or pixels that fool a model, from its gradient."""

from dataclasses import replace

import torch
from torch import Tensor

from ...core.batch import find_indices
from ...core.objectives.classification import get_classes, rank_other_classes
from ...core.state import Samples
from ...methods.decision import NearestPoint
from ...methods.sparse_ascent import CountDescent, GrowingCountDescent, ShrinkingCountDescent
from ..context import AttackContext
from ..outcome import Outcome
from ..stage import Stage
from ..suites.base import SuiteState
from ..suites.queries import run_square

_TARGET_COUNT = 9
_FIRST_STEPS, _SCREEN_STEPS, _DEFAULT_STEPS = 30, 8, 60
# After the screen, the targets with the smallest ratios under this one get a full descent each.
_MAX_RATIO, _LONG_RUN_COUNT = 0.5, 3
# Random searches then test the gradient: the queries, their budget as a fraction of the distance,
# the smallest distance for which they run, and the largest fraction of the clean margin that the
# search before may have left.
_QUERY_STAGES = (200, 1.0, 2, torch.inf), (1000, 0.8, 2, 0.5), (2000, 0.8, 8, 0.25)
_MIN_SAVING = 2  # A gradient is unreliable if they lower the distance by this much.


class CountSearch:
    """Updates `outcome` and `distance`, which cover the pool `samples`, in place."""

    def __init__(
        self, context: AttackContext, samples: Samples, outcome: Outcome, distance: Tensor
    ) -> None:
        self.context, self.samples = context, samples
        self.outcome, self.distance, self.run_count = outcome, distance, 0

    def run(self, index: Tensor, logits: Tensor) -> Tensor:
        """Returns whether the gradient of each sample at `index` can be trusted."""
        context, objective = self.context, self.context.verifier.objective
        steps = context.options.steps or _DEFAULT_STEPS
        self._descend(index, None, _FIRST_STEPS, GrowingCountDescent)
        if objective.targeted:
            self._descend(index, None, steps, ShrinkingCountDescent)
        else:
            labels = get_classes(self.samples.labels[index])
            targets = rank_other_classes(logits, labels, _TARGET_COUNT)
            initial = logits.gather(1, targets) - logits.gather(1, labels[:, None])
            gaps = torch.stack([self._descend(index, each, _SCREEN_STEPS) for each in targets.T], 1)
            ratios, ranks = (-gaps / (gaps - initial).clamp_min(0)).sort(dim=1, stable=True)
            for column in range(min(_LONG_RUN_COUNT, targets.shape[1])):
                rows = find_indices((ratios[:, column] < _MAX_RATIO) | (column == 0))
                self._descend(
                    index[rows], targets[rows, ranks[rows, column]], steps, ShrinkingCountDescent
                )
        return self._test_gradients(index)

    def _select_improvable(self, index: Tensor) -> Samples:
        """With the largest budget that would be an improvement."""
        samples = self.samples.select(index)
        limit = samples.eps.minimum(self.context.codec.compute_max_distance(samples.images))
        return replace(samples, eps=limit.minimum(self.distance[index] - 1))

    def _descend(
        self,
        index: Tensor,
        targets: Tensor | None,
        steps: int,
        method: type[CountDescent] = CountDescent,
    ) -> Tensor:
        """Runs one descent and verifies its point. Returns each sample's highest loss."""
        context, outcome, verifier = self.context, self.outcome, self.context.verifier
        samples = replace(self._select_improvable(index), target_classes=targets)
        losses, self.run_count = torch.full_like(samples.eps, -torch.inf), self.run_count + 1
        is_affordable = context.select_affordable(
            samples.eps > 0, samples, verifier.passes_per_verdict
        )
        if not len(rows := find_indices(is_affordable)):
            return losses
        index, samples = index[rows], samples.select(rows)
        options = replace(context.options, steps=steps, random_start=False)
        with verifier.reserve_verdicts(1):
            work = Stage(context, options, samples, self.run_count, method_type=method).run()
        outcome.add_work_(index, work)
        losses[rows] = work.best_loss
        nearest: NearestPoint = work.method_result
        if len(rows := find_indices(nearest.distance.isfinite())):
            samples, index = samples.select(rows), index[rows]
            origin = context.codec.decode(samples.images)
            found = Outcome.create_unperturbed(samples, None)
            found.adversarial = context.codec.encode(nearest.x[rows], origin, samples)
            context.verify_outcome_(samples, found)
            self._take_successes_(index, found, "min_norm")
        return losses

    def _take_successes_(self, index: Tensor, found: Outcome, name: str) -> None:
        outcome, is_success = self.outcome, found.success
        outcome.add_work_(index, found)
        outcome.take_points_(index, found, is_success)
        index, images = index[is_success], found.adversarial[is_success]
        self.distance[index] = self.context.codec.compute_distance(
            images, self.samples.images[index]
        )
        assert outcome.attack_index is not None
        outcome.attack_index[index] = self.context.get_attack_index(name)

    def _test_gradients(self, index: Tensor) -> Tensor:
        """A sample that its gradient has not fooled is never trusted."""
        distance = self.distance[index]
        remaining = torch.zeros_like(distance)
        for stage, (query_count, fraction, min_distance, limit) in enumerate(_QUERY_STAGES):
            samples = self._select_improvable(index)
            samples.eps = samples.eps.minimum((fraction * self.distance[index]).floor())
            state = SuiteState(self.context, samples)
            state.stage_count = self.run_count + stage
            run = run_square(
                state,
                (remaining < limit) & (distance >= min_distance) & distance.isfinite(),
                query_count,
            )
            remaining = run.margin / state.outcome.initial_margin
            self._take_successes_(index, state.outcome, "square")
        return distance.isfinite() & (self.distance[index] > distance - _MIN_SAVING)
