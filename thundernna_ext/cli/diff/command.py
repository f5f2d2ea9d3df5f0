"""Writes and prints the comparison of two runs."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.distributed import DistributedContext
from thundernna_ext.evaluation.report import format_columns
from thundernna_ext.evaluation.union import WORST_CASE

from ..exit_status import ExitStatus
from ..reporting.console import print_warnings
from ..reporting.pages import render_template
from ..reporting.samples import VERDICT_NAMES
from ..reporting.wording import format_percent
from ..storage.directory import OutputDirectory
from ..storage.layout import REPORT, RESULTS, SAMPLES, SETTINGS, Column
from .changes import VerdictPair, pair_verdicts, summarize_changes
from .runs import Run, read_run, validate_comparable

HEADINGS = ["before", "after", "change", "95% interval", "p", "gained", "lost"]


def run_diff(arguments: Namespace) -> ExitStatus:
    before, after = read_run(arguments.before), read_run(arguments.after)
    validate_comparable(before, after)
    pairs = pair_verdicts(before, after)
    summary = summarize_changes(before, after, pairs)
    directory = OutputDirectory(arguments.out, DistributedContext(), arguments.overwrite)
    directory.validate_inputs(
        run.path / name for run in (before, after) for name in (RESULTS, SAMPLES)
    )
    with directory.acquire_lock():
        directory.validate_results()
        if (directory.path / SETTINGS).exists() and not arguments.overwrite:
            raise ValueError(f"{directory.path} holds an interrupted run; choose another --out")
        directory.discard_progress()
        report = _render_page(before, after, summary, pairs[summary["focus"]])
        directory.stage_results(report, _generate_columns(before, after, pairs), summary)
        directory.publish()
    headings = [_get_row_noun(summary), *HEADINGS]
    print(format_columns([headings, *map(_format_row, _list_comparisons(summary))]))
    print(_create_headline(summary))
    print_warnings(summary["notes"])
    print(f"Report: {directory.path / REPORT}")
    return ExitStatus.SUCCESS


def _get_row_noun(summary: dict[str, Any]) -> str:
    return "budget" if summary["settings"]["norm"] else "threat"


def _list_comparisons(summary: dict[str, Any]) -> list[dict[str, Any]]:
    return [summary["clean"], *summary["budgets"], *filter(None, [summary.get("worst_case")])]


def _format_row(comparison: dict[str, Any]) -> list[str]:
    return [
        comparison["name"],
        format_percent(comparison["before_range"]),
        format_percent(comparison["after_range"]),
        f"{100 * comparison['change']:+.1f}",
        _format_interval(comparison),
        f"{comparison['p_value']:.2g}",
        str(comparison["gained"]),
        str(comparison["lost"]),
    ]


def _format_interval(comparison: dict[str, Any]) -> str:
    return " to ".join(f"{100 * limit:+.1f}" for limit in comparison["interval"])


def _create_headline(summary: dict[str, Any]) -> str:
    sentences = []
    if (worst_case := summary.get("worst_case")) and worst_case["significant"]:
        sentences.append(
            f"Worst-case accuracy {'rose' if worst_case['change'] > 0 else 'fell'} by "
            f"{100 * abs(worst_case['change']):.1f} points (95% interval "
            f"{_format_interval(worst_case)})."
        )
    for verb, sign in ("fell", -1), ("rose", 1):
        changes = [b for b in summary["budgets"] if b["significant"] and sign * b["change"] > 0]
        if changes:
            largest = max(changes, key=lambda each: abs(each["change"]))
            budgets = ", ".join(each["name"] for each in changes)
            where = f" at {largest['name']}" if len(changes) > 1 else ""
            sentences.append(
                f"Accuracy {verb} at {budgets}: by {100 * abs(largest['change']):.1f} points"
                f"{where} (95% interval {_format_interval(largest)})."
            )
    clean = summary["clean"]
    if not sentences:
        noun = _get_row_noun(summary)
        sentences.append(f"Accuracy under attack did not change significantly at any {noun}.")
    if clean["significant"]:
        verb = "rose" if clean["change"] > 0 else "fell"
        sentences.append(f"Clean accuracy {verb} by {100 * abs(clean['change']):.1f} points.")
    return " ".join(sentences)


def _render_page(before: Run, after: Run, summary: dict[str, Any], focus: VerdictPair) -> str:
    was_robust, is_robust = (verdicts == Verdict.ROBUST for verdicts in focus)
    return render_template(
        "diff.html",
        summary,
        runs={"before": before, "after": after},
        headline=_create_headline(summary),
        noun=_get_row_noun(summary),
        rows={each["name"]: (each, _format_row(each)) for each in _list_comparisons(summary)},
        verdicts=focus,
        verdict_names=VERDICT_NAMES,
        changed_indices={
            "Lost": np.flatnonzero(was_robust & ~is_robust),
            "Gained": np.flatnonzero(is_robust & ~was_robust),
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
