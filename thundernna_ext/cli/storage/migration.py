"""Converts the checkpoint of a run that was interrupted under an earlier format.

Format 1 hashed modification times, which copying changes, so each of its rows is verified against
the image instead: by its label, clean prediction and confidence. Formats 1 and 2 never resized an
image of the model's size, and decoded some files differently; those images are attacked again.
"""

import hashlib
import json
import math
from typing import Any

import torch
from torch import Tensor

from thundernna_ext.evaluation import Verdict

from ..job import Job
from .directory import NEW, OutputDirectory
from .layout import IMAGES, PROGRESS, read_json

EMPTY_HASH = hashlib.sha256().hexdigest()
FORMAT_1_CASCADE = "earlier cascade"
CHANGED_DECODER_SUFFIXES = ".tif", ".tiff", ".pgm", ".pnm", ".ppm", ".jp2"
# A confidence within the first tolerance verifies its row. Up to the second, the difference may be
# another device's rounding, so the image is attacked again, as it is if the confidence saturates.
MATCH_TOLERANCE, ROUNDING_TOLERANCE, SATURATED_CONFIDENCE = 1e-5, 1e-2, 0.9999

Row = dict[str, Any]


class _MismatchError(Exception):
    """A stored row contradicts the job."""


def convert_settings(stored: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """Take from `current` the values that the stored format lacks or cannot verify."""
    stored = {key: current[key] for key in ("resized", "transfer_resized")} | stored
    if "format" in stored:
        return stored
    # Format 1 hashed no weights of a function.
    keys = ["files", "probe"] + ["weights"] * (stored["weights"] == EMPTY_HASH)
    return stored | {key: current[key] for key in keys} | {"format": 1}


def convert_parts(job: Job, directory: OutputDirectory, stored_format: int) -> bool:
    """Keep the valid rows of each part. Return False, with no change, if one contradicts `job`."""
    parts = {path: read_json(path) for path in (directory.path / PROGRESS).glob("*.part")}
    try:
        kept = {path: _select_rows(job, directory, part) for path, part in parts.items()}
    except _MismatchError:
        return False
    for path, rows in kept.items():
        dropped = set(parts[path].get("columns", {}).get("index", ())) - {r["index"] for r in rows}
        for index in dropped if job.output_names else ():
            (directory.path / NEW / IMAGES / job.output_names[index]).unlink(missing_ok=True)
        if not rows:
            path.unlink()
            continue
        for row in rows if stored_format == 1 and job.output_names else ():
            name = f"{IMAGES}/{job.output_names[row['index']]}"
            if (directory.path / name).exists():
                directory.stage_file(name, (directory.path / name).read_bytes())
        content = json.dumps(_create_part(job, rows, parts[path]))
        directory.write_atomically(f"{PROGRESS}/{path.name}", content.encode())
        # A part is named after its first index, which a later batch may now begin with.
        path.replace(path.with_name(f"{min(row['index'] for row in rows):012}.part"))
    if stored_format == 1:
        delete_unrecorded_images(job, directory)
    print(
        f"Converted a run of format {stored_format}: valid rows stay, except a cascade's survivors."
    )
    return True


def delete_unrecorded_images(job: Job, directory: OutputDirectory) -> None:
    """Delete the images that the interrupted run wrote to images/ and no samples.csv lists."""
    for name in job.output_names if job.arguments.command == "attack" else ():
        (directory.path / IMAGES / name).unlink(missing_ok=True)


def _select_rows(job: Job, directory: OutputDirectory, part: dict[str, Any]) -> list[Row]:
    method, columns = job.series[0].method, part.get("columns", {})
    cells = zip(*columns.values(), strict=True)
    rows = part.get("rows") or [dict(zip(columns, row, strict=True)) for row in cells]
    rows = [row for row in rows if _is_row_valid(job, row, is_input_verified=bool(columns))]
    if method == "cascade":  # The current cascade may fool the survivors.
        rows = [row for row in rows if max(row["verdicts"]) <= Verdict.FOOLED]
        method = FORMAT_1_CASCADE
    for row in rows:
        row["batch"] = row["index"]
        if not columns:
            row["fooled_by"] = method if Verdict.FOOLED in row["verdicts"] else ""
            row |= {"distance": math.nan, "gradient_passes": 0, "forward_passes": 0}
    return [row for row in rows if not job.output_names or _has_image(job, directory, row["index"])]


def _has_image(job: Job, directory: OutputDirectory, index: int) -> bool:
    name = f"{IMAGES}/{job.output_names[index]}"
    return any((root / name).exists() for root in (directory.path, directory.path / NEW))


def _is_row_valid(job: Job, row: Row, is_input_verified: bool) -> bool:
    index, labels = row["index"], job.labels.values
    if index >= len(job.names) or (labels is not None and labels[index] != row["label"]):
        raise _MismatchError
    size = sorted(job.dataset.read_stored_size(job.labels.indices[index]))
    classifiers = job.classifier, *job.transfer_classifiers.values()
    if any(each.resizes and sorted(each.size or ()) == size for each in classifiers):
        return False
    has_new_decoder = job.names[index].lower().endswith(CHANGED_DECODER_SUFFIXES)
    if is_input_verified and not has_new_decoder:
        return True
    pixels = job.load_images([index])[index]
    if isinstance(pixels, str):
        if has_new_decoder:
            return False
        raise _MismatchError
    probabilities = _compute_probabilities(job, pixels)
    error = max(
        abs(float(value) - row["confidence"])
        for value in (probabilities[row["clean"] % len(probabilities)], probabilities.max())
    )
    # A randomized model never repeats its confidence.
    is_different = error > ROUNDING_TOLERANCE and not has_new_decoder
    if is_different and torch.allclose(probabilities, _compute_probabilities(job, pixels)):
        raise _MismatchError
    return error <= MATCH_TOLERANCE and row["confidence"] < SATURATED_CONFIDENCE


def _compute_probabilities(job: Job, pixels: Tensor) -> Tensor:
    images = job.convert_to_inputs(pixels[None].to(job.device), "pixels")
    return job.classifier.compute_logits(images)[0].softmax(0)


def _create_part(job: Job, rows: list[Row], stored: dict[str, Any]) -> dict[str, Any]:
    """Skipped images are left out, so that they are read again."""
    names = {job.names[row["index"]] for row in rows}
    return {
        "columns": {key: [row[key] for row in rows] for key in rows[0]},
        "skipped": {},
        "examples": [each for each in stored.get("examples", []) if each["file"] in names],
        "notes": stored.get("notes", []),
        "seconds": stored.get("seconds", 0.0),
    }
