"""The figures of a finished run: results.json, samples.csv and the COCO files."""

from collections import Counter
from collections.abc import Iterator
from itertools import compress
from typing import Any

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget
from thundernna_ext.evaluation.checks import Evidence
from thundernna_ext.evaluation.counts import VerdictCounts
from thundernna_ext.evaluation.detection import (
    DetectionEvaluation,
    ImageDetections,
    compute_metrics,
)

from ..reporting.samples import escape_formula
from ..reporting.summary import RESULTS_FORMAT, describe_run
from ..storage.layout import GROUND_TRUTH, IMAGES, Column
from ..storage.records import Records
from .batches import decode_detections
from .coco_files import CocoFiles, get_detections_name
from .geometry import ADJUSTMENTS
from .job import DetectionJob
from .matching import Matches, match_detections
from .wording import describe_attack


class DetectionResults:
    """`detections` and `counts` have the clean images first, and then each budget."""

    def __init__(self, job: DetectionJob, records: Records) -> None:
        self.job, self.records, columns = job, records, records.columns
        self.indices, self.budgets = columns["index"].tolist(), job.evaluator.budgets
        self.objects = [job.annotations.objects[index] for index in self.indices]
        by_image = list(map(decode_detections, columns["detections"]))
        self.detections = list(zip(*by_image, strict=True))
        self.is_masked = columns["verdicts"] == Verdict.MASKED
        self.counts = np.array(  # [1 + B, N, 3], in the order of `Matches`.
            [
                [list(map(len, self.match_image(row, position))) for row in range(len(by_image))]
                for position in range(len(self.detections))
            ]
        )
        if not self.counts[0, :, ::2].any():
            raise ValueError("none of the readable images has an object, so AP is undefined")
        totals, labels = VerdictCounts(notes=Counter(records.notes)), np.zeros(len(by_image), int)
        totals.add_samples(labels, labels, columns["verdicts"])
        totals.detections += map(
            ImageDetections, self.indices, self.objects, by_image, self.is_masked.tolist()
        )
        evaluation = totals.create_evaluation(job.evaluator, self.budgets, Evidence(True))
        assert isinstance(evaluation, DetectionEvaluation)
        self.evaluation = evaluation

    def match_image(self, row: int, position: int) -> Matches:
        min_score = self.job.settings["score_threshold"]
        return match_detections(self.objects[row], self.detections[position][row], min_score)

    def encode_files(self) -> Iterator[tuple[str, bytes]]:
        job, annotations = self.job, self.job.annotations
        images = [
            annotations.images[index].model_copy(
                update={"file_name": job.names[index]}
                | {"width": frame["width"], "height": frame["height"]}
                | {"sha256": job.image_checksums[index].tobytes().hex()}
            )
            for index, frame in zip(self.indices, self.records.columns["frame"], strict=True)
        ]
        files = CocoFiles(images, annotations.categories)
        yield GROUND_TRUTH, files.encode_objects(self.objects)
        for eps, detections in zip([None, *self.budgets], self.detections, strict=True):
            yield get_detections_name(eps), files.encode_detections(detections)

    def create_summary(self, process_count: int) -> dict[str, Any]:
        job, evaluation, options = self.job, self.evaluation, self.job.evaluator.attack.options
        clean, *attacked = (
            dict(zip(Matches._fields, e, strict=True)) for e in self.counts.sum(1).tolist()
        )
        budgets = [
            {"norm": options.norm, "eps": eps, "method": options.method}
            | {name: getattr(evaluation, name)[eps] for name in ("ap", "ap50", "recall", "masked")}
            | {"ap_range": evaluation.accuracy_range[eps], **counts}
            | {"masked_files": [job.names[index] for index in compress(self.indices, is_masked)]}
            for eps, counts, is_masked in zip(self.budgets, attacked, self.is_masked.T, strict=True)
        ]
        checks = list(self._check_limits())
        return {
            "format": RESULTS_FORMAT,
            "command": job.arguments.command,
            "task": "detection",
            "samples": evaluation.samples,
            "objects": sum(evaluation.class_samples.values()),
            **{f"clean_{k}": getattr(evaluation, f"clean_{k}") for k in ("ap", "ap50", "recall")},
            **{f"clean_{name}": count for name, count in clean.items()},
            "budgets": budgets,
            "attack": describe_attack(job),
            **({"fail_under": checks} if checks else {}),
            "category_mapping": job.category_map.description,
            "categories": self._summarize_categories(),
            "notes": self._list_notes(),
            **describe_run(job, self.records, [self.records], process_count),
        }

    def _summarize_categories(self) -> list[dict[str, Any]]:
        job, evaluation = self.job, self.evaluation
        clean_ap = compute_metrics(self.objects, self.detections[0]).class_ap
        return [
            job.annotations.categories[index].model_dump(include={"id", "name"})
            | {"class": job.category_map.classes.get(index), "objects": count}
            | {"clean_ap": clean_ap[index]}
            | {"ap": [evaluation.class_accuracy[eps][index] for eps in self.budgets]}
            for index, count in evaluation.class_samples.items()
        ]

    def _list_notes(self) -> list[str]:
        frames = self.records.columns["frame"]
        counts = Counter(key for frame in frames for key in frame["adjustment"].split())
        adjustments = [
            f"{text}: {counts[key]}." for key, text in ADJUSTMENTS.items() if counts[key]
        ]
        job, notes = self.job, [*self.evaluation.notes, *adjustments]
        if job.arguments.early_stop:
            notes.append("--early-stop ends each attack before AP is at its lowest.")
        return [*notes, *job.labels.notes, *job.dataset.notes]

    def _check_limits(self) -> Iterator[dict[str, Any]]:
        arguments = self.job.arguments
        for eps, limit in zip(arguments.eps, arguments.fail_under or (), strict=False):
            index = self.budgets.index(eps)
            ap = self.evaluation.ap[eps]
            yield self._check_limit(eps, limit, ap, index + 1, self.is_masked[:, index])
        if (limit := arguments.fail_under_clean) is not None:
            ap, is_masked = self.evaluation.clean_ap, np.zeros(len(self.indices), bool)
            yield self._check_limit(None, limit, ap, 0, is_masked) | {"clean": True}

    def _check_limit(
        self, eps: float | None, limit: float, ap: float, position: int, is_masked: np.ndarray
    ) -> dict[str, Any]:
        """Masked and skipped images count with all their objects missed, if that lowers AP."""
        skipped = [self.job.annotations.objects[index] for index in self.records.skipped]
        if count := len(skipped) + int(is_masked.sum()):
            pairs = zip(self.detections[position], is_masked, strict=True)
            kept = [rows[:0] if is_dropped else rows for rows, is_dropped in pairs]
            kept += [rows[:0] for rows in skipped]
            ap = min(ap, compute_metrics([*self.objects, *skipped], kept).ap)
        return {
            "eps": eps,
            "limit": limit,
            "ap": ap,
            "without_verdict": count,
            "passed": ap >= limit,
        }

    def generate_columns(self) -> Iterator[Column]:
        job, indices = self.job, self.indices
        yield "file", (escape_formula(job.names[index]) for index in indices)
        yield "image_id", (escape_formula(str(job.annotations.images[i].id)) for i in indices)
        yield "objects", self.counts[0, :, ::2].sum(1)
        suffixes = ["clean", *map(format_budget, self.budgets)]
        for suffix, counts in zip(suffixes, self.counts, strict=True):
            yield f"found@{suffix}", counts[:, 0]
            yield f"false@{suffix}", counts[:, 1]
        if job.output_names:
            yield "adversarial_file", (f"{IMAGES}/{job.get_output_name(i)}" for i in indices)
