"""The contents of results.json."""

import hashlib
import platform
from collections import Counter
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np
import torch

from thundernna_ext.evaluation.report import BUDGET_FIELDS

from .. import gate
from ..job import Job
from ..storage.records import Records
from .attacks import describe_attack
from .results import Results, UnionResults

RESULTS_FORMAT = 1
PACKAGES = ["thundernna_ext", "torch", "numpy", "pillow", "timm", "torchvision", "transformers"]


def create_summary(
    results: Results | UnionResults, profiles: list[dict[str, Any]], process_count: int
) -> dict[str, Any]:
    job, records, evaluation = results.job, results.records, results.evaluation
    if isinstance(results, UnionResults):
        parts, findings = results.parts, _summarize_union(results)
    elif profiles:
        seconds = {each["method"]: each["seconds"] for each in profiles}
        parts, findings = [results], {"seconds_per_50": seconds}
    else:
        parts, findings = [results], _summarize_attack(results)
    if job.arguments.fail_under or job.arguments.fail_under_clean is not None:
        findings["fail_under"] = gate.check_limits(job.arguments, evaluation, len(records.skipped))
    return {
        "format": RESULTS_FORMAT,
        "command": job.arguments.command,
        "samples": evaluation.samples,
        "correct": evaluation.correct,
        "clean_accuracy": evaluation.clean_accuracy,
        "clean_interval": evaluation.clean_interval,
        "budgets": [
            {"norm": series.norm, "eps": eps, "method": series.method, "space": series.space}
            | {name: getattr(each, name)[eps] for name in BUDGET_FIELDS}
            for part in parts
            for series, each in zip(part.job.series, part.evaluations, strict=True)
            for eps in each.budgets
        ],
        **findings,
        "notes": [*results.notes, *job.labels.notes, *job.dataset.notes],
        **describe_run(job, records, [each.records for each in parts], process_count),
    }


def describe_run(
    job: Job, records: Records, parts: list[Records], process_count: int
) -> dict[str, Any]:
    """The inputs, settings and work of a run. `parts` has the records of each norm."""
    device = job.device
    checksums = job.image_checksums[records.columns["index"]]
    return {
        "skipped": [
            {"file": job.names[index], "reason": reason}
            for index, reason in sorted(records.skipped.items())
        ],
        "images_checksum": hashlib.sha256(checksums.data).hexdigest(),
        "preprocessing": job.classifier.describe_preprocessing(),
        "seed": job.arguments.seed,
        "settings": {key: value for key, value in job.settings.items() if key != "command"},
        "run": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "processes": process_count,
            "seconds": sum(each.seconds for each in parts) / process_count,
            **{
                name: sum(int(each.columns[name].sum()) for each in parts)
                for name in ("gradient_passes", "forward_passes")
            },
        },
        "versions": get_versions(),
    }


def _summarize_union(results: UnionResults) -> dict[str, Any]:
    return {
        "worst_case": {name: getattr(results.evaluation, name) for name in BUDGET_FIELDS},
        "attack": describe_attack(results.job),
        "norms": {each.job.threat_name: _summarize_attack(each) for each in results.parts},
    }


def _summarize_attack(results: Results) -> dict[str, Any]:
    job, columns, figures = results.job, results.records.columns, results.evaluation.to_dict()
    summary: dict[str, Any] = {
        "attack": describe_attack(job),
        "fooled_by": dict(Counter(filter(None, columns["fooled_by"])).most_common()),
    }
    if figures["audit"]:
        summary["audit"] = figures["audit"]
    if job.target is None:  # Otherwise the attack aims at more than an error.
        summary["checks"] = figures["checks"]
    if results.distances:
        summary["median_distance"] = results.distances.compute_median()
    if job.target is not None:
        is_attacked = (columns["label"] != job.target) & (columns["clean"] != job.target)
        summary["target"] = {"class": job.target, "name": job.classes.names[job.target]}
        summary["target"] |= _count_successes(
            columns["predictions"][:, 0] == job.target, is_attacked
        )
    if job.transfer_classifiers:
        summary["transfer"] = []
        for position, spec in enumerate(job.transfer_classifiers):
            predictions = columns["transfer"][:, position]
            is_correct = columns["transfer_clean"][:, position] == columns["label"]
            is_success = (
                predictions != columns["label"] if job.target is None else predictions == job.target
            )
            is_attacked = is_correct & (columns["clean"] == columns["label"])
            summary["transfer"].append(
                {
                    "model": spec,
                    "preprocessing": job.transfer_classifiers[spec].describe_preprocessing(),
                    "clean_accuracy": float(is_correct.mean()),
                    "accuracy": float((predictions == columns["label"]).mean()),
                    **_count_successes(is_success, is_attacked & (columns["label"] != job.target)),
                }
            )
    return summary


def _count_successes(is_success: np.ndarray, is_attacked: np.ndarray) -> dict[str, Any]:
    attacked, succeeded = int(is_attacked.sum()), int((is_success & is_attacked).sum())
    rate = succeeded / max(1, attacked)
    return {"attacked": attacked, "succeeded": succeeded, "success_rate": rate}


def get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
