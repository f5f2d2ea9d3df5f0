"""The main loop: decode the next batch and save the previous one while this one is attacked."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched, chain

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from thundernna_ext.evaluation import SampleResults
from thundernna_ext.evaluation.distributed import DistributedContext
from thundernna_ext.evaluation.driver import evaluate_threats

from .inputs.images import encode_losslessly
from .job import Batch, Job
from .reporting.examples import create_examples, create_quota
from .reporting.selection import ExampleQuota
from .storage.checkpoint import Checkpoint
from .storage.layout import IMAGES
from .storage.records import Batching, Records, join_threats, merge_records

type BatchAttack = Callable[[Batch], tuple[Records, dict[str, Tensor]]]


def attack_remaining_images(
    job: Job, checkpoint: Checkpoint, encoders: Executor, attack: BatchAttack | None = None
) -> None:
    """Attack this rank's shard of the images that the checkpoint does not hold yet.
    `attack` replaces `attack_batch`, for a model that is no classifier."""
    context, finished = checkpoint.directory.context, checkpoint.load_records()
    remaining = finished.find_missing_indices(len(job.names))
    quotas = (
        {}
        if attack
        else {
            each.threat_name: create_quota(each, finished.examples) for each in job.split_threats()
        }
    )
    batching = _select_batching(job, context, finished)
    job.batch_size = batching.batch_size
    # The batches of an uninterrupted run, less the finished images.
    pending = set(remaining.tolist())
    all_batches = split_shard(job, context, np.arange(len(job.names)))
    batches = [indices for each in all_batches if (indices := sorted(pending.intersection(each)))]
    if len(remaining) < len(job.names) and context.rank == 0:
        finished_count = len(job.names) - len(remaining)
        print(f"Resuming: {finished_count} of {len(job.names)} images are done.", flush=True)

    def attack_next(batch: Batch) -> tuple[Records, dict[str, Tensor]]:
        records, adversarial = attack(batch) if attack else attack_batch(job, batch, quotas)
        records.batching = batching
        return records, adversarial

    process_batches(job, checkpoint, batches, attack_next, encoders)


def _select_batching(job: Job, context: DistributedContext, finished: Records) -> Batching:
    """A model that mixes samples keeps the batch size and the process count of `finished`. Its
    batches may have been too small to show that, so the model is probed."""
    requested, stored = Batching(job.batch_size, context.world_size), finished.batching
    if not stored or stored == requested:
        return requested
    image_count = min(max(requested.batch_size, min(stored.batch_size, 2)), 4)
    if finished.is_independent and job.probe_independence(image_count):
        return requested
    if Batching(job.arguments.batch_size or stored.batch_size, context.world_size) != stored:
        raise ValueError(
            "the model's output for an image depends on its batch, and the interrupted run had "
            f"--batch-size {stored.batch_size} and a process count of {stored.process_count}. "
            "Resume it with those, or pass --overwrite to discard it"
        )
    return stored


def split_shard(job: Job, context: DistributedContext, indices: np.ndarray) -> list[Sequence[int]]:
    return list(batched(indices[context.rank :: context.world_size].tolist(), job.batch_size))


def process_batches(
    job: Job,
    checkpoint: Checkpoint,
    batches: Sequence[Sequence[int]],
    attack: BatchAttack,
    encoders: Executor,
    key: str = "",
) -> None:
    """Attack this rank's `batches` of indices, and save the records under `key`."""
    context, image_count = checkpoint.directory.context, sum(map(len, batches))
    is_quiet, title = context.rank > 0 or None, key and f"{job.threat_name} audit ({key})".strip()
    with (
        ThreadPoolExecutor(1) as reader,
        ThreadPoolExecutor(1) as writer,
        tqdm(desc=title, total=image_count, unit="image", leave=False, disable=is_quiet) as bar,
    ):
        pending_save, end_time = writer.submit(lambda: None), time.perf_counter()
        for batch in _prefetch_batches(job, batches, reader):
            records, adversarial = attack(batch)
            start_time, end_time = end_time, time.perf_counter()
            records.seconds = end_time - start_time
            pending_save.result()
            pending_save = writer.submit(
                _save_batch, checkpoint, records, adversarial, encoders, key
            )
            bar.update(len(batch))
        pending_save.result()


def _prefetch_batches(
    job: Job, batches: Sequence[Sequence[int]], reader: Executor
) -> Iterator[Batch]:
    upcoming: Future[Batch] | None = None
    for batch_indices in chain(batches, [()]):
        current, upcoming = upcoming, reader.submit(job.load_images, batch_indices)
        if current:
            yield current.result()


def group_by_shape(batch: Batch) -> list[dict[int, Tensor]]:
    groups: dict[object, dict[int, Tensor]] = defaultdict(dict)
    for index, pixels in batch.items():
        if isinstance(pixels, Tensor):
            groups[pixels.shape, pixels.dtype][index] = pixels
    return list(groups.values())


def attack_batch(
    job: Job, batch: Batch, quotas: dict[str, ExampleQuota]
) -> tuple[Records, dict[str, Tensor]]:
    """Return the batch's records, and the images to save by name. Update `quotas`, which
    are keyed by `Job.threat_name`."""
    parts = [Records(skipped={i: each for i, each in batch.items() if isinstance(each, str)})]
    adversarial: dict[str, Tensor] = {}
    for group in group_by_shape(batch):
        pixels = torch.stack(list(group.values())).to(job.device)
        all_results = _run_attacks(job, pixels, torch.tensor(list(group)))
        records_by_name = {}
        for position, threat_job in enumerate(job.split_threats()):
            name = threat_job.threat_name
            own_results = [all_results[position]] if name else all_results
            records, images = create_records(threat_job, pixels, own_results, quotas[name])
            records_by_name[name] = records
            adversarial |= images
        records = join_threats(records_by_name)
        # The images that the model must see together share a value.
        indices = records.columns["index"]
        is_independent = all_results[0].is_independent
        records.columns["batch"] = indices if is_independent else np.full_like(indices, indices[0])
        parts.append(records)
    return merge_records(parts), adversarial


def create_records(
    job: Job, pixels: Tensor, all_results: list[SampleResults], quota: ExampleQuota
) -> tuple[Records, dict[str, Tensor]]:
    records, results = Records.from_results(all_results), all_results[0]
    if job.transfer_classifiers:
        records.columns["transfer_clean"] = _classify_transferred(job, pixels).numpy()
        records.columns["transfer"] = _classify_transferred(job, results.adversarial).numpy()
    if len(job.series) == 1:
        records.examples = create_examples(job, pixels, results, quota)
    if not job.output_names:
        return records, {}
    names = map(job.get_output_name, results.indices.tolist())
    return records, dict(zip(names, results.adversarial.cpu(), strict=True))


def _run_attacks(job: Job, pixels: Tensor, indices: Tensor) -> list[SampleResults]:
    values = job.labels.values
    labels = None if values is None else torch.from_numpy(values[indices.numpy()])
    with report_model_errors(job, pixels, indices):
        if job.arguments.threat:
            evaluators = [each.evaluator for each in job.series]
            return evaluate_threats(
                evaluators, job.convert_to_inputs(pixels, "pixels"), labels, indices
            )
        return [
            each.evaluator.evaluate_batch(
                job.convert_to_inputs(pixels, each.space), labels, indices, target=job.target
            )
            for each in job.series
        ]


@contextmanager
def report_model_errors(job: Job, pixels: Tensor, indices: Tensor) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ValueError(
            f"the model fails on the batch of shape {list(pixels.shape)} that starts with "
            f"{job.names[indices[0]]}; pass --size if it needs a fixed size, or a smaller "
            f"--batch-size if memory ran out\n  {error}"
        ) from error


def _classify_transferred(job: Job, images: Tensor) -> Tensor:
    """Return [N, M] predictions. Each model preprocesses the images as it would their files."""
    predictions = []
    for classifier in job.transfer_classifiers.values():
        inputs = torch.stack([classifier.preprocess(image) for image in images])
        predictions.append(classifier.compute_logits(inputs.to(job.device)).argmax(1).cpu())
    return torch.stack(predictions, 1)


def _save_batch(
    checkpoint: Checkpoint,
    records: Records,
    adversarial: dict[str, Tensor],
    encoders: Executor,
    key: str,
) -> None:
    def save_image(name: str) -> None:
        checkpoint.directory.stage_file(f"{IMAGES}/{name}", encode_losslessly(adversarial[name]))

    list(encoders.map(save_image, adversarial))
    checkpoint.save_records(records, key)  # last, so that a recorded batch has all its images
