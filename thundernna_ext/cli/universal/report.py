"""The contents of results.json, samples.csv and report.html, and the printed table."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from thundernna_ext import UniversalPerturbation
from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation.budgets import format_budget
from thundernna_ext.evaluation.diagnostics import diagnose_labels
from thundernna_ext.evaluation.report import format_columns

from ..job import Job
from ..reporting.console import print_warnings
from ..reporting.examples import encode_data_uri
from ..reporting.pages import render_template
from ..reporting.samples import escape_formula
from ..reporting.summary import RESULTS_FORMAT, get_versions
from ..reporting.wording import format_percent
from ..storage.layout import REPORT, Column, compute_checksum, escape_name
from .holdout import Split
from .scoring import Scores

HEADINGS = ["perturbation", "success", "95% interval", "images", "accuracy"]
_JOB_SETTINGS = (
    *(
        "model",
        "weights",
        "files",
        "labels",
        "checkpoint",
        "size",
        "resize",
        "resized",
        "mean",
        "std",
    ),
    *("model_output", "bit_depth", "target", "precision", "engine", "seed"),
)


class FitRecord(NamedTuple):
    epochs: int
    seconds: float
    notes: list[str]


def create_summary(
    arguments: Namespace,
    job: Job,
    split: Split,
    scores: Scores,
    file: Path,
    fit: FitRecord,
) -> dict[str, Any]:
    device, target = job.device, job.target
    is_correct = scores.clean_predictions == scores.labels
    indices = np.concatenate([split.fitted, split.held_out])
    label_offsets = Counter((split.labels - split.predictions)[indices].tolist())
    return {
        "format": RESULTS_FORMAT,
        "command": "universal",
        "samples": len(split.held_out),
        "fitted_samples": len(split.fitted),
        "correct": int(is_correct.sum()),
        "clean_accuracy": float(is_correct.mean()),
        "file": file.name,
        "file_checksum": compute_checksum(file),
        "target": None if target is None else {"class": target, "name": job.classes.names[target]},
        "holdout": {variant: scores.summarize_variant(variant) for variant in scores.predictions},
        "notes": [
            *diagnose_labels(label_offsets, job.classes.count),
            *(*fit.notes, *job.labels.notes, *job.dataset.notes),
        ],
        "skipped": [
            {"file": job.names[index], "reason": reason}
            for index, reason in sorted(split.skipped.items())
        ],
        "preprocessing": job.classifier.describe_preprocessing(),
        "seed": arguments.seed,
        "settings": {
            "norm": arguments.norm,
            "eps": int(arguments.eps) if arguments.norm == "patch" else arguments.eps,
            "epochs": fit.epochs,
            "holdout": arguments.holdout,
            "batch_size": job.batch_size,
            **{name: job.settings[name] for name in _JOB_SETTINGS},
        },
        "run": {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "seconds": fit.seconds,
            "gradient_passes": fit.epochs * len(split.fitted),
        },
        "versions": get_versions(),
    }


def generate_columns(job: Job, split: Split, scores: Scores) -> Iterator[Column]:
    """One row for each held-out image."""
    class_names = [escape_formula(name) for name in job.classes.names]
    yield "file", (escape_formula(job.names[index]) for index in split.held_out)
    for heading, classes in ("label", scores.labels), ("prediction", scores.clean_predictions):
        yield heading, classes
        yield f"{heading}_name", map(class_names.__getitem__, classes)
    for variant, predictions in scores.predictions.items():
        yield f"prediction@{variant}", predictions
    yield "index", split.held_out


def render_page(
    summary: dict[str, Any], perturbation: UniversalPerturbation, scores: Scores, no_examples: bool
) -> str:
    pixels, gain = perturbation.values, None
    if perturbation.norm != "patch":
        gain = 0.5 / float(pixels.abs().max().clamp_min(1e-12))
        pixels = 0.5 + gain * pixels
    return render_template(
        "universal.html",
        summary,
        no_examples,
        headline=_create_headline(summary),
        headings=HEADINGS,
        rows=_format_rows(summary),
        picture=encode_data_uri(pixels),
        gain=gain,
        ranges=perturbation.transform_ranges,
        examples=scores.examples,
    )


def print_results(summary: dict[str, Any], output_directory: Path) -> None:
    print(format_columns([HEADINGS, *_format_rows(summary)]))
    print(_create_headline(summary))
    print_warnings(summary["notes"])
    for skipped in summary["skipped"]:
        print(escape_name("Skipped {file}: {reason}".format(**skipped)), file=sys.stderr)
    print(escape_name(f"Perturbation: {output_directory / summary['file']}"))
    print(escape_name(f"Report: {output_directory / REPORT}"))


def _format_rows(summary: dict[str, Any]) -> list[list[str]]:
    rows = [["none", "", "", "", format_percent(summary["clean_accuracy"])]]
    for variant, score in summary["holdout"].items():
        rates = [score["success_rate"], score["interval"]]
        rows.append(
            [
                variant.replace("_", ", "),
                *("" if rate is None else format_percent(rate) for rate in rates),
                "{succeeded}/{attacked}".format(**score),
                format_percent(score["accuracy"]),
            ]
        )
    return rows


def _create_headline(summary: dict[str, Any]) -> str:
    norm, eps, target = summary["settings"]["norm"], summary["settings"]["eps"], summary["target"]
    fitted, random = (summary["holdout"][variant] for variant in ("fitted", "random"))
    if not fitted["attacked"]:
        state = "are misclassified" if target is None else "have the target class"
        return f"All {summary['samples']} held-out images {state} already, so none can be scored."
    subject = f"One fixed {THREAT_MODELS[norm].title} perturbation of {format_budget(eps)}"
    if norm == "patch":
        subject = f"One fixed {eps}x{eps} patch"
    effect = f"fools the model on {fitted['success_rate']:.1%} of the {fitted['attacked']} "
    effect += "correctly classified images that it was not fitted on"
    if target is not None:
        effect = f"makes the model predict {target['name']} on {fitted['success_rate']:.1%} of the "
        effect += f"{fitted['attacked']} images of other classes that it was not fitted on"
    return f"{subject} {effect}. A random one does so on {random['success_rate']:.1%}."
