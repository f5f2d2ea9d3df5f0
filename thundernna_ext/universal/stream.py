"""A loader as a sequence of epochs, each in a new seeded order."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import batched
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Subset

from ..evaluation.distributed import DistributedContext
from ..evaluation.loading import Shard, create_shard, preserve_generators
from .seeds import create_generator, draw_key


def is_single_use(loader: Any) -> bool:
    return isinstance(loader, Iterator) and not isinstance(loader, IterableDataset)


def open_epoch(loader: Any, generator: torch.Generator) -> Shard:
    """Start one pass over `loader`. Its `sample_count` is None for a stream."""
    shard = create_shard(_shuffle_loader(loader, generator), DistributedContext(), ())
    shard.sample_count = shard.sample_count or shard.dataset_size
    return shard


def _shuffle_loader(loader: Any, generator: torch.Generator) -> Any:
    """Data sets are often sorted by class, which would bias every step. A stream, and anything
    that `create_shard` rejects, is returned as it is."""
    if isinstance(loader, DataLoader):
        is_stream = isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None
        is_rebuildable = type(loader) is DataLoader and not is_stream
        return _shuffle_data_loader(loader, generator) if is_rebuildable else loader
    if isinstance(loader, list | tuple):
        items = _shuffle_items(loader, generator)
        return items if isinstance(loader, list) else tuple(items)
    is_indexable = isinstance(loader, Sized) and hasattr(loader, "__getitem__")
    if not is_indexable or isinstance(loader, Tensor | Mapping | Sequence | IterableDataset):
        return loader
    return Subset(loader, _shuffle_items(range(len(loader)), generator))


def _shuffle_data_loader(loader: DataLoader[Any], generator: torch.Generator) -> DataLoader[Any]:
    """A custom batch sampler may group images by size, so its batches stay intact."""
    batch_sampler: Any = loader.batch_sampler
    with preserve_generators(batch_sampler):
        torch.default_generator.manual_seed(draw_key(generator))  # For a random sampler.
        if type(batch_sampler) is BatchSampler:
            keys = _shuffle_items(sorted(batch_sampler.sampler), generator)
            key_batches = list(map(list, batched(keys, batch_sampler.batch_size)))
        else:
            key_batches = _shuffle_items(list(batch_sampler), generator)
    return DataLoader(
        loader.dataset,
        batch_sampler=key_batches,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
        generator=create_generator(draw_key(generator)),
    )


def _shuffle_items[T](items: Sequence[T], generator: torch.Generator) -> list[T]:
    order = torch.randperm(len(items), generator=generator, device="cpu")
    return [items[index] for index in order.tolist()]
