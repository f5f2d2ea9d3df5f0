"""The names in an output directory, and how to recognize the files that the command wrote."""

import csv
import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PROGRESS, IMAGES = ".progress", "images"
REPORT, SAMPLES, RESULTS = "report.html", "samples.csv", "results.json"
PERTURBATION_FILES = PATCH_FILE, ARRAY_FILE = "patch.png", "perturbation.npz"  # Of `universal`.
GROUND_TRUTH, DETECTIONS = "ground-truth.json", "detections-*.json"  # Of a detector.
DATA_FILE_PATTERNS = *PERTURBATION_FILES, GROUND_TRUTH, DETECTIONS
SETTINGS = f"{PROGRESS}/settings.json"
# Patterns near the start of every version of each file.
SIGNATURES = {
    RESULTS: (b'"format"', b'"command"', b'"samples"'),
    SAMPLES: (b"file,label,label_name,|^file,image_id,(objects,found@|found_before@)",),
    REPORT: (b"<!doctype html>", b'<link rel="icon" href="data:,">'),
}
Column = tuple[str, Iterable[Any]]  # The heading and cells of a column of samples.csv.


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in `path`, or an empty one if the file is missing or corrupt."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def is_command_output(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(4096)
    return all(re.search(signature, head) for signature in SIGNATURES[path.name])


def is_saved_image_directory(path: Path) -> bool:
    """Whether `path` holds the adversarial images of an earlier run."""
    if path.name != IMAGES:
        return False
    results = read_json(path.parent / RESULTS) if is_command_output(path.parent / RESULTS) else {}
    return (
        results.get("command") == "attack"
        or bool(results.get("settings", {}).get("save_images"))
        or has_format_1_attack(path.parent)
    )


def compute_checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def is_saved_file(path: Path) -> bool:
    """Whether `path` is an unchanged data file that the results.json beside it describes."""
    if not path.is_file() or not is_command_output(path.parent / RESULTS):
        return False
    results = read_json(path.parent / RESULTS)
    checksums = results.get("files") or {results.get("file"): results.get("file_checksum")}
    return path.name in checksums and checksums[path.name] == compute_checksum(path)


def has_format_1_attack(output_directory: Path) -> bool:
    """Whether it holds an interrupted `attack` of format 1, which wrote straight to images/."""
    settings = read_json(output_directory / SETTINGS)
    return settings.get("command") == "attack" and "format" not in settings


def read_saved_image_names(output_directory: Path) -> set[str]:
    """Return the paths that samples.csv lists as saved, escaped as by `escape_name`."""
    if not is_command_output(output_directory / SAMPLES):
        return set()
    with (output_directory / SAMPLES).open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        headings = [each for each in rows.fieldnames or () if each.startswith("adversarial_file")]
        return {row[heading] for row in rows for heading in headings if row[heading]}


def escape_name(name: str) -> str:
    """A file name can be any bytes, but the output files are UTF-8."""
    return name.encode(errors="backslashreplace").decode()
