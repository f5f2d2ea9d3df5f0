"""`UnionEvaluation`: several norms' evaluations, and the totals of each sample's worst case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from .budgets import format_threat
from .checks import Evidence
from .counts import VerdictCounts
from .driver import Evaluator
from .latex import format_latex_budget, format_latex_table
from .report import Evaluation, convert_to_json, format_columns

WORST_CASE = "worst case"
_KEY = math.inf  # The worst case has no budget, but an `Evaluation` is keyed by one.


@dataclass(frozen=True)
class UnionEvaluation:
    """The result of `evaluate_union`. A sample is robust if it survives every threat, fooled if
    any of them fools it, and otherwise masked. `correct == robust + fooled + masked`."""

    evaluations: dict[str, Evaluation]
    """By norm: what a separate `evaluate` call returns."""
    _totals: Evaluation = field(repr=False)

    @classmethod
    def create(
        cls,
        evaluators: Sequence[Evaluator],
        evaluations: Sequence[Evaluation],
        worst_counts: VerdictCounts,
    ) -> Self:
        """`worst_counts` has counted each sample's worst case as one budget."""
        totals = worst_counts.create_evaluation(evaluators[0], [_KEY], Evidence(False))
        by_norm = {each.settings["norm"]: each for each in evaluations}
        return cls(by_norm, replace(totals, notes=()))

    @property
    def samples(self) -> int:
        return self._totals.samples

    @property
    def correct(self) -> int:
        return self._totals.correct

    @property
    def clean_accuracy(self) -> float:
        return self._totals.clean_accuracy

    @property
    def clean_interval(self) -> tuple[float, float]:
        return self._totals.clean_interval

    @property
    def robust(self) -> int:
        return self._totals.robust[_KEY]

    @property
    def fooled(self) -> int:
        return self._totals.fooled[_KEY]

    @property
    def masked(self) -> int:
        return self._totals.masked[_KEY]

    @property
    def accuracy(self) -> float:
        """The fraction of samples that are robust. Masked samples do not count as robust."""
        return self._totals.accuracy[_KEY]

    @property
    def accuracy_range(self) -> tuple[float, float]:
        """The accuracy if no masked sample is robust, and if all of them are."""
        return self._totals.accuracy_range[_KEY]

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval. The upper end counts every masked sample as robust."""
        return self._totals.interval[_KEY]

    @property
    def class_accuracy(self) -> dict[int, float]:
        return self._totals.class_accuracy.get(_KEY, {})

    @property
    def verdicts(self) -> Tensor | None:
        """With `keep_samples=True`, each sample's worst `Verdict` in data set order."""
        all_results = [each.per_sample for each in self.evaluations.values()]
        columns = [results.verdicts for results in all_results if results is not None]
        return torch.cat(columns, 1).amin(1) if columns else None

    @property
    def notes(self) -> tuple[str, ...]:
        """Every norm's notes. One that only some of them have starts with their names."""
        norms_by_note: dict[str, list[str]] = {}
        for norm, evaluation in self.evaluations.items():
            for note in evaluation.notes:
                norms_by_note.setdefault(note, []).append(norm)
        return tuple(
            note if len(norms) == len(self.evaluations) else f"{', '.join(norms)}: {note}"
            for note, norms in norms_by_note.items()
        )

    def __str__(self) -> str:
        notes = (f"Note: {note}" for note in self.notes)
        return "\n".join([self.format_table(), *self.format_checks(), *notes])

    def format_checks(self) -> list[str]:
        items = self.evaluations.items()
        return [f"{norm}: {line}" for norm, each in items for line in each.format_checks()]

    def format_table(self) -> str:
        return format_columns(self.format_rows())

    def format_rows(self) -> list[list[str]]:
        headings, clean, worst_case = self._totals.format_rows()
        rows = [
            [format_threat(norm, eps), *row[1:]]
            for norm, each in self.evaluations.items()
            for eps, row in zip(each.budgets, each.format_rows()[2:], strict=True)
        ]
        return [["threat", *headings[1:]], clean, *rows, [WORST_CASE, *worst_case[1:]]]

    def to_latex(self) -> str:
        """The table as a `tabular` environment, for the booktabs package."""
        items = self.evaluations.items()
        names = [format_latex_budget(norm, eps) for norm, each in items for eps in each.budgets]
        return format_latex_table(self.format_rows(), names)

    def to_dict(self) -> dict[str, Any]:
        """The worst case's figures and each norm's `to_dict`, as `json.loads` would return them."""
        summary = self._totals.summarize_clean() | self._totals.summarize_budget(_KEY)
        evaluations = {norm: each.to_dict() for norm, each in self.evaluations.items()}
        return convert_to_json(summary | {"notes": self.notes, "evaluations": evaluations})
