"""Per-image results in columns, which take about 100 bytes for each image."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from thundernna_ext.evaluation import SampleResults

# The fields of `SampleResults`, by column.
_TENSOR_COLUMNS = {"index": "indices", "label": "labels", "clean": "clean_predictions"} | {
    name: name
    for name in (
        *("confidence", "distance", "verdicts", "predictions", "gradient_passes", "forward_passes"),
    )
}
_SHARED_COLUMNS = {"index", "label", "clean", "confidence", "batch"}  # Equal under every threat.


class Batching(NamedTuple):
    """Determines which images share a batch."""

    batch_size: int
    process_count: int


@dataclass
class Records:
    """The columns `verdicts` and `predictions` are [N, B], over the budgets of every series.
    With `--threat`, each norm has its own columns instead; see `join_threats`."""

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    skipped: dict[int, str] = field(default_factory=dict)  # the reason, by index
    examples: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    batching: Batching | None = None  # Of the run that attacked the first of these images.

    @classmethod
    def from_results(cls, all_results: Sequence[SampleResults]) -> Records:
        """Join the results of several series on the same images."""
        first = all_results[0]
        tensors = {name: getattr(first, source) for name, source in _TENSOR_COLUMNS.items()}
        for name in ("verdicts", "predictions"):
            tensors[name] = torch.cat([getattr(each, name) for each in all_results], 1)
        for name in ("gradient_passes", "forward_passes"):
            tensors[name] = sum(getattr(each, name) for each in all_results)
        columns = {name: tensor.numpy() for name, tensor in tensors.items()}
        columns["fooled_by"] = _create_text_column(attack or "" for attack in first.attacks)
        return cls(columns, notes=[note for each in all_results for note in each.notes])

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Records:
        columns = {
            name: _create_text_column(cells) if name.startswith("fooled_by") else np.array(cells)
            for name, cells in value["columns"].items()
        }
        skipped = {int(index): reason for index, reason in value["skipped"].items()}
        batching = Batching(*value["batching"]) if value.get("batching") else None
        return cls(columns, skipped, value["examples"], value["notes"], value["seconds"], batching)

    @property
    def is_independent(self) -> bool:
        """Whether no image has to share its batch with another."""
        return not self.columns or np.array_equal(self.columns["batch"], self.columns["index"])

    def to_results(self, adversarial: torch.Tensor | None = None) -> SampleResults:
        """The inverse of `from_results`, for one series."""
        tensors = (torch.tensor(self.columns[name]) for name in _TENSOR_COLUMNS)
        fields: dict[str, Any] = dict(zip(_TENSOR_COLUMNS.values(), tensors, strict=True))
        attacks = [attack or None for attack in self.columns["fooled_by"]]
        fields["is_independent"] = self.is_independent
        return SampleResults(**fields, attacks=attacks, adversarial=adversarial)

    def select(self, indices: np.ndarray) -> Records:
        """The columns of the images at `indices`."""
        rows = self.columns["index"].searchsorted(indices)
        return Records({name: cells[rows] for name, cells in self.columns.items()})

    def split_threats(self, names: Sequence[str]) -> list[Records]:
        """The inverse of `join_threats`. Each gets an even share of the seconds."""
        return [
            replace(
                self,
                columns={
                    heading.partition("@")[0]: cells
                    for heading, cells in self.columns.items()
                    if heading.partition("@")[2] in ("", name)
                },
                examples=[each for each in self.examples if each.get("threat", "") == name],
                seconds=self.seconds / len(names),
            )
            for name in names
        ]

    def update(self, other: Records) -> None:
        """Replace the rows and the examples of the images that `other` holds."""
        rows = self.columns["index"].searchsorted(other.columns["index"])
        for name, cells in other.columns.items():
            self.columns[name][rows] = cells
        examples = {each["file"]: each for each in self.examples + other.examples}
        self.examples = list(examples.values())
        self.notes = list(dict.fromkeys(self.notes + other.notes))
        self.seconds += other.seconds

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"columns": {k: cells.tolist() for k, cells in self.columns.items()}}

    def list_indices(self) -> np.ndarray:
        """Return the indices of the attacked and the skipped images."""
        return np.concatenate([self.columns.get("index", []), list(self.skipped)]).astype(int)

    def find_missing_indices(self, image_count: int) -> Any:
        return np.setdiff1d(np.arange(image_count), self.list_indices())


def join_threats(records_by_name: Mapping[str, Records]) -> Records:
    """Join records of the same images, by `Job.threat_name`. It becomes a suffix of the columns."""
    joined = Records()
    for name, records in records_by_name.items():
        for heading, cells in records.columns.items():
            is_shared = not name or heading in _SHARED_COLUMNS
            joined.columns[heading if is_shared else f"{heading}@{name}"] = cells
        joined.examples += records.examples
        joined.notes += records.notes
    return joined


def merge_records(parts: Iterable[Records]) -> Records:
    """Concatenate records, in the order of their indices."""
    merged, tables = Records(), []
    for part in parts:
        tables += [part.columns] if part.columns else []
        merged.skipped |= part.skipped
        merged.examples += part.examples
        merged.notes = list(dict.fromkeys(merged.notes + part.notes))
        merged.seconds += part.seconds
        merged.batching = merged.batching or part.batching
    if tables:
        order = np.concatenate([table["index"] for table in tables]).argsort()
        merged.columns = {
            k: np.concatenate([table[k] for table in tables])[order] for k in tables[0]
        }
    return merged


def _create_text_column(cells: Iterable[str]) -> np.ndarray:
    return np.array([sys.intern(cell) for cell in cells], dtype=object)
