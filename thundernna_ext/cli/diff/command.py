"""Writes and prints the comparison of two runs."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.distributed import DistributedContext
from thundernna_ext.evaluation.report import format_columns
from thundernna_ext.evaluation.union import WORST_CASE

from ..exit_status import ExitStatus
from ..reporting.attacks import SUITES
from ..reporting.console import print_warnings
from ..reporting.finding import list_check_outcomes
from ..reporting.pages import render_template
from ..reporting.samples import VERDICT_NAMES
from ..storage.directory import OutputDirectory
from ..storage.layout import REPORT, RESULTS, SAMPLES, SETTINGS, Column
from . import wording
from .changes import VerdictPair, pair_verdicts, summarize_changes
from .regression import is_masking_regression, list_comparisons
from .runs import Run, drop_skipped_images, read_run, validate_comparable


def run_diff(arguments: Namespace) -> ExitStatus:
    before, after = read_run(arguments.before), read_run(arguments.after)
    before, after = drop_skipped_images(before, after), drop_skipped_images(after, before)
    validate_comparable(before, after)
    pairs = pair_verdicts(before, after)
    summary = summarize_changes(before, after, pairs)
    with open_diff_directory(arguments) as directory:
        report = _render_page(arguments, before, after, summary, pairs[summary["focus"]])
        directory.stage_results(report, _generate_columns(before, after, pairs), summary)
        directory.publish()
    return print_diff(arguments, summary)


@contextmanager
def open_diff_directory(arguments: Namespace) -> Iterator[OutputDirectory]:
    directory = OutputDirectory(arguments.out, DistributedContext(), arguments.overwrite)
    directory.validate_inputs(
        path / name for path in (arguments.before, arguments.after) for name in (RESULTS, SAMPLES)
    )
    with directory.acquire_lock():
        directory.validate_results()
        if (directory.path / SETTINGS).exists() and not arguments.overwrite:
            raise ValueError(f"{directory.path} holds an interrupted run; choose another --out")
        directory.discard_progress()
        yield directory


def print_diff(arguments: Namespace, summary: dict[str, Any]) -> ExitStatus:
    headings = [wording.get_row_noun(summary), *wording.HEADINGS]
    print(format_columns([headings, *map(wording.format_row, list_comparisons(summary))]))
    print(wording.create_headline(summary), *wording.list_details(summary), sep="\n")
    if arguments.fail_on_regression:
        print(_describe_gate(summary))
    print_warnings(summary["notes"])
    print(f"Report: {arguments.out / REPORT}")
    if arguments.fail_on_regression and summary["verdict"]["fell"]:
        return ExitStatus.REGRESSION
    return ExitStatus.SKIPPED_IMAGES if summary["unpaired"] else ExitStatus.SUCCESS


def _describe_gate(summary: dict[str, Any]) -> str:
    if is_masking_regression(summary):
        return "FAIL: masked images count as not robust (--fail-on-regression)."
    metric = wording.get_metric(summary)
    outcome = f"FAIL: {metric} fell" if summary["verdict"]["fell"] else f"PASS: no {metric} fell"
    return f"{outcome} significantly (--fail-on-regression)."


def create_page_values(
    arguments: Namespace, summary: dict[str, Any], is_estimate: bool
) -> dict[str, Any]:
    return {
        "headline": wording.create_headline(summary),
        "sentences": wording.list_details(summary),
        "gate": arguments.fail_on_regression and _describe_gate(summary),
        "is_estimate": is_estimate,
        "next_steps": wording.list_next_steps(summary, is_estimate),
        "noun": wording.get_row_noun(summary),
        "rows": {
            each["name"]: (each, wording.format_row(each)) for each in list_comparisons(summary)
        },
    }


def _render_page(
    arguments: Namespace, before: Run, after: Run, summary: dict[str, Any], focus: VerdictPair
) -> str:
    was_robust, is_robust = (verdicts == Verdict.ROBUST for verdicts in focus)
    is_estimate = after.method in SUITES and after.summary["command"] != "attack"
    changed = {"Lost": was_robust & ~is_robust, "Gained": is_robust & ~was_robust}
    return render_template(
        "diff.html",
        summary,
        arguments.no_examples,
        runs={"before": before, "after": after},
        has_failed_check=not all(list_check_outcomes(after.summary)),
        where=wording.describe_subject(summary["focus"]),
        **create_page_values(arguments, summary, is_estimate),
        verdicts=focus,
        verdict_names=VERDICT_NAMES,
        changed_indices={
            name: np.flatnonzero(mask) for name, mask in changed.items() if mask.any()
        },
    )


def _generate_columns(before: Run, after: Run, pairs: dict[str, VerdictPair]) -> Iterator[Column]:
    """Yield the columns of samples.csv, which lists the images with any changed verdict."""
    runs = {"before": before, "after": after}
    is_changed = np.any([old != new for old, new in pairs.values()], axis=0)
    yield "file", (after.files[index] for index in np.flatnonzero(is_changed))
    yield "label", after.labels[is_changed]
    yield "label_name", map(after.label_names.get, after.labels[is_changed])
    for threat, pair in pairs.items():
        for name, values in zip(runs, pair, strict=True):
            heading = f"{name}@{threat.replace(WORST_CASE, 'worst_case')}"
            yield heading, map(VERDICT_NAMES.get, values[is_changed])
    for name, run in runs.items():
        if run.distances:
            yield f"distance_{name}", map(float, run.distances.values[is_changed])
