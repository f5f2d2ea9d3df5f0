"""The fewest values or pixels that fool a model, from its gradient."""

from dataclasses import replace

import torch
from torch import Tensor

from ...core.batch import find_indices
from ...core.objectives.classification import get_classes, rank_other_classes
from ...core.state import Samples
from ...methods.decision import NearestPoint
from ...methods.sparse_ascent import MinCountDescent
from ..context import AttackContext
from ..outcome import Outcome
from ..stage import Stage
from ..suites.base import SuiteState
from ..suites.cascade import find_unreliable_gradients

_TARGET_COUNT = 9
_FIRST_STEPS, _SCREEN_STEPS, _DEFAULT_STEPS = 30, 8, 60
# After the screen, the targets with the smallest ratios under this one get a full descent each.
_MAX_RATIO, _LONG_RUN_COUNT = 0.5, 3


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
        self._descend(index, None, _FIRST_STEPS + (self.samples.images[0].numel() > 1e4) * steps)
        if objective.targeted:
            self._descend(index, None, steps)
        else:
            labels = get_classes(self.samples.labels[index])
            targets = rank_other_classes(logits, labels, _TARGET_COUNT)
            initial = logits.gather(1, targets) - logits.gather(1, labels[:, None])
            gaps = torch.stack([self._descend(index, each, _SCREEN_STEPS) for each in targets.T], 1)
            ratios, ranks = (-gaps / (gaps - initial).clamp_min(0)).sort(dim=1, stable=True)
            for column in range(min(_LONG_RUN_COUNT, targets.shape[1])):
                rows = find_indices((ratios[:, column] < _MAX_RATIO) | (column == 0))
                self._descend(index[rows], targets[rows, ranks[rows, column]], steps)
        return self._test_gradients(index)

    def _select_open(self, index: Tensor) -> Samples:
        """With the largest budget that would be an improvement."""
        samples = self.samples.select(index)
        limit = samples.eps.minimum(self.context.codec.compute_max_distance(samples.images))
        return replace(samples, eps=limit.minimum(self.distance[index] - 1))

    def _descend(self, index: Tensor, targets: Tensor | None, steps: int) -> Tensor:
        """Runs one descent and verifies its point. Returns each sample's highest loss."""
        context, outcome, verifier = self.context, self.outcome, self.context.verifier
        samples = replace(self._select_open(index), target_classes=targets)
        losses, self.run_count = torch.full_like(samples.eps, -torch.inf), self.run_count + 1
        is_open = context.select_affordable(samples.eps > 0, samples, verifier.passes_per_verdict)
        if not len(rows := find_indices(is_open)):
            return losses
        index, samples = index[rows], samples.select(rows)
        options = replace(context.options, steps=steps, random_start=False)
        with verifier.reserve_verdicts(1):
            work = Stage(
                context, options, samples, self.run_count, method_type=MinCountDescent
            ).run()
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
        """One value under its distance a sample is near the boundary, so the gradient's gain is
        about its whole margin. Queries that gain a large part of that show an unreliable one."""
        state = SuiteState(self.context, self._select_open(index))
        state.outcome.best_margin = torch.zeros_like(state.outcome.initial_margin)
        is_unreliable = find_unreliable_gradients(state)[0] | state.outcome.success
        self._take_successes_(index, state.outcome, "square")
        return ~is_unreliable & self.distance[index].minimum(self.samples.eps[index]).isfinite()
