"""The text that a run prints."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from thundernna_ext.evaluation.budgets import format_budget
from thundernna_ext.evaluation.report import format_columns

from ..gate import describe_check
from ..job import Job
from ..storage.layout import escape_name
from . import wording
from .results import Results, UnionResults

LABEL_SOURCES = {
    "table": "the table",
    "folders": "the class directories",
    "array": "the .npz file",
    "predictions": "the model's clean predictions",
}


def print_model(job: Job) -> None:
    print(f"{job.arguments.model} on {job.device}: {len(job.names)} images.")
    print(f"Preprocessing: {job.classifier.describe_preprocessing()}.")


def print_job(job: Job) -> None:
    print_model(job)
    for spec, classifier in job.transfer_classifiers.items():
        print(f"Preprocessing for {spec}: {classifier.describe_preprocessing()}.")
    print(f"Labels come from {LABEL_SOURCES[job.labels.source]}.", flush=True)


def print_results(
    results: Results | UnionResults, summary: dict[str, Any], report_path: Path
) -> None:
    if summary["command"] == "compare":
        print(_format_comparison(summary))
    else:
        print(results.evaluation.format_table())
        print(wording.create_headline(summary), summary["attack"]["meaning"], sep="\n")
        for line in results.evaluation.format_checks()[: 1 if "target" in summary else None]:
            print(line)
    if summary["command"] == "demo" and results.records.examples:
        print("\nWhat the model sees before and after an attack:")
        print(*map(_describe_example, results.records.examples), sep="\n", end="\n\n")
    if "target" in summary:
        print(wording.describe_target(summary["target"]))
    for transfer in summary.get("transfer", []):
        print(
            "Transfer to {model}: accuracy is {clean_accuracy:.1%} on the clean images and "
            "{accuracy:.1%} on the adversarial ones.".format(**transfer)
        )
    print_closing_lines(summary, report_path)


def print_closing_lines(summary: dict[str, Any], report_path: Path) -> None:
    for check in summary.get("fail_under", []):
        print(describe_check(check))
    print_warnings(summary["notes"])
    for skipped in summary["skipped"]:
        print(escape_name("Skipped {file}: {reason}".format(**skipped)), file=sys.stderr)
    print(escape_name(f"Report: {report_path}"))


def print_warnings(notes: list[str]) -> None:
    sys.stdout.flush()
    for note in notes:
        print(escape_name(f"Warning: {note}"), file=sys.stderr)


def _describe_example(example: dict[str, Any]) -> str:
    before, after = (
        "{name} ({confidence:.0%})".format(**example[key]) for key in ("original", "adversarial")
    )
    return f"  {example['file']:<21}{before} -> {after} at {format_budget(example['eps'])}"


def _format_comparison(summary: dict[str, Any]) -> str:
    seconds, rates = summary["seconds_per_50"], defaultdict(list)
    for each in summary["budgets"]:
        rates[each["eps"], each["space"]].append(
            f"{each['fooled'] / max(1, summary['correct']):.1%}"
        )
    rows = [["success rate", *seconds]]
    rows += ([f"{format_budget(eps)} {space}", *cells] for (eps, space), cells in rates.items())
    rows.append(["seconds per 50", *(f"{value:.3g}" for value in seconds.values())])
    return format_columns(rows)
