"""Holds an evaluation's survivors until their audit, since a loader may not repeat its samples."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
import torch

from ..core.batch import find_indices
from ..runtime.audit import FollowUp
from .batches import Batch
from .distributed import DistributedContext
from .driver import Evaluator
from .samples import SampleResults

MEMORY_BYTE_COUNT = 2**26  # Beyond this, they move to a temporary file.


@dataclass
class _Entry:
    survivors: np.ndarray  # See `list_survivors`.
    batch_offset: int | None  # None without survivors.
    results_offset: int
    objects: dict[str, Any]  # Per-sample arguments other than tensors, which keep their identity.


class SurvivorStore:
    """The audit's `Survivors`. If `is_ordered`, results leave it as whole batches, in the order in
    which they came. `bind_kwargs` gives a batch its `ModelKwargs`."""

    def __init__(
        self,
        evaluator: Evaluator,
        context: DistributedContext,
        file: IO[bytes],
        bind_kwargs: Callable[[Batch], Any],
        is_ordered: bool,
    ) -> None:
        self.evaluator, self.context, self.file = evaluator, context, file
        self.bind_kwargs, self.is_ordered = bind_kwargs, is_ordered
        self.entries: list[_Entry] = []

    def hold(self, batch: Batch, results: SampleResults) -> SampleResults | None:
        """Returns the results that are final already, if there are any."""
        is_survivor, final = self.evaluator.find_survivors(results), None
        if not is_survivor.any() and not (self.is_ordered and self.entries):
            return results
        if not self.is_ordered and results.is_independent and not is_survivor.all():
            final, rows = results.select(find_indices(~is_survivor)), find_indices(is_survivor)
            batch, results = batch.select(rows), results.select(rows)
        objects = {k: v for k, v in batch.model_kwargs.items() if not isinstance(v, torch.Tensor)}
        stored = replace(
            batch, labels=None, model_kwargs=batch.model_kwargs | dict.fromkeys(objects)
        )
        offsets = self._write(stored) if is_survivor.any() else None, self._write(results)
        self.entries.append(_Entry(self.evaluator.list_survivors(results), *offsets, objects))
        return final

    def release(self) -> Iterator[SampleResults]:
        return (self._read(entry.results_offset) for entry in self.entries)

    def list_survivors(self) -> np.ndarray:
        return np.stack(
            [self._gather([each.survivors[i] for each in self.entries]) for i in (0, 1)]
        )

    def attack(self, follow_up: FollowUp, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        attacked, fooled = [], []
        for entry in self.entries:
            if entry.batch_offset is None or not np.isin(entry.survivors[0], indices).any():
                continue
            batch, results = self._read(entry.batch_offset), self._read(entry.results_offset)
            batch.model_kwargs |= entry.objects
            batch.model_kwargs = self.bind_kwargs(batch)
            is_drawn = torch.isin(results.indices, torch.from_numpy(indices))
            rows = self.evaluator.attack_survivors(batch, results, follow_up, is_drawn)
            attacked.append(results.indices[rows[0]].numpy())
            fooled.append(results.indices[rows[1]].numpy())
            entry.survivors = self.evaluator.list_survivors(results)
            entry.results_offset = self._write(results)
        return self._gather(attacked), self._gather(fooled)

    def _gather(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(self.context.all_gather(np.concatenate([np.empty(0, int), *parts])))

    def _write(self, value: object) -> int:
        offset = self.file.seek(0, 2)
        pickle.dump(value, self.file)
        return offset

    def _read(self, offset: int) -> Any:
        self.file.seek(offset)
        return pickle.load(self.file)
