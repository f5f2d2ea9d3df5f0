"""Reads two detectors' finished runs, and pairs their images."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from thundernna_ext.evaluation.budgets import format_budget

from ...diff.runs import read_summary
from ...inputs.discovery import abbreviate_list
from ...series import ATTACK_OPTIONS
from ...storage.layout import RESULTS, is_saved_file
from ..annotations import Annotations
from ..coco_files import get_detections_name, read_detections, read_ground_truth


@dataclass(frozen=True)
class Run:
    path: Path
    summary: dict[str, Any]
    annotations: Annotations

    @property
    def budgets(self) -> dict[float, dict[str, Any]]:
        return {each["eps"]: each for each in self.summary["budgets"]}

    @property
    def objects(self) -> dict[str, np.ndarray]:
        """By file name."""
        names = (each.file_name for each in self.annotations.images)
        return dict(zip(names, self.annotations.objects, strict=True))

    def list_image_fields(self, files: Collection[str], *names: str) -> list[dict[str, Any]]:
        by_file = {each.file_name: each for each in self.annotations.images}
        return [by_file[file].model_dump(include=set(names)) for file in files]

    def load_detections(self, eps: float | None, files: Collection[str]) -> list[list[np.ndarray]]:
        """Those of `files`: first with none in the masked images, and then all if any is masked."""
        arrays = read_detections(self.path / get_detections_name(eps), self.annotations)
        by_file = dict(zip(self.objects, arrays, strict=True))
        masked = set() if eps is None else set(self.budgets[eps]["masked_files"])
        unmasked = [by_file[name][: 0 if name in masked else None] for name in files]
        return (
            [unmasked]
            if masked.isdisjoint(files)
            else [unmasked, [by_file[name] for name in files]]
        )


def read_run(path: Path) -> Run:
    summary = read_summary(path)
    if summary.get("task") != "detection":
        raise ValueError(f"{path} is a run of a classifier, not of a detector like the other")
    for name in summary["files"]:
        if not is_saved_file(path / name):
            raise ValueError(f"{path / name} is missing or has changed since {RESULTS} was written")
    return Run(path, summary, read_ground_truth(path))


def pair_images(before: Run, after: Run) -> dict[str, np.ndarray]:
    """Return the objects of each image that both could read. Raise if they are incomparable."""
    old, new = before.objects, after.objects
    common = {name: rows for name, rows in new.items() if name in old}
    skipped = {each["file"] for run in (before, after) for each in run.summary["skipped"]}
    first, second = (run.summary["attack"]["settings"] for run in (before, after))
    changed = [k for k in (*ATTACK_OPTIONS, "score_threshold") if first.get(k) != second.get(k)]
    if changed:
        listed = ", ".join(f"{k} ({first.get(k)} and {second.get(k)})" for k in changed)
        reason = f"their attacks differ in {listed}; run both with the same options"
    elif ("surrogate" in first) != ("surrogate" in second):
        reason = "only one has a --surrogate; run both with the same options"
    elif before.budgets.keys().isdisjoint(after.budgets):
        reason = "they have no budget in common; give both the same --eps"
    elif (unpaired := sorted((old.keys() ^ new.keys()) - skipped)) or not common:
        reason = f"they cover different images ({abbreviate_list(unpaired)})"
    elif _differ_in(before, after, common, "sha256"):
        reason = "their images have the same names but different contents"
    elif _differ_in(before, after, common, "width", "height"):
        reason = "their annotations declare different image sizes"
    elif before.annotations.categories != after.annotations.categories or not all(
        np.array_equal(old[name], rows) for name, rows in common.items()
    ):
        reason = "their annotations have different objects or categories"
    else:
        return common
    raise ValueError(f"{before.path} and {after.path} are not comparable: {reason}")


def _differ_in(before: Run, after: Run, files: Collection[str], *names: str) -> bool:
    return before.list_image_fields(files, *names) != after.list_image_fields(files, *names)


def list_caveats(before: Run, after: Run) -> list[str]:
    notes = []
    if budgets := sorted(before.budgets.keys() ^ after.budgets.keys()):
        listed = ", ".join(map(format_budget, budgets))
        notes.append(f"Budgets that only one run measured are not compared: {listed}.")
    if count := len(before.objects.keys() ^ after.objects.keys()):
        notes.append(f"Images that only one run could read are not compared: {count}.")
    if before.summary["settings"]["size"] != after.summary["settings"]["size"]:
        notes.append("The input sizes differ, so the same budget applies to different resolutions.")
    if before.summary["settings"]["surrogate"] != after.summary["settings"]["surrogate"]:
        notes.append("The surrogates differ, so the attacks may differ in strength.")
    for name, run in ("Before", before), ("After", after):
        notes += [f"{name}: {note}" for note in run.summary["notes"]]
    return notes
