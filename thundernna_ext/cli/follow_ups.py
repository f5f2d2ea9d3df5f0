"""Runs the audit on a run's records. Its batches are checkpointed like any others."""

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np
import torch

from thundernna_ext.evaluation.batches import Batch as InputBatch
from thundernna_ext.evaluation.checks import Evidence
from thundernna_ext.runtime.audit import FollowUp

from .job import Batch, Job
from .pipeline import (
    create_records,
    group_by_shape,
    process_batches,
    report_model_errors,
    split_shard,
)
from .reporting.examples import create_quota
from .storage.checkpoint import Checkpoint
from .storage.directory import OutputDirectory
from .storage.records import Records, merge_records


def audit_records(
    job: Job, directory: OutputDirectory, records: Records, encoders: Executor
) -> Evidence:
    """Update `records` with the audit of `job`, which has one norm. All ranks must call it."""
    survivors = RecordedSurvivors(job, Checkpoint(directory, job), records, encoders)
    return survivors.evaluator.audit_survivors(survivors, directory.context, job.target)


class RecordedSurvivors:
    """The audit's `Survivors`. It updates `records`."""

    def __init__(
        self, job: Job, checkpoint: Checkpoint, records: Records, encoders: Executor
    ) -> None:
        self.job, self.checkpoint, self.records, self.encoders = job, checkpoint, records, encoders
        self.evaluator, self.quota = job.series[0].evaluator, create_quota(job, records.examples)

    def list_survivors(self) -> np.ndarray:
        if not self.records.columns:
            return np.empty((2, 0), int)
        return self.evaluator.list_survivors(self.records.to_results(), self.job.target)

    def attack(self, follow_up: FollowUp, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        job, checkpoint, key = self.job, self.checkpoint, follow_up.key
        remaining = np.setdiff1d(indices, checkpoint.load_records(key).list_indices())

        def attack_batch(batch: Batch) -> tuple[Records, dict[str, torch.Tensor]]:
            if reasons := [each for each in batch.items() if isinstance(each[1], str)]:
                index, reason = reasons[0]
                raise ValueError(f"{job.names[index]} can no longer be read: {reason}")
            parts = [self._attack_group(follow_up, each, indices) for each in group_by_shape(batch)]
            images = {name: image for _, each in parts for name, image in each.items()}
            return merge_records(records for records, _ in parts), images

        process_batches(
            job, checkpoint, self._list_batches(remaining), attack_batch, self.encoders, key
        )
        updates = checkpoint.load_records(key)
        if not updates.columns:
            return indices[:0], indices[:0]
        if follow_up.continuation is not None:
            checkpoint.discard_replaced_images(key, updates)
        attacked, fooled = (
            updates.columns["index"][updates.columns.pop(name)]
            for name in ("is_attacked", "is_fooled")
        )
        self.records.update(updates)
        return attacked, fooled

    def _list_batches(self, indices: np.ndarray) -> list[Sequence[int]]:
        """This rank's share. A model that mixes samples sees each in its original batch."""
        context, columns = self.checkpoint.directory.context, self.records.columns
        if not len(indices) or self.records.is_independent:
            return split_shard(self.job, context, indices)
        batches = np.unique(self.records.select(indices).columns["batch"])
        shard = batches[context.rank :: context.world_size]
        return [columns["index"][columns["batch"] == each].tolist() for each in shard]

    def _attack_group(
        self, follow_up: FollowUp, group: dict[int, torch.Tensor], drawn: np.ndarray
    ) -> tuple[Records, dict[str, torch.Tensor]]:
        job, earlier = self.job, self.records.select(np.array(list(group)))
        pixels = torch.stack(list(group.values())).to(job.device)
        inputs = job.convert_to_inputs(pixels, job.series[0].space)
        results = earlier.to_results(inputs.clone())
        batch = InputBatch(inputs, None, results.indices, None)
        is_drawn = torch.isin(results.indices, torch.from_numpy(drawn))
        with report_model_errors(job, pixels, results.indices):
            rows = self.evaluator.attack_survivors(batch, results, follow_up, is_drawn, job.target)
        # Only a success replaces the saved image, and what was computed from it.
        updates = Records.from_results([results])
        updates.columns = earlier.columns | updates.columns
        images: dict[str, torch.Tensor] = {}
        if follow_up.continuation is not None and len(rows[1]):
            fooled = [results.select(rows[1])]
            records, images = create_records(job, pixels[rows[1]], fooled, self.quota)
            updates.update(records)
        for name, each in zip(("is_attacked", "is_fooled"), rows, strict=True):
            updates.columns[name] = np.isin(np.arange(len(results)), each.numpy())
        return updates, images
