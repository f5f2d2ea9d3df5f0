"""The columns of samples.csv, as iterators so that it is written one row at a time."""

from collections.abc import Iterator
from itertools import repeat

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget

from ..storage.layout import IMAGES, Column
from .attacks import describe_attack
from .results import Results, UnionResults

VERDICT_NAMES = {int(verdict): verdict.name.lower() for verdict in Verdict}


def generate_columns(results: Results | UnionResults) -> Iterator[Column]:
    job, columns = results.job, results.records.columns
    class_names = [escape_formula(name) for name in job.classes.names]
    yield "file", (escape_formula(job.names[index]) for index in columns["index"])
    for heading, classes in ("label", columns["label"]), ("prediction", columns["clean"]):
        yield heading, classes
        yield f"{heading}_name", map(class_names.__getitem__, classes)
    yield "confidence", map("{:.4f}".format, columns["confidence"])
    if isinstance(results, UnionResults):
        yield "verdict@worst_case", map(VERDICT_NAMES.get, results.worst_verdicts)
        for part in results.parts:
            for heading, cells in _generate_attack_columns(part):
                name, _, budget = heading.partition("@")
                yield f"{name}@{part.job.threat_name}" + (budget and f":{budget}"), cells
    else:
        yield from _generate_attack_columns(results)
    yield "preprocessing", repeat(job.classifier.describe_preprocessing(), len(columns["index"]))


def _generate_attack_columns(results: Results) -> Iterator[Column]:
    job, columns = results.job, results.records.columns
    verdicts, predictions = columns["verdicts"], columns["predictions"]
    if job.arguments.command != "attack" and not job.finds_distances:
        suffixes = [
            (f"{series.method}:{series.space}:" if len(job.series) > 1 else "") + format_budget(eps)
            for series in job.series
            for eps in series.evaluator.budgets
        ]
        for position, suffix in enumerate(suffixes):
            yield f"verdict@{suffix}", map(VERDICT_NAMES.get, verdicts[:, position])
            yield f"prediction@{suffix}", predictions[:, position]
    if job.output_names:
        yield "adversarial_file", (f"{IMAGES}/{job.get_output_name(i)}" for i in columns["index"])
    if job.output_names or job.finds_distances:
        # The saved image is the one at the smallest budget that fooled the model, else the largest.
        is_fooled = verdicts == Verdict.FOOLED
        saved = np.arange(len(verdicts)), np.where(is_fooled.any(1), is_fooled.argmax(1), -1)
        yield "verdict", map(VERDICT_NAMES.get, verdicts[saved])
        yield "adversarial_prediction", predictions[saved]
    if job.arguments.save_images or job.finds_distances:
        yield "distance", map(float, columns["distance"])
    for position, spec in enumerate(job.transfer_classifiers):
        yield f"prediction@{spec}", columns["transfer_clean"][:, position]
        yield f"adversarial_prediction@{spec}", columns["transfer"][:, position]
    if len(job.series) == 1:
        yield "attack", repeat(describe_attack(job)["description"], len(verdicts))
        yield "fooled_by", columns["fooled_by"]


def escape_formula(text: str) -> str:
    """Prefix text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
