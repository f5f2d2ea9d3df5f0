"""What the suites share: their options, and the best point of each sample across stages."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...core.objectives.classification import get_classes
from ...core.options import AttackOptions
from ...core.state import Samples
from ...methods import METHODS
from ..context import AttackContext
from ..outcome import Outcome
from ..stage import Stage
from ..strategy import Strategy

# On a randomized model the search ends only once this fraction of the passes is fooled, so that a
# success holds on other draws, and under a plurality vote too.
_SEARCH_QUORUM = 0.8
# More rows barely raise the throughput, and add passes for targets that a success would skip.
_MAX_REPEATED_ROW_COUNT = 256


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
        self,
        name: str,
        condition: Tensor | None = None,
        *,
        target_classes: Tensor | None = None,
        start: Tensor | None = None,
        step_size: Tensor | None = None,
        steering: AttackContext | None = None,
        expects_early_success: bool = False,
        **changes: Any,
    ) -> tuple[Tensor, Outcome | None]:
        """Runs one stage, with these `changes` to the options, on the survivors that meet
        `condition`. Returns their indices and the stage's outcome, if there are any."""
        context = self.context
        self.stage_count += 1  # Also when it is skipped, so that no sample affects another's seed.
        is_selected = self._select_survivors(condition, 0)
        index = context.find_rows(is_selected)
        if not len(index):
            return index, None
        if not METHODS[changes["method"]].supports_norm(context.options.threat_model_type):
            note = f"The stage {name!r} was left out: it does not support this norm."
            context.notes[note] = None
            return index[:0], None
        samples = replace(
            self.samples, target_classes=target_classes, start=start, step_size=step_size
        ).select(index)
        steering = steering or context
        result = self._run_stage(steering, samples, changes, expects_early_success)
        self._merge_(name, index, result, steering, is_selected[index])
        return index, result

    def attack_each_target(
        self,
        name: str,
        condition: Tensor,
        targets: Tensor,
        steering: AttackContext,
        **changes: Any,
    ) -> None:
        """`attack` toward each column of `targets` in turn, with the same results. Where few
        samples survive, several of their targets share one batch."""
        context, rank = self.context, 0
        can_repeat = steering.engines.is_splittable and self.verifier.queries is None
        while rank < targets.shape[1]:
            index = self.find_survivors(condition)
            row_count = min(steering.engines.chunk_size, _MAX_REPEATED_ROW_COUNT) * can_repeat
            group = targets[:, rank : rank + max(row_count // max(len(index), 1), 1)]
            copy_count, rank = group.shape[1], rank + group.shape[1]
            if copy_count == 1 or not len(index):
                for target in group.T:
                    self.attack(
                        name, condition, target_classes=target, steering=steering, **changes
                    )
                continue
            keys = [context.get_seed_key(self.stage_count + 1 + k) for k in range(copy_count)]
            self.stage_count += copy_count
            samples = self.samples.select(index.repeat(copy_count))
            samples.target_classes = group[index].T.flatten()
            samples.seed_key = index.new_tensor(keys).repeat_interleave(len(index))
            result = self._run_stage(steering, samples, changes)
            for start in range(0, len(samples), len(index)):
                part = result.select(slice(start, start + len(index)))
                self._merge_(name, index, part, steering, ~self.outcome.success[index])

    def _run_stage(
        self,
        steering: AttackContext,
        samples: Samples,
        changes: dict[str, Any],
        expects_early_success: bool = False,
    ) -> Outcome:
        if steering.has_own_scores:  # Its margin does not show whether a run has failed.
            samples.clean_verdict = None
        # On a randomized model any unlucky draw would end the search.
        early_stop = not self.verifier.is_randomized
        method_type = (changes := dict(changes)).pop("method_type", None)
        options = replace(self.context.options, early_stop=early_stop, **changes)
        arguments = self.stage_count, expects_early_success, _SEARCH_QUORUM, method_type
        return Stage(steering, options, samples, *arguments).run()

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
