"""The totals of a finished run, from its records."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from thundernna_ext.evaluation import UnionEvaluation
from thundernna_ext.evaluation.checks import Evidence
from thundernna_ext.evaluation.counts import VerdictCounts

from ..job import Job
from ..storage.records import Records
from .distances import Distances, choose_budgets


class Results:
    def __init__(self, job: Job, records: Records, evidence: Evidence) -> None:
        if not (columns := records.columns):
            index, reason = min(records.skipped.items())
            raise ValueError(f"none of the images can be read ({job.names[index]}: {reason})")
        self.job, self.records = job, records
        self.verdicts = columns["verdicts"]  # [N, B], at the budgets of `evaluations`
        self.distances = None
        all_budgets: list[Sequence[float]] = [series.evaluator.budgets for series in job.series]
        if job.finds_distances:  # The tables read the continuous curve at round budgets.
            self.distances = Distances(columns["distance"], self.verdicts[:, 0])
            all_budgets = [choose_budgets(columns["distance"], job.arguments.norm)]
            self.verdicts = self.distances.compute_verdicts(all_budgets[0])
        self.evaluations, start = [], 0
        for series, budgets in zip(job.series, all_budgets, strict=True):
            counts = VerdictCounts(job.classes.count, Counter(records.notes))
            counts.attacks.update(filter(None, columns["fooled_by"]))
            verdicts = self.verdicts[:, start : start + len(budgets)]
            counts.add_samples(columns["label"], columns["clean"], verdicts)
            self.evaluations.append(counts.create_evaluation(series.evaluator, budgets, evidence))
            start += len(budgets)
        self.evaluation = self.evaluations[0]  # Only `compare` has more than one.
        self.notes = list(dict.fromkeys(note for each in self.evaluations for note in each.notes))


class UnionResults:
    """Of a run with `--threat`. `parts` has the results of each of `Job.split_threats`."""

    def __init__(self, job: Job, parts: list[Results]) -> None:
        self.job, self.parts = job, parts
        self.records = parts[0].records  # For what all threats share, such as the labels.
        self.verdicts = np.concatenate([each.verdicts for each in parts], 1)  # [N, threats]
        self.worst_verdicts = self.verdicts.min(1)
        counts, columns = VerdictCounts(job.classes.count), self.records.columns
        counts.add_samples(columns["label"], columns["clean"], self.worst_verdicts[:, None])
        self.evaluation = UnionEvaluation.create(
            [series.evaluator for series in job.series], [each.evaluation for each in parts], counts
        )
        self.notes = list(self.evaluation.notes)
