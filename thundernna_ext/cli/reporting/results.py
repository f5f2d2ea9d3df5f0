"""The totals of a finished run, from its records."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from thundernna_ext.evaluation import Evaluation, Evaluator
from thundernna_ext.evaluation.counts import VerdictCounts

from ..job import Job, Series
from ..storage.records import Records
from . import distances


@dataclass(frozen=True)
class Results:
    job: Job
    records: Records
    curves: list[tuple[Series, Evaluation]]
    verdicts: np.ndarray  # [N, B], at the budgets of `curves`
    process_count: int

    @property
    def evaluation(self) -> Evaluation:
        """The totals of the first series, which is the only one except in `compare`."""
        return self.curves[0][1]

    def compute_success_rates(self) -> dict[str, dict[str, dict[float, float]]]:
        """By space, method and budget: the fraction of correctly classified images fooled."""
        rates: dict[str, dict[str, dict[float, float]]] = defaultdict(dict)
        for series, evaluation in self.curves:
            rates[series.space][series.method] = {
                eps: count / max(1, evaluation.correct) for eps, count in evaluation.fooled.items()
            }
        return rates


def collect_results(job: Job, records: Records, process_count: int) -> Results:
    if not records.columns:
        index, reason = min(records.skipped.items())
        raise ValueError(f"none of the images can be read ({job.names[index]}: {reason})")
    all_series, verdicts = job.series, records.columns["verdicts"]
    if job.finds_distances:
        all_series, verdicts = _sample_curve(job, records)
    curves, start = [], 0
    for series in all_series:
        counts = VerdictCounts(job.classes.count, tuple(records.notes))
        stop = start + len(series.evaluator.budgets)
        columns = records.columns["label"], records.columns["clean"], verdicts[:, start:stop]
        for label, clean_prediction, row in zip(*columns, strict=True):
            counts.add_sample(int(label), int(clean_prediction), row.tolist())
        curves.append((series, counts.create_evaluation(series.evaluator)))
        start = stop
    return Results(job, records, curves, verdicts, process_count)


def _sample_curve(job: Job, records: Records) -> tuple[list[Series], np.ndarray]:
    """Read the continuous curve at round budgets, for the tables."""
    values, verdicts = records.columns["distance"], records.columns["verdicts"][:, 0]
    budgets = distances.choose_budgets(values, job.arguments.norm)
    evaluator = Evaluator(job.classifier.network, budgets, norm=job.arguments.norm)
    series = replace(job.series[0], evaluator=evaluator)
    return [series], distances.compute_verdicts(values, verdicts, budgets)
