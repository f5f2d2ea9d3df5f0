"""Writes and prints the comparison of two runs."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget
from thundernna_ext.evaluation.distributed import DistributedContext
from thundernna_ext.evaluation.report import format_columns

from ..exit_status import ExitStatus
from ..reporting.console import print_warnings
from ..reporting.pages import render_template
from ..reporting.samples import VERDICT_NAMES
from ..reporting.wording import format_percent
from ..storage.directory import OutputDirectory
from ..storage.layout import REPORT, RESULTS, SAMPLES, SETTINGS, Column
from .changes import summarize_changes
from .runs import Run, read_run, validate_comparable

HEADINGS = ["budget", "before", "after", "change", "95% interval", "p", "gained", "lost"]


def run_diff(arguments: Namespace) -> ExitStatus:
    before, after = read_run(arguments.before), read_run(arguments.after)
    validate_comparable(before, after)
    summary = summarize_changes(before, after)
    directory = OutputDirectory(arguments.out, DistributedContext(), arguments.overwrite)
    directory.validate_inputs(
        run.path / name for run in (before, after) for name in (RESULTS, SAMPLES)
    )
    with directory.acquire_lock():
        directory.validate_results()
        if (directory.path / SETTINGS).exists() and not arguments.overwrite:
            raise ValueError(f"{directory.path} holds an interrupted run; choose another --out")
        directory.discard_progress()
        report = _render_page(before, after, summary)
        directory.stage_results(report, _generate_columns(before, after, summary), summary)
        directory.publish()
    print(format_columns([HEADINGS, *map(_format_row, (summary["clean"], *summary["budgets"]))]))
    print(_create_headline(summary))
    print_warnings(summary["notes"])
    print(f"Report: {directory.path / REPORT}")
    return ExitStatus.SUCCESS


def _format_row(comparison: dict[str, Any]) -> list[str]:
    return [
        format_budget(comparison["eps"]) if "eps" in comparison else "clean",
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
    for verb, sign in ("fell", -1), ("rose", 1):
        changes = [b for b in summary["budgets"] if b["significant"] and sign * b["change"] > 0]
        if changes:
            largest = max(changes, key=lambda each: abs(each["change"]))
            budgets = ", ".join(format_budget(each["eps"]) for each in changes)
            where = f" at {format_budget(largest['eps'])}" if len(changes) > 1 else ""
            sentences.append(
                f"Accuracy {verb} at {budgets}: by {100 * abs(largest['change']):.1f} points"
                f"{where} (95% interval {_format_interval(largest)})."
            )
    clean = summary["clean"]
    if not sentences:
        sentences.append("Accuracy under attack did not change significantly at any budget.")
    if clean["significant"]:
        verb = "rose" if clean["change"] > 0 else "fell"
        sentences.append(f"Clean accuracy {verb} by {100 * abs(clean['change']):.1f} points.")
    return " ".join(sentences)


def _render_page(before: Run, after: Run, summary: dict[str, Any]) -> str:
    old, new = (run.get_verdicts(summary["focus_eps"]) for run in (before, after))
    was_robust, is_robust = old == Verdict.ROBUST, new == Verdict.ROBUST
    return render_template(
        "diff.html",
        summary,
        runs={"before": before, "after": after},
        headline=_create_headline(summary),
        rows=[(each, _format_row(each)) for each in (summary["clean"], *summary["budgets"])],
        verdicts=(old, new),
        verdict_names=VERDICT_NAMES,
        changed_indices={
            "Lost": np.flatnonzero(was_robust & ~is_robust),
            "Gained": np.flatnonzero(is_robust & ~was_robust),
        },
    )


def _generate_columns(before: Run, after: Run, summary: dict[str, Any]) -> Iterator[Column]:
    """Yield the columns of samples.csv, which lists the images with any changed verdict."""
    runs = {"before": before, "after": after}
    verdicts = {
        each["eps"]: {name: run.get_verdicts(each["eps"]) for name, run in runs.items()}
        for each in summary["budgets"]
    }
    is_changed = np.any([pair["before"] != pair["after"] for pair in verdicts.values()], axis=0)
    yield "file", (after.files[index] for index in np.flatnonzero(is_changed))
    yield "label", after.labels[is_changed]
    yield "label_name", map(after.label_names.get, after.labels[is_changed])
    for eps, pair in verdicts.items():
        for name, values in pair.items():
            yield f"{name}@{format_budget(eps)}", map(VERDICT_NAMES.get, values[is_changed])
    for name, run in runs.items():
        if run.distances:
            yield f"distance_{name}", map(float, run.distances.values[is_changed])
