"""Renders report.html: one page that loads nothing from outside it."""

import re
from collections import Counter
from typing import Any

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget, format_threat

from ..gate import describe_check
from ..job import Job
from . import glossary, wording
from .advice import list_next_steps
from .charts import Axes
from .examples import get_example_label
from .finding import create_finding, describe_check_outcomes
from .privacy import redact_summary
from .ranking import list_weak_classes
from .results import Results, UnionResults
from .selection import EXAMPLE_COUNT, select_diverse

WEAKEST_CLASS_COUNT = 10
THREAT_EXAMPLE_COUNT = 2  # For each norm of a run with several.
ENVIRONMENT = Environment(
    loader=ChoiceLoader([PackageLoader(__package__, ""), PackageLoader("thundernna_ext.cli", "")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.globals.update(Axes=Axes, format_threat=format_threat, glossary=glossary)
ENVIRONMENT.filters.update(
    budget=format_budget,
    distance=wording.format_distance,
    percent=wording.format_percent,
    norm_name=lambda norm: THREAT_MODELS[norm].title,
    threat_model=THREAT_MODELS.__getitem__,
    describe_check=describe_check,
    describe_check_outcomes=describe_check_outcomes,
    describe_target=wording.describe_target,
    code=lambda text: Markup(re.sub("`(.*?)`", r"<code>\1</code>", escape(text))),
)


def render_template(
    name: str, summary: dict[str, Any], no_examples: bool = False, **values: Any
) -> str:
    """With `no_examples`, the summary and page.html's list of skipped files name no file."""
    if no_examples:
        summary = redact_summary(summary)
    return ENVIRONMENT.get_template(name).render(summary, no_examples=no_examples, **values)


def render_report(
    results: Results | UnionResults, summary: dict[str, Any], profiles: list[dict[str, Any]]
) -> str:
    job = results.job
    if profiles:
        return render_template(
            "compare.html", summary, job.arguments.no_examples, profiles=profiles
        )
    if isinstance(results, UnionResults):
        name, parts, verdicts = "union.html", results.parts, results.worst_verdicts
        fooled = [each.verdicts == Verdict.FOOLED for each in parts]
        is_exclusive = np.sum([each.any(1) for each in fooled], 0) == 1
        values = {"exclusive_counts": np.concatenate(fooled, 1)[is_exclusive].sum(0)}
    else:
        # Rank the classes at the budget that comes nearest to halving the accuracy.
        name, parts, totals = "evaluate.html", [results], results.evaluation
        eps = min(totals.budgets, key=lambda each: abs(totals.fooled[each] - totals.correct / 2))
        verdicts = results.verdicts[:, totals.budgets.index(eps)]
        values = {"distances": results.distances, "weakest_eps": eps, "part": summary}
    examples = [] if job.arguments.no_examples else _select_examples(parts)
    weak_classes = list_weak_classes(results.records.columns["label"], verdicts, job.classes.names)
    return render_template(
        name,
        summary,
        job.arguments.no_examples,
        finding=create_finding(summary),
        headline=wording.create_headline(summary),
        examples=examples,
        has_scores=bool(examples) and _has_scores(job),
        weak_classes=weak_classes[:WEAKEST_CLASS_COUNT],
        next_steps=list_next_steps(summary),
        **values,
    )


def _has_scores(job: Job) -> bool:
    """A model that returns only its class has no confidence to show."""
    classifier, image = job.classifier, job.first_image.cpu()
    return classifier.output != "labels" and not classifier.returns_indices(image, job.device)


def _select_examples(parts: list[Results]) -> list[dict[str, Any]]:
    """Each norm prefers the classes that the norms before it have not shown."""
    count, label_counts = THREAT_EXAMPLE_COUNT if len(parts) > 1 else EXAMPLE_COUNT, Counter[int]()
    return [
        example | {"norm": part.job.arguments.norm}
        for part in parts
        for example in select_diverse(part.records.examples, get_example_label, count, label_counts)
    ]
