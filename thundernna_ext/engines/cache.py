"""What is kept about a model between calls: profiles, checks and graphs, never its weights."""

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._native.private_api import get_version
from ..models import ModelAdapter

# While the weights change on every call, as in training, gradients are compared this often.
_RECHECK_INTERVAL = 32


@dataclass(eq=False)
class ModelCacheEntry:
    fingerprint: list[int] = field(default_factory=list)
    anchors: list[Any] = field(default_factory=list)  # Keep the fingerprint's ids meaningful.
    versions: list[int] = field(default_factory=list)
    change_count: int = 0  # Consecutive calls that found new weights.
    inspections: dict[Any, Any] = field(default_factory=dict)  # By input signature.
    agreements: dict[Any, bool] = field(default_factory=dict)  # By engine, dtype and signature.
    seconds: dict[Any, float] = field(default_factory=dict)  # Time spent, by input signature.
    programs: dict[Any, Any] = field(default_factory=dict)  # Compiled functions and CUDA graphs.
    lock: Any = field(default_factory=threading.Lock)  # Held by the call that replays the graphs.


_entries: weakref.WeakKeyDictionary[Any, ModelCacheEntry] = weakref.WeakKeyDictionary()


def get_cache_entry(adapter: ModelAdapter) -> ModelCacheEntry:
    """The model's entry, or a new one if any layer, attribute or tensor has been replaced."""
    tensors, objects = adapter.inventory.tensors, adapter.inventory.get_fingerprint_objects()
    addresses = [tensor.data_ptr() for tensor in tensors if tensor.layout is torch.strided]
    fingerprint = [*map(id, objects), *map(id, tensors), *addresses]
    owner = getattr(adapter.model, "__self__", adapter.model)  # A bound method is a new object.
    is_cacheable = type(owner).__weakrefoffset__ and type(owner).__hash__ is not None
    entry = _entries.get(owner) if is_cacheable else None
    if entry is None or entry.fingerprint != fingerprint:
        entry = _create_entry(fingerprint, objects, tensors)
        if is_cacheable:
            _entries[owner] = entry
    versions = list(map(get_version, tensors))
    entry.change_count = entry.change_count + 1 if entry.versions not in ([], versions) else 0
    entry.versions = versions
    if entry.change_count % _RECHECK_INTERVAL == 1:
        entry.agreements.clear()
    return entry


def _create_entry(
    fingerprint: list[int], objects: list[Any], tensors: list[Tensor]
) -> ModelCacheEntry:
    """Freeing any tensor's storage invalidates the entry and releases its graphs."""
    entry = ModelCacheEntry(fingerprint, [v for v in objects if isinstance(v, int | float | str)])
    weak_entry = weakref.ref(entry)

    def invalidate(_: Any) -> None:
        if (stale := weak_entry()) is not None:
            stale.fingerprint, stale.programs = [], {}

    for tensor in (*tensors, *(v for v in objects if isinstance(v, Tensor))):
        if tensor.layout is torch.strided:
            entry.anchors.append(weakref.ref(tensor.untyped_storage(), invalidate))
    return entry
