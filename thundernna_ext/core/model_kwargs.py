"""The model's keyword arguments, of which some may have one item for each sample."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from itertools import chain, combinations, islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .batch import TensorBatch

Path = tuple[Any, ...]  # The keys and indices that lead to a nested argument.
_MAX_LAYOUT_COUNT = 64


def _map_arguments(function: Callable[[Path, Any], Any], value: Any, path: Path = ()) -> Any:
    """Replaces each argument that `function` replaces, and searches inside the others. A container
    in which nothing is replaced stays the caller's own object."""
    if path and (replacement := function(path, value)) is not value:
        return replacement
    is_nested = isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float, str}
    if not (is_nested or isinstance(value, Mapping)):
        return value
    items = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    mapped = {key: _map_arguments(function, item, (*path, key)) for key, item in items.items()}
    if all(mapped[key] is item for key, item in items.items()):
        return value
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, MutableMapping) else {}
        result.update(mapped)
        return result
    return getattr(value, "_make", type(value))(mapped.values())


@dataclass(eq=False)
class KwargsSource:
    """The arguments for `sample_count` samples. Length alone cannot tell ten class embeddings from
    the data of ten samples, so the model's probe sets `layout`: the paths to slice."""

    arguments: dict[str, Any]
    sample_count: int | None
    layout: frozenset[Path] | None = None

    def iterate_layouts(self) -> Iterator[frozenset[Path]]:
        """Every choice among the arguments with an item for each sample, the fullest first."""
        paths: list[Path] = []

        def collect_path(path: Path, value: Any) -> Any:
            is_sequence = isinstance(value, list | tuple)
            shape = (len(value),) if is_sequence else getattr(value, "shape", ())
            is_strided = isinstance(value, Tensor) and value.layout == torch.strided
            is_sliceable = is_sequence or is_strided or isinstance(value, np.ndarray)
            if not is_sliceable or shape[:1] != (self.sample_count,):
                return value
            paths.append(path)
            return value if len(value) <= 4 else None  # A short tuple may hold per-sample tensors.

        _map_arguments(collect_path, self.arguments)
        layouts = chain.from_iterable(combinations(paths, n) for n in range(len(paths), 0, -1))
        return map(frozenset, (*islice(layouts, _MAX_LAYOUT_COUNT), ()))


@dataclass
class ModelKwargs(TensorBatch):
    rows: Tensor  # Each sample's index into the per-sample arguments.
    source: KwargsSource

    @classmethod
    def create(cls, arguments: Any, sample_count: int, device: torch.device) -> Self | None:
        if arguments is None or isinstance(arguments, cls):
            return arguments
        if not isinstance(arguments, Mapping):
            raise TypeError(
                f"model_kwargs must be a dict of keyword arguments, got {type(arguments).__name__}"
            )
        source = KwargsSource(dict(arguments), sample_count)
        return cls(torch.arange(sample_count, device=device), source) if arguments else None

    def to_dict(self, device: torch.device) -> dict[str, Any]:
        """The arguments for these samples, with their tensors on `device`."""
        layout = self.source.layout or frozenset()

        def move_tensor(_: Path, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.to(device, copy=value.is_inference())

        def select_items(path: Path, value: Any) -> Any:
            if path not in layout:
                return value
            if isinstance(value, Tensor):
                return value[self.rows.to(value.device)]
            if isinstance(value, np.ndarray):
                return value[self.rows.tolist()]
            items = [value[row] for row in self.rows.tolist()]
            return tuple(items) if isinstance(value, tuple) else items

        return _map_arguments(move_tensor, _map_arguments(select_items, self.source.arguments))
