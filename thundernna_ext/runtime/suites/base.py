"""What the suites share: their options, and the best point of each sample across stages."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ...core.batch import concatenate, find_indices
from ...core.objectives.classification import get_classes
from ...core.options import AttackOptions
from ...core.oracle import LossVariant
from ...core.state import Samples
from ...methods import METHODS
from ..context import AttackContext
from ..outcome import Outcome
from ..stage import Stage
from ..strategy import Strategy

# On a randomized model the search ends only once this fraction of the passes is fooled, so that a
# success holds on other draws, and under a plurality vote too.
_SEARCH_QUORUM = 0.8
# More rows barely raise the throughput, and add passes for runs that a success would skip.
_MAX_SHARED_ROW_COUNT = 256
_STAGE_SETTINGS = "expects_early_success", "method_type"

type RunResult = tuple[Tensor, Outcome] | None  # The rows that ran and their outcome, if any did.


class Run(NamedTuple):
    """One attack on each survivor that meets `condition`."""

    loss: str
    condition: Tensor | None = None
    target_classes: Tensor | None = None

    def get_loss_variant(self) -> LossVariant:
        return LossVariant(self.loss, self.target_classes is not None)


class SuiteState:
    """One pool on its way through a suite. Every decision uses a sample's own results only."""

    def __init__(self, context: AttackContext, samples: Samples) -> None:
        self.context, self.verifier = context, context.verifier
        if self.verifier.objective.is_classifier:
            samples = replace(samples, labels=get_classes(samples.labels))
        self.clean_output = self.verifier.compute_clean_output(samples)
        verdict = self.verifier.verify(samples.images, samples, self.clean_output, _SEARCH_QUORUM)
        self.samples = replace(samples, clean_verdict=verdict)
        self.is_clean_success = verdict.success.clone()
        rows = torch.arange(len(samples), device=samples.images.device)
        self.outcome = outcome = Outcome.create_unperturbed(samples, verdict.select(rows))
        outcome.attack_index = torch.full_like(outcome.forward_passes, -1)
        outcome.initial_margin = self.verifier.objective.score(
            self.clean_output, samples.labels, None, False
        ).margin
        outcome.best_margin = outcome.initial_margin.clone()
        self.stage_count = 0

    def find_survivors(self, condition: Tensor | None = None, pass_count: int = 0) -> Tensor:
        """The rows to run for the survivors that meet `condition` and can afford `pass_count`."""
        return self.context.find_rows(self._select_survivors(condition, pass_count))

    def _select_survivors(self, condition: Tensor | None, pass_count: int) -> Tensor:
        is_selected = ~self.outcome.success & (self.samples.eps > 0)
        is_selected = is_selected if condition is None else is_selected & condition
        return self.context.select_affordable(is_selected, self.samples, pass_count)

    def attack(
        self, name: str, condition: Tensor | None = None, *, loss: str, **settings: Any
    ) -> RunResult:
        """`attack_all` for one run without a target."""
        return self.attack_all(name, [Run(loss, condition)], **settings)[0]

    def attack_all(
        self,
        name: str,
        runs: Sequence[Run],
        *,
        steering: AttackContext | None = None,
        start: Tensor | None = None,
        step_size: Tensor | None = None,
        **changes: Any,
    ) -> list[RunResult]:
        """The results of `runs` in turn, with these `changes` to the options. Consecutive runs
        share one batch as long as their rows fit, so none may depend on another's progress."""
        steering, results = steering or self.context, list[RunResult]()
        samples = replace(self.samples, start=start, step_size=step_size)
        if steering.has_own_scores:  # Its margin does not show whether a run has failed.
            samples.clean_verdict = None
        threat_model_type = self.context.options.threat_model_type
        can_share = steering.engines.is_splittable and self.verifier.queries is None
        while pending := runs[len(results) :][: None if can_share else 1]:
            is_selected = torch.stack([self._select_survivors(run.condition, 0) for run in pending])
            row_counts = is_selected.sum(1).tolist()
            capacity = min(steering.engines.chunk_size, _MAX_SHARED_ROW_COUNT)
            count = max(bisect_right(list(accumulate(row_counts)), capacity), 1)
            indices = {
                k: self.context.find_rows(is_selected[k]) for k in range(count) if row_counts[k]
            }
            if indices and not METHODS[changes["method"]].supports_norm(threat_model_type):
                note = f"The stage {name!r} was left out: it does not support this norm."
                self.context.notes[note], indices = None, {}
            offset = len(results)
            results += [None] * count
            for k, part in self._run_together(steering, samples, pending, indices, changes).items():
                index = indices[k]
                if k != min(indices):  # In turn, it would have skipped an earlier run's successes.
                    rows = find_indices(~self.outcome.success[index])
                    index, part = index[rows], part.select(rows)
                self._merge_(name, index, part, steering, is_selected[k, index])
                results[offset + k] = index, part
            self.stage_count += count  # Also for skipped runs, so no sample affects another's seed.
        return results

    def _run_together(
        self,
        steering: AttackContext,
        samples: Samples,
        runs: Sequence[Run],
        indices: dict[int, Tensor],
        changes: dict[str, Any],
    ) -> dict[int, Outcome]:
        """One stage with a row for each run and sample. Keys are offsets into `runs`."""
        if not indices:
            return {}
        losses = tuple(dict.fromkeys(runs[offset].get_loss_variant() for offset in indices))
        variants, parts = losses if len(losses) > 1 else (), []
        for offset, index in indices.items():
            run, zeros = runs[offset], torch.zeros_like(index)
            part = replace(samples, target_classes=run.target_classes).select(index)
            part.seed_key = zeros + self.context.get_seed_key(self.stage_count + 1 + offset)
            if variants:
                part.loss_index = zeros + variants.index(run.get_loss_variant())
            if run.target_classes is None and any(loss.has_target for loss in losses):
                part.target_classes = zeros
            parts.append(part)
        changes = changes | {"loss": losses[0].name}
        settings = {key: changes.pop(key) for key in _STAGE_SETTINGS if key in changes}
        # On a randomized model any unlucky draw would end the search.
        options = replace(
            self.context.options, early_stop=not self.verifier.is_randomized, **changes
        )
        samples = concatenate(parts)
        outcome = Stage(
            steering, options, samples, quorum=_SEARCH_QUORUM, losses=variants, **settings
        ).run()
        ranges = pairwise(accumulate(map(len, parts), initial=0))
        return {k: outcome.select(slice(*rows)) for k, rows in zip(indices, ranges, strict=True)}

    def _merge_(
        self, name: str, index: Tensor, result: Outcome, steering: AttackContext, can_update: Tensor
    ) -> None:
        """Only the rows of `index` with `can_update` may take a better point."""
        outcome = self.outcome
        outcome.add_work_(index, result)
        is_better = result.success.clone()
        if not steering.has_own_scores:
            is_better |= result.best_margin > outcome.best_margin[index]
        outcome.take_points_(index, result, is_better & can_update)
        self._name_successes_(name)

    def _name_successes_(self, name: str) -> None:
        indices = self.outcome.attack_index
        assert indices is not None
        is_new = self.outcome.success & ~self.is_clean_success & (indices < 0)
        indices.masked_fill_(is_new, self.context.get_attack_index(name))

    def finish(self) -> Outcome:
        """Verifies each survivor's best point. On a randomized model it verifies the successes
        again too, since the passes that selected them were not fresh."""
        context, outcome, verifier = self.context, self.outcome, self.verifier
        is_pending = ~self.is_clean_success if verifier.is_randomized else ~outcome.success
        if len(index := context.find_rows(is_pending)):
            assert outcome.verdict is not None and outcome.attack_index is not None
            outcome.verdict.assign_(
                index, verifier.verify(outcome.adversarial[index], self.samples.select(index))
            )
            outcome.forward_passes[index] += verifier.passes_per_verdict
            outcome.attack_index.masked_fill_(~outcome.success, -1)
        self._name_successes_("eot" if verifier.is_randomized else "verification")
        return outcome


class Suite(Strategy):
    # Options that the suite sets for each stage, with their defaults.
    fixed_options: ClassVar[dict[str, Any]] = {
        "step_size": None,
        "random_start": None,
    }

    def resolve_options(self, options: AttackOptions) -> AttackOptions:
        if options.objective_type.ranks_by_loss:
            raise ValueError(
                f"method={options.method!r} stops at a sample's first success, but task="
                f'{options.task!r} seeks the highest loss: use method="apgd"'
            )
        defaults = {"loss": options.objective_type.default_loss, **self.fixed_options}
        for name, default in defaults.items():
            value = getattr(options, name)
            if value is not default and not (isinstance(value, str | int) and value == default):
                raise ValueError(
                    f"method={options.method!r} chooses its own {name}; name a method such as "
                    '"apgd" to set it'
                )
        return options

    def run(self, context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
        state = SuiteState(context, samples)
        self.run_stages(state)
        return state.finish()

    @abstractmethod
    def run_stages(self, state: SuiteState) -> None: ...
