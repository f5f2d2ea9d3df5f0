"""This rank's shard of a loader, with each sample's index in the data set."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

from ..core.boxes import describes_objects, pack_labels
from .batches import Batch, read_batches, split_item
from .distributed import DistributedContext
from .replicas import validate_same_data


@dataclass
class Shard:
    batches: Iterator[Batch]
    sample_count: int | None = None
    common_batch: Batch | None = None
    """With several ranks, a batch that is identical on all of them."""
    dataset_size: int | None = None


def create_shard(loader: Any, context: DistributedContext, kwarg_names: Sequence[str]) -> Shard:
    if isinstance(loader, Tensor | Mapping) or (
        isinstance(loader, tuple) and all(isinstance(item, Tensor) for item in loader)
    ):
        raise TypeError("loader must yield batches; for tensors in memory pass [(images, labels)]")
    if isinstance(loader, Dataset) or (
        hasattr(loader, "__getitem__") and not isinstance(loader, Sequence | DataLoader)
    ):
        loader = _wrap_dataset(loader, kwarg_names)
    # A subclass may transform batches in __iter__, which a rebuilt loader would skip.
    if (
        type(loader) is DataLoader
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    ):
        return _shard_by_key(loader, context, kwarg_names)
    shard = _shard_stream(loader, context, kwarg_names)
    if isinstance(loader, list | tuple):
        shard.dataset_size = sum(len(split_item(item, kwarg_names)[0]) for item in loader)
    return shard


def _wrap_dataset(dataset: Any, kwarg_names: Sequence[str]) -> Iterable[Any]:
    """Batch a data set of single samples. Batches of one let the samples differ in shape."""
    is_stream = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__")
    items = iter(dataset) if is_stream else (dataset[index] for index in range(len(dataset)))
    if not (head := list(islice(items, 1))):
        return []
    images, labels = split_item(head[0], kwarg_names)
    if not isinstance(images, Tensor) or (describes_objects(labels) and images.dim() > 3):
        return chain(head, items)
    collate = partial(_collate_sample, kwarg_names)
    label_shape = getattr(labels, "shape", (len(labels),) if isinstance(labels, list) else ())
    if is_stream:  # A stream yields batches unless its labels show otherwise.
        items = chain(head, items)
        has_batches = labels is None or label_shape[:1] == images.shape[:1]
        return items if has_batches else (collate([item]) for item in items)
    # An item with a label for each row is a batch, unless that is one image's 0/1 label vector.
    has_row_labels = images.dim() > 1 and len(images) > 1 and label_shape == images.shape[:1]
    if has_row_labels and (images.dim() > 3 or max(labels) > 1):
        return chain(head, items)
    return DataLoader(dataset, collate_fn=collate)


def _collate_sample(kwarg_names: Sequence[str], items: list[Any]) -> Any:
    """`default_collate` would transpose lists of boxes, and drop a box's declared format."""
    item, labels = items[0], split_item(items[0], kwarg_names)[1]
    if describes_objects(labels):
        packed = pack_labels("labels", labels, 1)[0]
        is_dict = isinstance(item, Mapping)
        item = (
            {k: packed if v is labels else v for k, v in item.items()}
            if is_dict
            else (item[0], packed)
        )
    return default_collate([item])


def _shard_by_key(
    loader: DataLoader[Any], context: DistributedContext, kwarg_names: Sequence[str]
) -> Shard:
    key_batches = _list_key_batches(loader, context)
    common_batch = None
    if context.world_size > 1:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Makes random transforms agree across ranks.
            head = list(_load_keys(loader, [keys[:1] for keys in key_batches[:1]], kwarg_names))
        validate_same_data([batch.images for batch in head], context)
        common_batch = next(iter(head), None)
    key_batches = key_batches[context.rank :: context.world_size]
    batches = _load_keys(loader, key_batches, kwarg_names)
    dataset_size = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    return Shard(batches, sum(map(len, key_batches)), common_batch, dataset_size)


@contextmanager
def preserve_generators(batch_sampler: Any) -> Iterator[None]:
    """Iterating a sampler advances its own generator, or else the global one."""
    owners = batch_sampler, getattr(batch_sampler, "sampler", None)
    generators = [torch.default_generator, *(getattr(each, "generator", None) for each in owners)]
    states = [(each, each.get_state()) for each in generators if isinstance(each, torch.Generator)]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def _list_key_batches(loader: DataLoader[Any], context: DistributedContext) -> list[list[Any]]:
    """Return the keys of all ranks' samples, without shuffling, padding or a dropped tail."""
    batch_sampler: Any = loader.batch_sampler
    with preserve_generators(batch_sampler):
        if type(batch_sampler) is BatchSampler:
            sampler: Any = batch_sampler.sampler
            is_sharded = isinstance(sampler, DistributedSampler) and context.world_size > 1
            keys = range(len(sampler.dataset)) if is_sharded else sorted(sampler)
            key_batches = list(map(list, batched(keys, batch_sampler.batch_size)))
        else:
            key_batches = list(map(list, batch_sampler))
    if context.world_size == 1 or context.all_equal(zlib.crc32(repr(key_batches).encode())):
        return key_batches
    # A custom sampler has sharded the data set: take the union of the shards.
    gathered = list(chain.from_iterable(context.all_gather(key_batches)))
    return list(map(list, batched(sorted(set().union(*gathered)), max(map(len, gathered)))))


def _load_keys(
    loader: DataLoader[Any], key_batches: list[list[Any]], kwarg_names: Sequence[str]
) -> Iterator[Batch]:
    rebuilt_loader = DataLoader(
        loader.dataset,
        batch_sampler=key_batches,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        # It seeds the workers. Without one, iteration draws from the global generator.
        generator=(loader.generator or torch.Generator()).clone_state(),
    )
    for keys, item in zip(key_batches, rebuilt_loader, strict=True):
        for batch in read_batches(item, kwarg_names):
            # The keys repeat or are truncated if collate_fn changed the sample count.
            batch.indices = torch.tensor(list(map(_convert_key, keys)))[batch.indices % len(keys)]
            yield batch


def _convert_key(key: Any) -> int:
    return int(key) if isinstance(key, Integral | Tensor) else zlib.crc32(str(key).encode())


def _shard_stream(
    loader: Iterable[Any], context: DistributedContext, kwarg_names: Sequence[str]
) -> Shard:
    """Take every `world_size`-th batch of a stream that all ranks read in full."""
    batches = _read_stream(loader, kwarg_names)
    if context.world_size == 1:
        return Shard(batches)
    head = list(islice(batches, 1))
    validate_same_data([batch.images for batch in head], context)
    batches = islice(chain(head, batches), context.rank, None, context.world_size)
    return Shard(batches, common_batch=next(iter(head), None))


def _read_stream(loader: Iterable[Any], kwarg_names: Sequence[str]) -> Iterator[Batch]:
    start_index = 0
    for item in loader:
        for batch in read_batches(item, kwarg_names, start_index):
            start_index += len(batch)
            yield batch
