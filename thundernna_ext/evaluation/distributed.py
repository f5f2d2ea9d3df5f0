"""The processes that share one evaluation."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# Every rank must enter the evaluation within this time of the first.
JOIN_TIMEOUT = timedelta(minutes=2)
# After that, ranks synchronize only at the end, and one shard can take hours longer than another.
COLLECTIVE_TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank and group. The default is a single process."""

    rank: int = 0
    world_size: int = 1
    group: Any = None

    def all_gather[T](self, value: T) -> list[T]:
        """Return every rank's `value` in rank order. All ranks must call it."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def all_equal(self, value: object) -> bool:
        return all(other == value for other in self.all_gather(value))

    def barrier(self) -> None:
        self.all_gather(None)


@contextmanager
def enter_distributed_context(distributed: bool = True) -> Iterator[DistributedContext]:
    """Join the ranks that torchrun or the caller started, if there are any."""
    if not distributed or _get_world_size() == 1:
        yield DistributedContext()
        return
    try:
        _join_ranks()
    except dist.DistError as error:
        raise RuntimeError(
            f"not all {_get_world_size()} ranks started the evaluation within "
            f"{JOIN_TIMEOUT.total_seconds():g} s. To evaluate on one rank only, pass "
            "distributed=False; if a rank is only late, call torch.distributed.barrier() first"
        ) from error
    # Only CPU objects are exchanged, so gloo works whichever backend the caller's group has.
    group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield DistributedContext(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)


def _get_world_size() -> int:
    if not dist.is_available():
        return 1
    return dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))


def _join_ranks() -> None:
    if dist.is_initialized():
        world: Any = dist.group.WORLD
        _wait_for_ranks(world.get_group_store(), dist.get_world_size())
        return
    store, rank, world_size = next(dist.rendezvous("env://", timeout=JOIN_TIMEOUT))
    store = dist.PrefixStore(f"thundernna/{os.getenv('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    _wait_for_ranks(store, world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    atexit.register(_destroy_default_group)


def _wait_for_ranks(store: Any, world_size: int) -> None:
    """A barrier on the store. Unlike a collective, its timeout leaves the caller's group usable."""
    generation, position = divmod(store.add("thundernna/arrivals", 1) - 1, world_size)
    key = f"thundernna/complete/{generation}"
    if position == world_size - 1:
        store.set(key, "1")
    try:
        store.wait([key], JOIN_TIMEOUT)
    except dist.DistError:
        store.add("thundernna/arrivals", -1)
        raise


def _destroy_default_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
