"""The verdicts of one batch at every budget, and the order in which the budgets are attacked."""

from dataclasses import replace

import torch
from torch import Tensor

from ..api import Attack, Result
from ..core.batch import concatenate, find_indices, select_rows
from ..models.session import QueryBudgetError
from ..runtime.audit import FollowUp
from ..runtime.call import run_attack
from ..runtime.inputs import BatchArguments
from ..runtime.strategy import Strategy
from .batches import Batch
from .samples import SampleResults, Verdict


class CurveSearch:
    """Updates `results` in place. A correct sample is `MASKED` until an attack shows otherwise.

    If `is_monotonic`, a success holds at every larger budget and a failure at every smaller one.
    """

    def __init__(
        self,
        batch: Batch,
        results: SampleResults,
        budgets: tuple[float, ...],
        is_monotonic: bool,
    ) -> None:
        self.batch, self.results, self.is_monotonic = batch, results, is_monotonic
        self.is_independent = results.is_independent
        self.budgets = torch.tensor(budgets, dtype=torch.float64)
        self.first_index = int(budgets[0] == 0)  # Of the first positive budget.
        if self.first_index:
            results.verdicts[results.verdicts[:, 0] == Verdict.MASKED, 0] = Verdict.ROBUST

    def attack_each_budget(self, attack: Attack, target: int | None) -> None:
        """Attack the correct samples, or all of which `target` is neither the label nor the clean
        prediction. A correct sample is fooled by any wrong prediction, even if not `target`."""
        results = self.results
        rows = find_indices(results.distance > 0)
        if target is not None:
            is_label, is_prediction = results.labels == target, results.clean_predictions == target
            results.verdicts[is_label & is_prediction] = Verdict.ROBUST
            rows = find_indices(~is_label & ~is_prediction)
        if len(rows):
            for index in range(self.first_index, len(self.budgets)):
                self._attack_at(attack, rows, index, target)

    def bisect_budgets(self, screen: Attack) -> None:
        """Find the smallest budget at which a cheap attack succeeds. Its failures prove nothing."""
        low = torch.full((len(self.batch),), self.first_index)
        while len(rows := find_indices(low < (high := self._count_unbroken_budgets()))):
            rows = self._group_rows(rows, (low + high) // 2)[0]
            middle = (low[rows] + high[rows]) // 2
            result = self._run_attack(screen, rows, middle)
            self.record_result(result, rows, middle, is_conclusive=False)
            low[rows] = torch.where(result.success.cpu(), low[rows], middle + 1)

    def descend_budgets(
        self, attack: Attack, condition: Tensor | bool = True, strategy: Strategy | None = None
    ) -> None:
        """Attack from each sample's largest unbroken budget down to its first conclusive failure.

        A failure costs far more than a success, and each sample has only one.
        """
        indices = self._count_unbroken_budgets() - 1
        while True:
            verdicts = self.results.verdicts.gather(1, indices.clamp_min(0)[:, None])[:, 0]
            is_pending = (indices >= 0) & (verdicts == Verdict.MASKED) & condition
            if not len(rows := find_indices(is_pending & self._can_afford(attack))):
                return
            for group in self._group_rows(rows, indices):
                result = self._run_attack(attack, group, indices[group], strategy=strategy)
                self.record_result(result, group, indices[group])
            indices = torch.minimum(indices, self._count_unbroken_budgets()) - 1

    def strengthen_errors(self, attack: Attack) -> None:
        """A randomized model may misclassify a clean input in barely most of its passes. Attack
        those too, so that every returned example holds on a recount."""
        is_wrong = self.results.verdicts[:, 0] == Verdict.WRONG
        rows = find_indices(is_wrong & self._can_afford(attack))
        if len(rows) and self.first_index < len(self.budgets):
            indices = torch.full_like(rows, self.first_index)
            self.record_result(self._run_attack(attack, rows, indices), rows, indices)

    def attack_survivors(
        self, attack: Attack, follow_up: FollowUp, condition: Tensor, target: int | None
    ) -> tuple[Tensor, Tensor]:
        """Attack each at its largest unbroken budget, and those that fall at the smaller ones.
        Return the rows that could be attacked, and those that fell."""
        rows = find_indices(condition & self._can_afford(attack))
        if not len(rows):
            return rows, rows
        indices = (self._count_unbroken_budgets() - 1).clamp_min(0)
        groups = self._group_rows(rows, indices)
        return concatenate(
            [self._attack_group(attack, follow_up, each, indices[each], target) for each in groups]
        )

    def _group_rows(self, rows: Tensor, indices: Tensor) -> list[Tensor]:
        """If the model mixes samples, one's larger budget would add to another's smaller one."""
        if self.is_independent:
            return [rows]
        return [rows[indices[rows] == index] for index in indices[rows].unique()]

    def _attack_group(
        self, attack: Attack, follow_up: FollowUp, rows: Tensor, indices: Tensor, target: int | None
    ) -> tuple[Tensor, Tensor]:
        results = self.results
        result = self._run_attack(attack, rows, indices, target, follow_up.strategy)
        success = result.success.cpu()
        if success.any() and follow_up.continuation is not None:
            fooled, indices = rows[success], indices[success]
            is_reopened = torch.zeros_like(results.verdicts, dtype=torch.bool)
            is_reopened[fooled] = torch.arange(len(self.budgets)) <= indices[:, None]
            is_reopened[:, : self.first_index] = False
            results.verdicts[is_reopened & (results.verdicts != Verdict.WRONG)] = Verdict.MASKED
            successes = _select_result(result, find_indices(success))
            self._record_at(attack, successes, fooled, indices, target)
            if target is None:
                self.descend_budgets(attack, is_reopened.any(1), follow_up.continuation)
        return rows[success | ~result.masked.cpu()], rows[success]

    def minimize_pixel_accuracy(self, attack: Attack) -> None:
        """Attack every sample at every budget: pixel accuracy falls even after a success."""
        results, rows = self.results, torch.arange(len(self.batch))
        for index in range(self.first_index, len(self.budgets)):
            result = self._attack_at(attack, rows, index, None)
            predictions = result.predictions.cpu()
            if predictions.shape != results.labels.shape:
                logits = attack.logits(result.adversarial, self.batch.model_kwargs)
                objective = attack.options.create_objective(False)
                predictions = objective.predict_like(logits, results.labels).cpu()
            if self.is_monotonic:
                previous = results.predictions[:, index - 1] if index else results.clean_predictions
                new_count, old_count = (
                    (each == results.labels).flatten(1).sum(1) for each in (predictions, previous)
                )
                predictions[old_count < new_count] = previous[old_count < new_count]
            results.predictions[:, index] = predictions

    def minimize_detections(self, attack: Attack) -> None:
        """Attack every image at every budget: a false detection lowers AP in any image."""
        rows, verdicts = torch.arange(len(self.batch)), self.results.verdicts
        for index in range(self.first_index, len(self.budgets)):
            result = self._attack_at(attack, rows, index, None)
            self.results.predictions[:, index], is_masked = result.predictions, result.masked.cpu()
            # Detections under the score threshold count toward AP, so a success can be masked too.
            verdicts[is_masked[:, None] & (verdicts == Verdict.WRONG)] = Verdict.FOOLED
            verdicts[is_masked, index] = Verdict.MASKED

    def _count_unbroken_budgets(self) -> Tensor:
        return (self.results.verdicts >= Verdict.MASKED).sum(1)

    def _can_afford(self, attack: Attack) -> Tensor:
        """Whether `max_queries` leaves each sample enough passes for another attack."""
        limit = (attack.options.max_queries or torch.inf) - attack.model.min_query_count
        is_affordable = self.results.forward_passes <= limit
        return is_affordable if self.is_independent else is_affordable & is_affordable.all()

    def _attack_at(self, attack: Attack, rows: Tensor, index: int, target: int | None) -> Result:
        """Attack at one of several independent budgets, which share `max_queries` evenly."""
        reserved, indices = 0, torch.full_like(rows, index)
        if max_queries := attack.options.max_queries:
            available = max_queries - int(self.results.forward_passes.max())
            share = available // (len(self.budgets) - index)
            if share < attack.model.min_query_count:
                raise QueryBudgetError
            reserved = available - share
        result = self._run_attack(attack, rows, indices, target, reserved_passes=reserved)
        self._record_at(attack, result, rows, indices, target)
        return result

    def _run_attack(
        self,
        attack: Attack,
        rows: Tensor,
        budget_indices: Tensor,
        target: int | None = None,
        strategy: Strategy | None = None,
        reserved_passes: int = 0,
    ) -> Result:
        """Attack each of `rows` at its own budget."""
        batch, results, eps = self.batch, self.results, self.budgets[budget_indices]
        selected = rows if self.is_independent else torch.arange(len(batch))
        if not self.is_independent:  # The other samples stay in the batch, unperturbed.
            eps = eps.new_zeros(len(batch)).index_copy(0, rows, eps)
        images = batch.images if len(selected) == len(batch) else batch.images[selected]
        spent = results.forward_passes + reserved_passes
        known = select_rows(
            (batch.indices, batch.model_kwargs, batch.clean_output, spent), selected
        )
        arguments = BatchArguments(results.labels[selected], eps, target, None, *known)
        call = run_attack(attack.model, attack.options, images, arguments, True, strategy=strategy)
        result = Result.from_call(call)
        self.add_work(result, selected)
        return _select_result(result, rows) if len(selected) > len(rows) else result

    def _record_at(
        self, attack: Attack, result: Result, rows: Tensor, indices: Tensor, target: int | None
    ) -> None:
        if target is not None:
            self.results.predictions[rows, indices] = predictions = result.predictions.cpu()
            names = (attack.options.method,) * len(rows)
            result = replace(
                result, success=predictions != self.results.labels[rows], attacks=names
            )
        self.record_result(result, rows, indices)

    def add_work(self, result: Result, rows: Tensor) -> None:
        results = self.results
        results.gradient_passes.index_add_(0, rows, result.gradient_passes.cpu())
        results.forward_passes.index_add_(0, rows, result.forward_passes.cpu())
        results.notes = tuple(dict.fromkeys(results.notes + result.notes))

    def record_result(
        self, result: Result, rows: Tensor, budget_indices: Tensor, is_conclusive: bool = True
    ) -> None:
        results, verdicts = self.results, self.results.verdicts[rows]
        success, distance = result.success.cpu(), result.distance.cpu().double()
        offsets = torch.arange(len(self.budgets)) - budget_indices[:, None]
        is_above = is_below = offsets == 0
        if self.is_monotonic:
            is_within = (self.budgets >= distance[:, None]) & self.is_independent
            is_above, is_below = (offsets >= 0) | is_within, offsets <= 0
            is_above[:, : self.first_index] = False
        # A stored example is replaced only by a success at a smaller budget.
        is_kept = (verdicts == Verdict.FOOLED) & (~success[:, None] | (offsets <= 0))
        is_replaced = ~is_kept.any(1)
        if results.adversarial.numel():  # Otherwise the caller has no use for them.
            results.adversarial[rows[is_replaced]] = result.adversarial[is_replaced]
        is_improved = is_replaced & success & (verdicts[:, 0] != Verdict.WRONG)
        results.distance[rows[is_improved]] = distance[is_improved]
        for index, row in zip(
            find_indices(is_improved).tolist(), rows[is_improved].tolist(), strict=True
        ):
            results.attacks[row] = result.attacks[index]
        if is_conclusive:
            has_survived = (~success & ~result.masked.cpu())[:, None] & is_below
            verdicts[has_survived & (verdicts == Verdict.MASKED)] = Verdict.ROBUST
        is_fooled = success[:, None] & is_above & (verdicts >= Verdict.MASKED)
        verdicts[is_fooled] = Verdict.FOOLED
        results.verdicts[rows] = verdicts
        predictions = result.predictions
        if (
            isinstance(predictions, Tensor)
            and predictions.shape[1:] == results.predictions.shape[2:]
        ):
            indices, columns = is_fooled.nonzero().unbind(1)
            results.predictions[rows[indices], columns] = predictions.cpu()[indices]


def _select_result(result: Result, rows: Tensor) -> Result:
    attacks = tuple(result.attacks[row] for row in rows.tolist())
    return Result(**select_rows(vars(result), rows) | {"attacks": attacks})
