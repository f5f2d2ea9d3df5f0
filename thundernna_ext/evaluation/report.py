"""`Evaluation`: the totals that `evaluate` returns, as objects, tables and JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

from ..runtime.audit import Audit
from .budgets import format_budget
from .checks import Check
from .latex import format_latex_budget, format_latex_table
from .samples import SampleResults

Z_95 = NormalDist().inv_cdf(0.975)
BUDGET_FIELDS = ("accuracy", "accuracy_range", "interval", "robust", "fooled", "masked")


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. Dicts are keyed by budget, and accuracies lie in 0..1.

    At each budget `correct == robust + fooled + masked`.
    """

    samples: int
    correct: int
    """Samples classified correctly before any attack."""
    robust: dict[float, int]
    """Correct samples that the attack failed to fool."""
    fooled: dict[float, int]
    """Correct samples that the attack fooled."""
    masked: dict[float, int]
    """Correct samples that were not fooled but that no attack could move: verdict unknown."""
    class_samples: dict[int, int]
    class_accuracy: dict[float, dict[int, float]]
    notes: tuple[str, ...]
    """Detected defenses, and signs of masked gradients or of wrong labels."""
    settings: dict[str, Any] = field(default_factory=dict, compare=False)
    """Method, norm, seed, attack parameters and package versions."""
    gradient_passes: int = field(default=0, compare=False)
    forward_passes: int = field(default=0, compare=False)
    per_sample: SampleResults | None = field(default=None, compare=False, repr=False)
    """Every sample's results in data set order, with `keep_samples=True`."""
    audit: Audit | None = None
    """What the audit of the cascade's shortcut found; None for any other method."""
    checks: list[Check] = field(default_factory=list, compare=False)
    """The checklist against gradient masking."""

    @property
    def budgets(self) -> tuple[float, ...]:
        return tuple(self.robust)

    @property
    def clean_accuracy(self) -> float:
        return self.correct / self.samples

    @property
    def clean_interval(self) -> tuple[float, float]:
        return self._compute_interval(self.clean_accuracy)

    @property
    def accuracy(self) -> dict[float, float]:
        """The fraction of samples that are robust. Masked samples do not count as robust."""
        return {eps: count / self.samples for eps, count in self.robust.items()}

    @property
    def accuracy_range(self) -> dict[float, tuple[float, float]]:
        """Robust accuracy if no masked sample is robust, and if all of them are."""
        return {
            eps: (count / self.samples, (count + self.masked[eps]) / self.samples)
            for eps, count in self.robust.items()
        }

    @property
    def interval(self) -> dict[float, tuple[float, float]]:
        """95% Wilson intervals. The upper end counts every masked sample as robust."""
        return {
            eps: (self._compute_interval(low)[0], self._compute_interval(high)[1])
            for eps, (low, high) in self.accuracy_range.items()
        }

    def __str__(self) -> str:
        notes = (f"Note: {note}" for note in self.notes)
        return "\n".join([self.format_table(), *self.format_checks(), *notes])

    def format_checks(self) -> list[str]:
        """Lines for the audit and the checks that apply. Only a failed one needs its figures."""
        lines = [] if self.audit is None else [f"Audit: {self.audit}"]
        if passed := [check.name.lower() for check in self.checks if check.passed]:
            lines.append(f"Checks passed: {'; '.join(passed)}.")
        for check in self.checks:
            if check.passed is False and check.detail != str(self.audit):
                lines.append(f"Check failed: {check.name.lower()}. {check.detail}")
        return lines

    def format_table(self) -> str:
        return format_columns(self.format_rows())

    def format_rows(self) -> list[list[str]]:
        """The table's cells: its headings, the clean row, then a row for each budget."""

        def format_row(name: str, count: int, masked: int, interval: tuple[float, float]) -> list:
            accuracy = f"{count / self.samples:.1%}"
            if masked:
                accuracy += f" - {(count + masked) / self.samples:.1%}"
            interval_text = "{:.1%} - {:.1%}".format(*interval)
            return [name, accuracy, interval_text, f"{count}/{self.samples}", str(masked)]

        rows = [
            ["budget", "accuracy", "95% interval", "samples", "masked"],
            [*format_row("clean", self.correct, 0, self.clean_interval)[:-1], ""],
        ]
        for eps, interval in self.interval.items():
            rows.append(
                format_row(format_budget(eps), self.robust[eps], self.masked[eps], interval)
            )
        return rows

    def to_latex(self) -> str:
        """The table as a `tabular` environment, for the booktabs package."""
        norm = self.settings.get("norm")
        names = [format_latex_budget(norm, eps) for eps in self.budgets]
        return format_latex_table(self.format_rows(), names)

    def to_dict(self) -> dict[str, Any]:
        """Everything but `per_sample`, as `json.loads` would return it."""
        audit = self.audit and vars(self.audit) | {
            "rounds": [each._asdict() for each in self.audit.rounds],
            "description": str(self.audit),
        }
        budgets = [
            {"eps": eps if eps < math.inf else None, **self.summarize_budget(eps)}
            for eps in self.budgets
        ]
        summary = self.summarize_clean() | {
            "budgets": budgets,
            "audit": audit,
            "checks": [check._asdict() for check in self.checks],
            "notes": self.notes,
            "gradient_passes": self.gradient_passes,
            "forward_passes": self.forward_passes,
            "settings": self.settings,
        }
        return convert_to_json(summary)

    def summarize_clean(self) -> dict[str, Any]:
        names = "samples", "correct", "clean_accuracy", "clean_interval", "class_samples"
        return {name: getattr(self, name) for name in names}

    def summarize_budget(self, eps: float) -> dict[str, Any]:
        figures = {name: getattr(self, name)[eps] for name in BUDGET_FIELDS}
        return figures | {"class_accuracy": self.class_accuracy.get(eps, {})}

    def _compute_interval(self, accuracy: float) -> tuple[float, float]:
        return compute_wilson_interval(accuracy * self.samples, self.samples)


def convert_to_json(summary: dict[str, Any]) -> dict[str, Any]:
    """A deep copy in which tuples are lists and keys are strings."""
    return json.loads(json.dumps(summary, allow_nan=False))


def format_columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.rjust, row, widths)).rstrip() for row in rows)


def compute_wilson_interval(count: float, sample_count: int) -> tuple[float, float]:
    """Return the 95% score interval of a proportion, which remains valid near 0 and 1."""
    center = count + Z_95**2 / 2
    spread = Z_95 * math.sqrt(count * (sample_count - count) / sample_count + Z_95**2 / 4)
    low, high = ((center + offset) / (sample_count + Z_95**2) for offset in (-spread, spread))
    return (low if count else 0.0, high if count < sample_count else 1.0)
