"""The finished batches of a run, which outlive the process so that the run can resume."""

import json
from pathlib import PurePath
from typing import Any

import numpy as np

from ..inputs.fingerprint import compute_probe_logits
from ..job import Job
from . import migration
from .directory import NEW, OutputDirectory
from .layout import IMAGES, PROGRESS, SETTINGS, has_format_1_attack, read_json
from .records import Records, merge_records

CHECKPOINT_FORMAT = 3
# Relative to the largest logit. Another kind of device rounds differently, as TF32 does.
PROBE_TOLERANCE, CROSS_DEVICE_PROBE_TOLERANCE = 1e-4, 2e-2


class Checkpoint:
    def __init__(self, directory: OutputDirectory, job: Job) -> None:
        self.directory, self.job = directory, job

    def resume_or_create(self) -> None:
        """Raise if the directory holds another run's checkpoint. All ranks must call it."""
        probe = compute_probe_logits(self.job.classifier, self.job.first_image)
        settings = json.loads(json.dumps(self.job.settings))
        all_settings = self.directory.context.all_gather(settings)
        if changed := [key for key in settings if all_settings[0][key] != settings[key]]:
            raise ValueError(
                f"the ranks differ in: {', '.join(changed)}. Give every rank the same command, "
                "images, labels and weights"
            )
        if self.directory.is_owner:
            self._prepare(settings, {"logits": probe, "device": self.job.device.type})
        self.directory.context.barrier()

    def _prepare(self, settings: dict[str, Any], probe: dict[str, Any]) -> None:
        directory = self.directory
        stored = read_json(directory.path / SETTINGS)
        if directory.overwrite or not stored:
            if has_format_1_attack(directory.path):
                migration.delete_unrecorded_images(self.job, directory)
            directory.discard_progress()
        else:
            stored = migration.convert_settings(stored, settings | {"probe": probe})
            self._refuse_changes(_find_changed_keys(stored, settings))
            if not _is_same_output(stored["probe"], probe):
                self._refuse_changes(["the model's outputs"])
            if stored["format"] == CHECKPOINT_FORMAT:
                return
            if not migration.convert_parts(self.job, directory, stored["format"]):
                self._refuse_changes(["images, labels or weights"])
        content = {"format": CHECKPOINT_FORMAT, **settings, "probe": probe}
        directory.write_atomically(SETTINGS, json.dumps(content).encode())

    def _refuse_changes(self, changed: list[str]) -> None:
        if changed:
            raise ValueError(
                f"{self.directory.path} holds an interrupted run that differs in: "
                f"{', '.join(changed)}. Repeat its command to resume it, choose another --out, or "
                "pass --overwrite to discard it"
            )

    def save_records(self, records: Records, key: str = "") -> None:
        """A `key` names one of the audit's attacks, whose records replace earlier ones."""
        name = f"{PROGRESS}/{records.list_indices().min():012}{self._get_suffix(key)}"
        self.directory.write_atomically(name, json.dumps(records.to_json()).encode())

    def load_records(self, key: str = "") -> Records:
        """Return what every rank has saved so far. All ranks must call it."""
        self.directory.context.barrier()
        return merge_records(self.directory.context.all_gather(self._load_local_records(key)))

    def _load_local_records(self, key: str) -> Records:
        directory, pattern = self.directory, f"*{self._get_suffix(key)}"
        paths = (directory.path / PROGRESS).glob(pattern) if directory.is_owner else []
        # A part that a power cut left empty is ignored, so its images are attacked again.
        return merge_records(map(Records.from_json, filter(None, map(read_json, sorted(paths)))))

    def discard_replaced_images(self, key: str, updates: Records) -> None:
        """Delete this disk's copy of each image that `updates` replaced on another disk."""
        if self.job.output_names and self.directory.is_owner:
            replaced = updates.columns["index"][updates.columns["is_fooled"]]
            for index in np.setdiff1d(replaced, self._load_local_records(key).list_indices()):
                path = self.directory.path / NEW / IMAGES / self.job.get_output_name(index)
                path.unlink(missing_ok=True)

    def load_complete_records(self) -> Records:
        """Like `load_records`, but raise unless every image appears exactly once."""
        records, image_count = self.load_records(), len(self.job.names)
        staged_count = sum(self.directory.context.all_gather(self.directory.count_staged_images()))
        if missing_count := len(records.find_missing_indices(image_count)):
            raise ValueError(
                f"the results of {missing_count} of {image_count} images are missing from "
                f"{self.directory.path / PROGRESS}; repeat the command without --overwrite"
            )
        saved_count = image_count - len(records.skipped) if self.job.output_names else 0
        saved_count *= len(self.job.split_threats())
        if len(records.list_indices()) != image_count or staged_count < saved_count:
            raise ValueError(
                f"{self.directory.path / PROGRESS} has duplicate results or lacks saved images; "
                "pass --overwrite to start afresh"
            )
        return records

    def _get_suffix(self, key: str) -> str:
        threat = self.job.threat_name and f".{self.job.threat_name}"
        return f"{threat}.{key}.audit" if key else ".part"


def _find_changed_keys(stored: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    # A model file may move with the run, since its weights and outputs are compared.
    stored, settings = (
        each | {"model": PurePath(each["model"]).name} for each in (stored, settings)
    )
    return [key for key in settings if stored.get(key) != settings[key]]


def _is_same_output(stored: dict[str, Any], probe: dict[str, Any]) -> bool:
    if stored["logits"] is None or probe["logits"] is None:
        return stored["logits"] == probe["logits"]
    expected, actual = np.array(stored["logits"]), np.array(probe["logits"])
    is_same_device = stored["device"] == probe["device"]
    tolerance = PROBE_TOLERANCE if is_same_device else CROSS_DEVICE_PROBE_TOLERANCE
    return expected.shape == actual.shape and bool(
        abs(expected - actual).max() <= tolerance * abs(expected).max()
    )
