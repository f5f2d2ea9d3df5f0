"""What is kept about a model between calls. None of it is used for a verdict."""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._native.private_api import get_version
from ..models import ModelAdapter, ModelSpec
from .profile import ModelProfile

# While the weights change on every call, as in training, the model is tested again this often.
_RECHECK_INTERVAL = 32


@dataclass(eq=False)
class ModelCacheEntry:
    fingerprint: list[int] = field(default_factory=list)
    anchors: list[Any] = field(default_factory=list)  # Keep the fingerprint's ids meaningful.
    versions: list[int] = field(default_factory=list)
    change_count: int = 0  # Consecutive calls that found new weights.
    specs: dict[Any, ModelSpec] = field(default_factory=dict)  # For calls without a verdict.
    profiles: dict[Any, ModelProfile] = field(default_factory=dict)  # By input signature.
    agreements: set[Any] = field(default_factory=set)  # Of engine, precision and signature.
    failures: dict[Any, str] = field(default_factory=dict)  # The reason, by the same key.
    output_errors: dict[Any, float] = field(default_factory=dict)  # The largest, by that key.
    programs: dict[Any, Any] = field(default_factory=dict)  # Compiled functions and CUDA graphs.
    lock: Any = field(default_factory=threading.Lock)  # Held by the call that replays the graphs.


_entries: weakref.WeakKeyDictionary[Any, ModelCacheEntry] = weakref.WeakKeyDictionary()


def get_cache_entry(adapter: ModelAdapter) -> ModelCacheEntry:
    """The model's entry, or a new one if any layer, attribute or tensor has been replaced."""
    inventory, owner = adapter.inventory, getattr(adapter.model, "__self__", adapter.model)
    # The cache must not keep the caller's output function, which may refer to the model.
    if callable(adapter.output) or not (
        type(owner).__weakrefoffset__ and isinstance(owner, Hashable)
    ):
        return ModelCacheEntry()
    assert adapter.scope is not None
    tensors, objects = inventory.tensors, inventory.attribute_values
    methods = [vars(cls).get("forward") for cls in inventory.module_types]
    fingerprint = [
        *map(id, (*objects, *tensors, *methods, getattr(adapter.model, "__func__", None))),
        *(tensor.data_ptr() for tensor in tensors if tensor.layout is torch.strided),
        *map(id, adapter.scope.training_layers),
    ]
    entry = _entries.get(owner)
    if entry is None or entry.fingerprint != fingerprint:
        entry = _entries[owner] = _create_entry(fingerprint, objects, tensors)
    versions = list(map(get_version, tensors))
    entry.change_count = entry.change_count + 1 if entry.versions not in ([], versions) else 0
    entry.versions = versions
    if entry.change_count % _RECHECK_INTERVAL == 1:
        entry.specs, entry.agreements, entry.failures = {}, set(), {}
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
