"""Renders report.html: one page that loads nothing from outside it."""

from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget

from ..gate import describe_check
from . import wording
from .charts import Axes
from .examples import EXAMPLE_COUNT
from .results import Results

WEAKEST_CLASS_COUNT = 10
# With fewer images, a class's 95% interval spans more than half of the scale.
MIN_CLASS_SIZE = 10
ENVIRONMENT = Environment(
    loader=PackageLoader(__package__, ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.globals.update(Axes=Axes)
ENVIRONMENT.filters.update(
    budget=format_budget,
    distance=wording.format_distance,
    percent=wording.format_percent,
    norm_name=lambda norm: norm.capitalize().replace("inf", "∞"),
    describe_check=describe_check,
    describe_target=wording.describe_target,
)


def render_template(name: str, summary: dict[str, Any], **values: Any) -> str:
    return ENVIRONMENT.get_template(name).render(summary, **values)


def render_report(results: Results, summary: dict[str, Any], profiles: list[dict[str, Any]]) -> str:
    if profiles:
        return render_template("compare.html", summary, profiles=profiles)
    return render_template(
        "evaluate.html",
        summary,
        headline=wording.create_headline(summary),
        distances=results.distances,
        examples=results.records.examples[:EXAMPLE_COUNT],
        **_find_weakest_classes(results),
    )


def _find_weakest_classes(results: Results) -> dict[str, Any]:
    """Rank the classes at the budget that comes nearest to halving the accuracy."""
    evaluation, columns = results.evaluation, results.records.columns
    eps = min(evaluation.budgets, key=lambda e: abs(evaluation.fooled[e] - evaluation.correct / 2))
    accuracy, sizes = evaluation.class_accuracy[eps], evaluation.class_samples
    class_count = results.job.classes.count
    correct = np.bincount(columns["label"], columns["label"] == columns["clean"], class_count)
    is_masked = results.verdicts[:, evaluation.budgets.index(eps)] == Verdict.MASKED
    masked = np.bincount(columns["label"], is_masked, class_count)
    ranges = {k: (accuracy[k], accuracy[k] + masked[k] / size) for k, size in sizes.items()}
    ranked = [label for label, size in sizes.items() if size >= MIN_CLASS_SIZE]
    ranked.sort(key=lambda label: (accuracy[label], -correct[label], -sizes[label]))
    names = results.job.classes.names
    return {
        "weakest_eps": eps,
        "weakest_classes": [
            (names[label], sizes[label], correct[label] / sizes[label], ranges[label])
            for label in ranked[:WEAKEST_CLASS_COUNT]
        ],
        "small_class_count": len(sizes) - len(ranked),
        "min_class_size": MIN_CLASS_SIZE,
    }
