"""The verdicts of one batch at every budget, and the order in which the budgets are attacked."""

from dataclasses import replace

import torch
from torch import Tensor

from ..api import Attack, Result
from ..core.batch import find_indices, select_rows
from ..runtime.call import run_attack
from ..runtime.inputs import BatchArguments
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
        is_independent: bool,
    ) -> None:
        self.batch, self.results, self.is_monotonic = batch, results, is_monotonic
        self.is_independent = is_independent
        self.budgets = torch.tensor(budgets, dtype=torch.float64)
        self.first_index = int(budgets[0] == 0)  # Of the first positive budget.
        if self.first_index:
            results.verdicts[results.verdicts[:, 0] == Verdict.MASKED, 0] = Verdict.ROBUST

    def attack_each_budget(self, attack: Attack, target: int | None) -> None:
        """Attack the correct samples, or all of which `target` is neither the label nor the clean
        prediction. A correct sample is fooled by any wrong prediction, even if not `target`."""
        results = self.results
        rows = find_indices(results.verdicts[:, 0] != Verdict.WRONG)
        if target is not None:
            is_label, is_prediction = results.labels == target, results.clean_predictions == target
            results.verdicts[is_label & is_prediction] = Verdict.ROBUST
            rows = find_indices(~is_label & ~is_prediction)
        if len(rows):
            for index in range(self.first_index, len(self.budgets)):
                self._attack_rows(attack, rows, torch.full_like(rows, index), target=target)

    def bisect_budgets(self, screen: Attack) -> None:
        """Find the smallest budget at which a cheap attack succeeds. Its failures prove nothing."""
        low = torch.full((len(self.batch),), self.first_index)
        while len(rows := find_indices(low < (high := self._count_unbroken_budgets()))):
            middle = (low[rows] + high[rows]) // 2
            result = self._attack_rows(screen, rows, middle, is_conclusive=False)
            low[rows] = torch.where(result.success.cpu(), low[rows], middle + 1)

    def descend_budgets(self, attack: Attack) -> None:
        """Attack from each sample's largest unbroken budget down to its first conclusive failure.

        A failure costs far more than a success, and each sample has only one.
        """
        indices = self._count_unbroken_budgets() - 1
        while True:
            verdicts = self.results.verdicts.gather(1, indices.clamp_min(0)[:, None])[:, 0]
            if not len(rows := find_indices((indices >= 0) & (verdicts == Verdict.MASKED))):
                return
            self._attack_rows(attack, rows, indices[rows])
            indices = torch.minimum(indices, self._count_unbroken_budgets()) - 1

    def minimize_pixel_accuracy(self, attack: Attack) -> None:
        """Attack every sample at every budget: pixel accuracy falls even after a success."""
        results, rows = self.results, torch.arange(len(self.batch))
        for index in range(self.first_index, len(self.budgets)):
            result = self._attack_rows(attack, rows, torch.full_like(rows, index))
            predictions = result.predictions.cpu()
            if predictions.shape != results.labels.shape:
                logits = attack.logits(result.adversarial, self.batch.model_kwargs)
                objective = attack.options.objective_type(attack.options.loss, False)
                predictions = objective.predict_like(logits, results.labels).cpu()
            if self.is_monotonic:
                previous = results.predictions[:, index - 1] if index else results.clean_predictions
                new_count, old_count = (
                    (each == results.labels).flatten(1).sum(1) for each in (predictions, previous)
                )
                predictions[old_count < new_count] = previous[old_count < new_count]
            results.predictions[:, index] = predictions

    def _count_unbroken_budgets(self) -> Tensor:
        return (self.results.verdicts >= Verdict.MASKED).sum(1)

    def _attack_rows(
        self,
        attack: Attack,
        rows: Tensor,
        budget_indices: Tensor,
        is_conclusive: bool = True,
        target: int | None = None,
    ) -> Result:
        """Attack each of `rows` at its own budget, and record the result."""
        batch, results, eps = self.batch, self.results, self.budgets[budget_indices]
        selected = rows if self.is_independent else torch.arange(len(batch))
        if not self.is_independent:  # The other samples stay in the batch, unperturbed.
            eps = eps.new_zeros(len(batch)).index_copy(0, rows, eps)
        images = batch.images if len(selected) == len(batch) else batch.images[selected]
        known = select_rows((batch.indices, batch.model_kwargs, batch.clean_output), selected)
        arguments = BatchArguments(results.labels[selected], eps, target, None, *known)
        result = Result.from_call(run_attack(attack.model, attack.options, images, arguments, True))
        if len(selected) > len(rows):
            attacks = tuple(result.attacks[row] for row in rows.tolist())
            result = Result(**select_rows(vars(result), rows) | {"attacks": attacks})
        if target is not None:
            results.predictions[rows, budget_indices] = predictions = result.predictions.cpu()
            names = (attack.options.method,) * len(rows)
            result = replace(result, success=predictions != results.labels[rows], attacks=names)
        self.record_result(result, rows, budget_indices, is_conclusive)
        return result

    def record_result(
        self, result: Result, rows: Tensor, budget_indices: Tensor, is_conclusive: bool = True
    ) -> None:
        results, verdicts = self.results, self.results.verdicts[rows]
        results.gradient_passes.index_add_(0, rows, result.gradient_passes.cpu())
        results.forward_passes.index_add_(0, rows, result.forward_passes.cpu())
        results.notes = tuple(dict.fromkeys(results.notes + result.notes))
        success, distance = result.success.cpu(), result.distance.cpu().double()
        offsets = torch.arange(len(self.budgets)) - budget_indices[:, None]
        is_above = is_below = offsets == 0
        if self.is_monotonic:
            is_above, is_below = (offsets >= 0) | (self.budgets >= distance[:, None]), offsets <= 0
            is_above[:, : self.first_index] = False
        # A stored example is replaced only by a success at a smaller budget.
        is_kept = (verdicts == Verdict.FOOLED) & (~success[:, None] | (offsets <= 0))
        is_replaced = ~is_kept.any(1)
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
