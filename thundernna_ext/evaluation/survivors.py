"""Holds an evaluation's survivors until their audit, since a loader may not repeat its samples."""

import pickle
from collections.abc import Callable, Iterator, Sequence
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
    survivors: list[np.ndarray]  # For each evaluator; see `list_survivors`.
    results_offsets: list[int]  # Likewise.
    batch_offset: int | None  # None without survivors.
    objects: dict[str, Any]  # Per-sample arguments other than tensors, which keep their identity.


class SurvivorStore:
    """Holds a sample, with every evaluator's results, if it has survived any of them. If
    `is_ordered`, results leave it as whole batches, in the order in which they came. `bind_kwargs`
    gives a batch its `ModelKwargs`."""

    def __init__(
        self,
        evaluators: Sequence[Evaluator],
        file: IO[bytes],
        bind_kwargs: Callable[[Batch], Any],
        is_ordered: bool,
    ) -> None:
        self.evaluators, self.file = evaluators, file
        self.bind_kwargs, self.is_ordered = bind_kwargs, is_ordered
        self.entries: list[_Entry] = []

    def hold(self, batch: Batch, all_results: list[SampleResults]) -> list[SampleResults] | None:
        """Returns the results that are final already, if there are any."""
        masks = map(Evaluator.find_survivors, self.evaluators, all_results)
        is_survivor, final = torch.stack(list(masks)).any(0), None
        if not is_survivor.any() and not (self.is_ordered and self.entries):
            return all_results
        if not self.is_ordered and all_results[0].is_independent and not is_survivor.all():
            final = [each.select(find_indices(~is_survivor)) for each in all_results]
            rows = find_indices(is_survivor)
            batch, all_results = batch.select(rows), [each.select(rows) for each in all_results]
        objects = {k: v for k, v in batch.model_kwargs.items() if not isinstance(v, torch.Tensor)}
        stored = replace(
            batch, labels=None, model_kwargs=batch.model_kwargs | dict.fromkeys(objects)
        )
        survivors = list(map(Evaluator.list_survivors, self.evaluators, all_results))
        batch_offset = self.write(stored) if is_survivor.any() else None
        offsets = list(map(self.write, all_results))
        self.entries.append(_Entry(survivors, offsets, batch_offset, objects))
        return final

    def release(self) -> Iterator[list[SampleResults]]:
        return (list(map(self.read, entry.results_offsets)) for entry in self.entries)

    def write(self, value: object) -> int:
        offset = self.file.seek(0, 2)
        pickle.dump(value, self.file)
        return offset

    def read(self, offset: int) -> Any:
        self.file.seek(offset)
        return pickle.load(self.file)


@dataclass
class StoredSurvivors:
    """The audit's `Survivors`, for one of the store's evaluators."""

    store: SurvivorStore
    evaluator_index: int
    context: DistributedContext

    def list_survivors(self) -> np.ndarray:
        parts = [entry.survivors[self.evaluator_index] for entry in self.store.entries]
        rows = [self._gather([each[row] for each in parts]) for row in (0, 1)]
        return np.stack(rows)

    def attack(self, follow_up: FollowUp, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        store, index = self.store, self.evaluator_index
        evaluator, attacked, fooled = store.evaluators[index], [], []
        for entry in store.entries:
            if entry.batch_offset is None or not np.isin(entry.survivors[index][0], indices).any():
                continue
            batch, results = map(store.read, (entry.batch_offset, entry.results_offsets[index]))
            batch.model_kwargs |= entry.objects
            batch.model_kwargs = store.bind_kwargs(batch)
            is_drawn = torch.isin(results.indices, torch.from_numpy(indices))
            rows = evaluator.attack_survivors(batch, results, follow_up, is_drawn)
            attacked.append(results.indices[rows[0]].numpy())
            fooled.append(results.indices[rows[1]].numpy())
            entry.survivors[index] = evaluator.list_survivors(results)
            entry.results_offsets[index] = store.write(results)
        return self._gather(attacked), self._gather(fooled)

    def _gather(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(self.context.all_gather(np.concatenate([np.empty(0, int), *parts])))
