"""The cascade's attacks on one gradient.

Progress is a ratio: the margin that remains over the margin that has been gained. A sample whose
ratio is far above zero after short attacks is rarely broken by a long one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._native.private_api import pytree
from ...core.objectives.classification import ClassificationObjective
from ...methods.sparse_ascent import ValueBisection
from ..targets import rank_by_distance
from .base import Run, SuiteState
from .steering import Steering

SCREEN_STEPS, _SCREEN_TARGET_COUNT = 10, 3
# Targets are the most probable classes, and then the nearest ones.
PROBABLE_TARGET_COUNT, PROBE_TARGET_COUNT, _CLOSE_PROBE_TARGET_COUNT = 9, 15, 30
_PROBE_STEPS = 2
SHORT_STEPS, LONG_STEPS = 30, 100
# A stage runs on the samples, or the targets, whose ratio is under its threshold.
_PROBE_RATIO, _SHORT_RATIO, _LONG_RATIO, _RESTART_RATIO = 1.0, 0.3, 0.06, 0.02
_SHORT_TARGET_COUNT = 3
# Sparse perturbations have many local optima, so more samples get more random starts.
_SPARSE_FACTOR, _SPARSE_REPEAT_COUNT = 3, 3
_NOISY_STEPS = 40
_POLISH_STEPS, _POLISH_STEP_SIZE = 20, 0.25  # In units of eps.
ONE_STEP_NAME = "one step"


def compute_ratio(best: Tensor, initial: Tensor) -> Tensor:
    """The remaining margin over the margin gained; infinite without a gain."""
    return (-best / (best - initial).clamp_min(0)).nan_to_num(torch.inf, torch.inf)


class Attempt(NamedTuple):
    """One run on the survivors that meet `condition`."""

    condition: Tensor | None = None
    rank: Tensor | int | None = None  # Of each sample's target; None attacks without one.
    loss: str | None = None  # By default, the suite's loss with or without a target.


class GradientStages:
    """Margins are those of the steering's own output. If the objective ranks no targets, there is
    one target: the objective itself."""

    def __init__(self, state: SuiteState, steering: Steering) -> None:
        self.state, self.steering, self.options = state, steering, state.context.options
        objective, labels = state.verifier.objective, state.samples.labels
        self.scores, self.initial_margin = state.clean_output, state.outcome.initial_margin
        self.points = state.outcome.adversarial  # The best of each sample.
        if steering.context.has_own_scores:
            self.scores, self.points = self._compute_scores(), state.samples.images.clone()
            self.initial_margin = objective.score(self.scores, labels, None, False).margin
        self.best_margin, self.losses = self.initial_margin.clone(), objective.get_suite_losses()
        self.targets: Tensor | None = None  # [N, T]
        self.initial_gaps = self.initial_margin[:, None]
        if not objective.targeted and (
            ranking := objective.rank_targets(self.scores, labels, _CLOSE_PROBE_TARGET_COUNT)
        ):
            self.initial_gaps, self.targets = ranking
        self.best_gaps = self.initial_gaps.clone()  # The target's logit minus the label's.

    def _compute_scores(self) -> Tensor:
        """The steering's clean output for the survivors, and zeros for the other samples."""
        index = self.state.find_survivors(self.steering.condition)
        if not len(index):
            return self.state.clean_output
        samples = self.state.samples.select(index)
        scores = self.steering.context.compute_scores(samples.images, samples)

        def scatter_rows(rows: Tensor) -> Tensor:
            return rows.new_zeros(len(self.points), *rows.shape[1:]).index_copy(0, index, rows)

        return pytree.tree_map_only(Tensor, scatter_rows, scores)

    def get_ratio(self) -> Tensor:
        """Each sample's smallest ratio."""
        overall = compute_ratio(self.best_margin, self.initial_margin)
        return overall.minimum(self._get_target_ratios().amin(1))

    def run_screen(self) -> None:
        """From the clean input toward the most probable classes, then from random starts with
        large steps on other losses."""
        first, *others = (Attempt(rank=rank) for rank in self.list_ranks(0, _SCREEN_TARGET_COUNT))
        self.attack("screen", "cosine_pgd", SCREEN_STEPS, [first], expects_early_success=True)
        self.attack("screen", "cosine_pgd", SCREEN_STEPS, others)
        attempts = [Attempt()]
        if self.targets is not None:
            closest = self._get_target_ratios().argmin(1)
            attempts.append(Attempt(None, closest, self.losses.alternative))
        self.attack("screen", "apgd", SCREEN_STEPS, attempts)

    def run_probes(self) -> None:
        """Two steps toward each less probable class, and the screen's ten where they get far."""
        self.rank_remaining_targets()
        is_close, ranks = self.get_ratio() < _SHORT_RATIO, self.list_ranks(_SCREEN_TARGET_COUNT)
        probes = [Attempt(None if rank < PROBE_TARGET_COUNT else is_close, rank) for rank in ranks]
        self.attack("screen", "cosine_pgd", _PROBE_STEPS, probes)
        is_promising = self._get_target_ratios() < _PROBE_RATIO
        attempts = [Attempt(is_promising[:, rank], rank) for rank in ranks]
        self.attack("screen", "cosine_pgd", SCREEN_STEPS, attempts)

    def run_unpromising_targets(self, condition: Tensor) -> None:
        """The screen's ten steps where two did not get far, as they may not on a rough gradient."""
        condition = condition & (self.get_ratio() < _PROBE_RATIO)
        is_skipped = condition[:, None] & (self._get_target_ratios() >= _PROBE_RATIO)
        ranks = self.list_ranks(_SCREEN_TARGET_COUNT, PROBE_TARGET_COUNT)
        attempts = [Attempt(is_skipped[:, rank], rank) for rank in ranks]
        self.attack("screen", "cosine_pgd", SCREEN_STEPS, attempts)

    def list_ranks(self, start: int, stop: int | None = None) -> range:
        return range(self.initial_gaps.shape[1])[start:stop]

    def rank_remaining_targets(self) -> None:
        """Replaces the less probable targets by the classes that are estimated to be nearest."""
        start = PROBABLE_TARGET_COUNT
        state, targets, objective = self.state, self.targets, self.state.verifier.objective
        if targets is None or targets.shape[1] <= PROBE_TARGET_COUNT:
            return
        if not isinstance(objective, ClassificationObjective):
            return
        if not len(index := state.find_survivors(self.steering.condition)):
            return
        samples, scores = state.samples.select(index), self.scores[index]
        nearest = rank_by_distance(self.steering.context, samples, scores, targets[index, :start])
        targets[index, start:] = nearest[0][:, : targets.shape[1] - start]
        gaps = objective.compute_gaps(scores, samples.labels, targets[index, start:])
        self.best_gaps[index, start:] = self.initial_gaps[index, start:] = gaps

    def run_escalation(self, factor: float, condition: Tensor | None = None) -> None:
        """APGD with growing budgets. `factor` multiplies the thresholds."""
        is_randomized = self.state.verifier.is_randomized
        steps, repeat_count = (
            self.options.steps or (SHORT_STEPS if is_randomized else LONG_STEPS),
            1,
        )
        if self.options.threat_model_type.is_sparse:
            factor, repeat_count = factor * _SPARSE_FACTOR, _SPARSE_REPEAT_COUNT
        factors = torch.full_like(self.best_margin, factor)
        factors = factors if condition is None else factors.where(condition, torch.nan)
        for _ in range(repeat_count):
            attempts = self._select_best_targets(factors * _SHORT_RATIO, _SHORT_TARGET_COUNT)
            self.attack("apgd", "apgd", min(steps, SHORT_STEPS), attempts)
            untargeted = Attempt(self.get_ratio() < factors * _LONG_RATIO)
            attempts = self._select_best_targets(factors * _LONG_RATIO, 2)
            self.attack("apgd", "apgd", steps, [untargeted, *attempts])
            is_near = self.get_ratio() < factors * _RESTART_RATIO
            attempts = [Attempt(is_near, None, loss) for loss in self.losses.restarts]
            self.attack("restart", "apgd", steps, attempts)
        self.run_polish("restart", self.get_ratio() < factors * _LONG_RATIO, self.points)

    def run_one_step(self) -> None:
        """It finds nothing more unless iterating on the gradient misleads."""
        self.attack(ONE_STEP_NAME, "fgsm", 1)

    def run_value_bisection(self) -> None:
        """Under L0, where every other stage favors the bounds."""
        self.attack("screen", "pgd", SCREEN_STEPS, method_type=ValueBisection)

    def run_noise_tolerant(self) -> None:
        """Many small steps on every survivor, since noise blurs both gradients and ratios."""
        step_size = self.state.samples.eps * _POLISH_STEP_SIZE
        steps = min(self.options.steps or _NOISY_STEPS, _NOISY_STEPS)
        self.attack("eot", "cosine_pgd", steps, step_size=step_size)

    def run_polish(self, name: str, condition: Tensor, start: Tensor) -> None:
        """Small steps from a good point. After a black-box run they break more samples than ten
        times as many further queries do, since that point lies where the gradient is of use."""
        attempts = [Attempt(condition, None, self.losses.search)]
        step_size = self.state.samples.eps * _POLISH_STEP_SIZE
        self.attack(name, "cosine_pgd", _POLISH_STEPS, attempts, start=start, step_size=step_size)

    def attack(
        self,
        name: str,
        method: str,
        steps: int,
        attempts: Sequence[Attempt] = (Attempt(),),
        **settings: Any,
    ) -> None:
        """Runs `attempts`, which may share a batch, and records their progress."""
        steering, runs = self.steering, list(map(self._create_run, attempts))
        steps *= self.options.threat_model_type.step_multiple if steps > 1 else 1
        results = self.state.attack_all(
            steering.prefix + name, runs, steering=steering.context,
            method=method, steps=steps, random_start=method == "apgd", **settings,
        )  # fmt: skip
        for (_, rank, _), run, result in zip(attempts, runs, results, strict=True):
            if result is None:
                continue
            index, outcome = result
            if steering.context.has_own_scores:
                is_better = outcome.best_margin > self.best_margin[index]
                self.points[index[is_better]] = outcome.adversarial[is_better]
            self.best_margin[index] = self.best_margin[index].fmax(outcome.best_margin)
            if rank is not None and (self.targets is None or run.loss == self.losses.targeted):
                gaps = outcome.best_margin if self.targets is None else outcome.best_loss
                cells = index, rank if isinstance(rank, int) else rank[index]
                self.best_gaps[cells] = self.best_gaps[cells].fmax(gaps)

    def _create_run(self, attempt: Attempt) -> Run:
        (condition, rank, loss), targets = attempt, self.targets
        condition = self.steering.condition & (True if condition is None else condition)
        if rank is None or targets is None:
            return Run(loss or self.losses.ascent, condition)
        column = targets[:, rank] if isinstance(rank, int) else targets.gather(1, rank[:, None])
        return Run(loss or self.losses.targeted, condition, column.flatten())

    def _get_target_ratios(self) -> Tensor:
        return compute_ratio(self.best_gaps, self.initial_gaps)

    def _select_best_targets(self, threshold: Tensor, count: int) -> list[Attempt]:
        ratios, ranks = self._get_target_ratios().sort(dim=1, stable=True)
        return [Attempt(ratios[:, k] < threshold, ranks[:, k]) for k in self.list_ranks(0, count)]
