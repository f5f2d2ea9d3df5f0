"""Converts the checkpoint of a run that was interrupted under format 1.

Its hash of the files includes modification times, which copying changes. So each stored row is
verified against the image instead: by its label, clean prediction and confidence.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thundernna_ext.evaluation import Verdict

from ..inputs.images import convert_to_float
from ..job import Job
from .directory import NEW, OutputDirectory
from .layout import IMAGES, PROGRESS, read_json
from .records import Records

EMPTY_HASH = hashlib.sha256().hexdigest()
FORMAT_1_CASCADE = "earlier cascade"
# A confidence within the first tolerance verifies its row. Up to the second, the difference may be
# another device's rounding, so the image is attacked again, as it is if the confidence saturates.
MATCH_TOLERANCE, ROUNDING_TOLERANCE, SATURATED_CONFIDENCE = 1e-5, 1e-2, 0.9999

Row = dict[str, Any]


def convert_parts(job: Job, directory: OutputDirectory) -> dict[Path, Records] | None:
    """Return the rows to keep from each part, or None if a row contradicts this job."""
    converted = {}
    for path in sorted((directory.path / PROGRESS).glob("*.part")):
        part = read_json(path)
        if "columns" in part:  # converted before an interruption
            converted[path] = Records.from_json(part)
            continue
        rows = _verify_rows(job, part.get("rows", []))
        if rows is None:
            return None
        if job.series[0].method == "cascade":  # Today's cascade may break the survivors.
            rows = [row for row in rows if max(row["verdicts"]) <= Verdict.FOOLED]
        if job.output_names:
            rows = [row for row in rows if _has_image(job, directory, row["index"])]
        converted[path] = _convert_rows(job, rows, part)
    return converted


def replace_parts(job: Job, directory: OutputDirectory, parts: dict[Path, Records]) -> None:
    for path, records in parts.items():
        indices = records.list_indices()
        for index in indices if job.output_names else ():
            name = f"{IMAGES}/{job.output_names[index]}"
            if (directory.path / name).exists():
                directory.stage_file(name, (directory.path / name).read_bytes())
        if len(indices):
            # A part is named after its first index, which a later batch may now begin with.
            directory.write_atomically(
                f"{PROGRESS}/{path.name}", json.dumps(records.to_json()).encode()
            )
            path.replace(path.with_name(f"{indices.min():012}.part"))
        else:
            path.unlink()
    delete_unrecorded_images(job, directory)
    print("Resuming a run of format 1: verified rows are kept, except a cascade's survivors.")


def delete_unrecorded_images(job: Job, directory: OutputDirectory) -> None:
    """Delete the images that the interrupted run wrote to images/ and no samples.csv lists."""
    for name in job.output_names if job.arguments.command == "attack" else ():
        (directory.path / IMAGES / name).unlink(missing_ok=True)


def _has_image(job: Job, directory: OutputDirectory, index: int) -> bool:
    name = f"{IMAGES}/{job.output_names[index]}"
    return any(os.path.exists(root / name) for root in (directory.path, directory.path / NEW))


def _verify_rows(job: Job, rows: list[Row]) -> list[Row] | None:
    if any(row["index"] >= len(job.names) for row in rows):
        return None
    verified = []
    for row, pixels in zip(rows, job.load_images(row["index"] for row in rows), strict=True):
        labels = job.labels.values
        if isinstance(pixels, str) or (labels is not None and labels[row["index"]] != row["label"]):
            return None
        probabilities = _compute_probabilities(job, pixels)
        error = max(
            abs(float(value) - row["confidence"])
            for value in (probabilities[row["clean"] % len(probabilities)], probabilities.max())
        )
        if error <= MATCH_TOLERANCE and row["confidence"] < SATURATED_CONFIDENCE:
            verified.append(row)
        # A randomised model never repeats its confidence.
        elif error > ROUNDING_TOLERANCE and torch.allclose(
            probabilities, _compute_probabilities(job, pixels)
        ):
            return None
    return verified


def _compute_probabilities(job: Job, pixels: Tensor) -> Tensor:
    images = convert_to_float(pixels)[None].to(job.device)
    return job.classifier.compute_logits(images)[0].softmax(0)


def _convert_rows(job: Job, rows: list[Row], part: dict[str, Any]) -> Records:
    method = job.series[0].method
    method = FORMAT_1_CASCADE if method == "cascade" else method
    for row in rows:
        row["fooled_by"] = method if Verdict.FOOLED in row["verdicts"] else ""
        row |= {"distance": math.nan, "gradient_passes": 0, "forward_passes": 0}
    names = {job.names[row["index"]] for row in rows}
    return Records.from_json(
        {
            "columns": {key: [row[key] for row in rows] for key in (rows[0] if rows else ())},
            "skipped": {},
            "examples": [each for each in part.get("examples", []) if each["file"] in names],
            "notes": [],
            "seconds": part.get("seconds", 0.0),
        }
    )
