"""Reads a finished run, and checks that two runs are comparable."""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.budgets import format_budget, format_threat

from ..inputs.discovery import abbreviate_list
from ..reporting.distances import Distances, choose_budgets
from ..reporting.samples import escape_formula
from ..reporting.summary import RESULTS_FORMAT
from ..series import ATTACK_OPTIONS
from ..storage.layout import RESULTS, SAMPLES, SETTINGS, escape_name, read_json

Threat = tuple[str, float]  # A norm and a budget.


@dataclass(frozen=True)
class Run:
    path: Path
    summary: dict[str, Any]
    files: list[str]
    labels: np.ndarray
    label_names: dict[int, str]
    is_correct: np.ndarray
    verdicts: dict[Threat, np.ndarray]  # With `distances`, at the one budget inf
    distances: Distances | None
    unpaired_count: int = 0  # Of the images that `drop_skipped_images` has removed.

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary["settings"]

    @property
    def method(self) -> str:
        return self.summary["budgets"][0]["method"]

    @property
    def is_union(self) -> bool:
        """Whether it ran with `--threat`."""
        return "worst_case" in self.summary

    def get_verdicts(self, *threats: Threat) -> np.ndarray:
        """Each image's worst verdict under `threats`."""
        if self.distances:
            return self.distances.compute_verdicts([eps for _, eps in threats]).min(1)
        return np.min([self.verdicts[threat] for threat in threats], 0)


def read_summary(path: Path) -> dict[str, Any]:
    summary = read_json(path / RESULTS)
    if not summary:
        reason = "its run is unfinished" if (path / SETTINGS).exists() else f"no valid {RESULTS}"
        raise ValueError(f"{path} is not the output directory of a finished run: {reason}")
    if summary.get("format") != RESULTS_FORMAT:
        raise ValueError(f"{path / RESULTS} has the unknown format {summary.get('format')!r}")
    if summary.get("command") not in ("evaluate", "attack", "demo"):
        raise ValueError(
            f"{path} holds the results of `{summary.get('command')}`; diff compares runs of "
            "`evaluate` or `attack`"
        )
    return summary


def read_run(path: Path) -> Run:
    summary = read_summary(path)
    try:
        return _read_samples(path, summary)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path / SAMPLES} does not match its {RESULTS} ({error!r})") from error


def _read_samples(path: Path, summary: dict[str, Any]) -> Run:
    has_distances = "median_distance" in summary
    norm, budgets = summary["settings"]["norm"], summary["budgets"]
    threats = [(norm or each["norm"], each["eps"]) for each in budgets]
    threats = [(norm, np.inf)] if has_distances else threats
    headings = [f"verdict@{name}" for name in name_threats(threats, has_norms=not norm)]
    if has_distances or summary["command"] == "attack":
        headings = ["verdict"]
    files, label_names = [], {}
    columns: dict[str, list[float]] = defaultdict(list)
    with (path / SAMPLES).open(encoding="utf-8-sig", newline="") as file:
        for row in csv.DictReader(file):
            files.append(sys.intern(row["file"]))
            label_names[int(row["label"])] = row["label_name"]
            columns["label"].append(int(row["label"]))
            columns["is_correct"].append(row["label"] == row["prediction"])
            columns["distance"].append(float(row["distance"]) if has_distances else 0)
            for heading in headings:
                columns[heading].append(Verdict[str(row[heading]).upper()])
    if len(files) != summary["samples"] or len(set(files)) != len(files):
        raise ValueError(
            f"{len(set(files))} distinct images in {len(files)} rows, expected {summary['samples']}"
        )
    # By length first, so that the indices of an .npz file are in numerical order.
    order = sorted(range(len(files)), key=lambda index: (len(files[index]), files[index]))
    arrays = {name: np.array(cells)[order] for name, cells in columns.items()}
    return Run(
        path,
        summary,
        [files[index] for index in order],
        arrays["label"],
        label_names,
        arrays["is_correct"],
        {threat: arrays[heading] for threat, heading in zip(threats, headings, strict=True)},
        Distances(arrays["distance"], arrays["verdict"]) if has_distances else None,
    )


def name_threats(threats: Iterable[Threat], has_norms: bool) -> list[str]:
    return [format_threat(norm, eps) if has_norms else format_budget(eps) for norm, eps in threats]


def drop_skipped_images(run: Run, other: Run) -> Run:
    """Return `run` without the images that `other` could not read, unless none would remain."""
    skipped = {escape_name(escape_formula(each["file"])) for each in other.summary["skipped"]}
    rows = [row for row, file in enumerate(run.files) if file not in skipped]
    if len(rows) in (0, len(run.files)):
        return run
    distances = run.distances
    return replace(
        run,
        files=[run.files[row] for row in rows],
        labels=run.labels[rows],
        is_correct=run.is_correct[rows],
        verdicts={threat: verdicts[rows] for threat, verdicts in run.verdicts.items()},
        distances=distances and Distances(distances.values[rows], distances.verdicts[rows]),
        unpaired_count=len(run.files) - len(rows),
    )


def validate_comparable(before: Run, after: Run) -> None:
    if reason := _find_attack_difference(before, after) or _find_data_difference(before, after):
        raise ValueError(f"{before.path} and {after.path} are not comparable: {reason}")


def _find_attack_difference(before: Run, after: Run) -> str | None:
    first, second = (
        {name: run.settings.get(name) for name in (*ATTACK_OPTIONS, "target")}
        | {"method": run.method, "command": run.summary["command"].replace("demo", "evaluate")}
        for run in (before, after)
    )
    if is_union := before.is_union or after.is_union:  # The common threats are compared.
        del first["norm"]
    if changed := [f"{k} ({first[k]} and {second[k]})" for k in first if first[k] != second[k]]:
        return f"their attacks differ in {', '.join(changed)}; run both with the same options"
    if not find_common_threats(before, after):
        listed = " and ".join(" ".join(name_threats(r.verdicts, is_union)) for r in (before, after))
        noun, flag = ("threat", "--threat") if is_union else ("budget", "--eps")
        return f"they have no {noun} in common ({listed}); give both the same {flag}"
    return None


def _find_data_difference(before: Run, after: Run) -> str | None:
    if before.files != after.files:
        unpaired = sorted(set(before.files).symmetric_difference(after.files))
        return (
            f"they cover different images: {len(unpaired)} are in only one of them "
            f"({abbreviate_list(unpaired)})"
        )
    checksums = {run.summary.get("images_checksum") for run in (before, after)}
    if len(checksums - {None}) > 1 and not before.unpaired_count + after.unpaired_count:
        return "their images have the same names but different contents"
    if len(changed := np.flatnonzero(before.labels != after.labels)):
        has_no_labels = "predictions" in (before.settings["labels"], after.settings["labels"])
        examples = abbreviate_list([before.files[index] for index in changed[:4]])
        return f"{len(changed)} images have different labels ({examples})" + (
            "; a run without labels uses its model's predictions, so give both the same --labels"
            if has_no_labels
            else ""
        )
    return None


def find_common_threats(before: Run, after: Run) -> list[Threat]:
    if before.distances and after.distances:
        distances = np.concatenate([before.distances.values, after.distances.values])
        norm = before.settings["norm"]
        return [(norm, eps) for eps in choose_budgets(distances, norm)]
    return [threat for threat in after.verdicts if threat in before.verdicts]


def list_caveats(before: Run, after: Run) -> list[str]:
    notes = []
    if unpaired := sorted(before.verdicts.keys() ^ after.verdicts.keys()):
        is_union = before.is_union or after.is_union
        noun, listed = (
            "Threats" if is_union else "Budgets",
            ", ".join(name_threats(unpaired, is_union)),
        )
        notes.append(f"{noun} that only one run measured are not compared: {listed}.")
    if before.settings["size"] != after.settings["size"]:
        notes.append(
            f"The input sizes differ ({before.settings['size']} and {after.settings['size']}), so "
            "the same budget applies to different resolutions."
        )
    elif {before.settings.get("resized"), after.settings.get("resized")} == {None, True}:
        notes.append(
            "Only the run from the later release resized and cropped the images that already had "
            "the model's input size. If there are any, repeat the other run."
        )
    if unpaired_count := before.unpaired_count + after.unpaired_count:
        notes.append(f"Images that only one run could read are not compared: {unpaired_count}.")
    has_checksums = all("images_checksum" in run.summary for run in (before, after))
    if (unpaired_count or not has_checksums) and before.settings["files"] != after.settings[
        "files"
    ]:
        notes.append(
            "The runs have no checksums of the same images' contents, so the images are matched "
            "by name and label only."
        )
    if before.settings.get("surrogate") != after.settings.get("surrogate"):
        notes.append("The surrogates differ, so the attacks may differ in strength.")
    old_version, new_version = map(_get_cascade_version, (before, after))
    if before.method == "cascade" and old_version != new_version:
        notes.append(
            f"{'Before' if old_version < new_version else 'After'}: measured with an earlier, "
            "weaker cascade, which can overstate accuracy."
        )
    for name, run in ("Before", before), ("After", after):
        notes += [f"{name}: {note}" for note in run.summary["notes"]]
        if skipped_count := len(run.summary["skipped"]):
            notes.append(f"{name}: unreadable images, in none of the figures: {skipped_count}.")
    return notes


def _get_cascade_version(run: Run) -> int:
    """Each release that strengthened the cascade also added one of these keys."""
    return len({"images_checksum", "norms" if run.is_union else "audit"} & run.summary.keys())
