"""Renders report.html: one page that loads nothing from outside it."""

from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget, format_threat

from ..gate import describe_check
from . import wording
from .charts import Axes
from .examples import EXAMPLE_COUNT
from .results import Results, UnionResults

WEAKEST_CLASS_COUNT = 10
THREAT_EXAMPLE_COUNT = 2  # For each norm of a run with --threat.
# With fewer images, a class's 95% interval spans more than half of the scale.
MIN_CLASS_SIZE = 10
ENVIRONMENT = Environment(
    loader=PackageLoader(__package__, ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.globals.update(Axes=Axes, format_threat=format_threat)
ENVIRONMENT.filters.update(
    budget=format_budget,
    distance=wording.format_distance,
    percent=wording.format_percent,
    norm_name=lambda norm: THREAT_MODELS[norm].title,
    threat_model=THREAT_MODELS.__getitem__,
    describe_check=describe_check,
    describe_target=wording.describe_target,
)


def render_template(name: str, summary: dict[str, Any], **values: Any) -> str:
    return ENVIRONMENT.get_template(name).render(summary, **values)


def render_report(
    results: Results | UnionResults, summary: dict[str, Any], profiles: list[dict[str, Any]]
) -> str:
    if profiles:
        return render_template("compare.html", summary, profiles=profiles)
    if isinstance(results, UnionResults):
        return _render_union(results, summary)
    # Rank the classes at the budget that comes nearest to halving the accuracy.
    evaluation = results.evaluation
    eps = min(evaluation.budgets, key=lambda e: abs(evaluation.fooled[e] - evaluation.correct / 2))
    verdicts = results.verdicts[:, evaluation.budgets.index(eps)]
    return render_template(
        "evaluate.html",
        summary,
        headline=wording.create_headline(summary),
        distances=results.distances,
        examples=results.records.examples[:EXAMPLE_COUNT],
        weakest_eps=eps,
        ranking=_rank_classes(results, verdicts),
    )


def _render_union(results: UnionResults, summary: dict[str, Any]) -> str:
    fooled = [each.verdicts == Verdict.FOOLED for each in results.parts]
    is_exclusive = np.sum([each.any(1) for each in fooled], 0) == 1
    return render_template(
        "union.html",
        summary,
        headline=wording.create_headline(summary),
        exclusive_counts=np.concatenate(fooled, 1)[is_exclusive].sum(0),
        examples={
            each.job.threat_name: each.records.examples[:THREAT_EXAMPLE_COUNT]
            for each in results.parts
        },
        ranking=_rank_classes(results, results.worst_verdicts),
    )


def _rank_classes(results: Results | UnionResults, verdicts: np.ndarray) -> dict[str, Any]:
    """List the weakest classes by `verdicts` [N]: name, size, clean accuracy and its range."""
    labels, names = results.records.columns["label"], results.job.classes.names
    sizes = np.bincount(labels)
    clean, low, high = (
        np.bincount(labels, verdicts >= minimum) / sizes.clip(1)
        for minimum in (Verdict.FOOLED, Verdict.ROBUST, Verdict.MASKED)
    )
    ranked = np.flatnonzero(sizes >= MIN_CLASS_SIZE).tolist()
    ranked.sort(key=lambda label: (low[label], -clean[label], -sizes[label]))
    return {
        "classes": [
            (names[label], sizes[label], clean[label], (low[label], high[label]))
            for label in ranked[:WEAKEST_CLASS_COUNT]
        ],
        "small_class_count": np.count_nonzero(sizes) - len(ranked),
        "min_class_size": MIN_CLASS_SIZE,
    }
