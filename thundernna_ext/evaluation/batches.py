"""Reads a loader's items as batches, and pools small batches into large ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.batch import select_rows
from ..core.boxes import describes_objects, pack_labels

POOL_ELEMENTS, POOL_SAMPLES = 2**23, 1024

IMAGE_KEYS = ("pixel_values", "images", "image", "img", "inputs", "input", "x")
LABEL_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass
class Batch:
    images: Tensor
    labels: Any
    indices: Tensor
    model_kwargs: Any = field(default_factory=dict)
    """Per-sample keyword arguments of the model."""
    clean_output: Any = None
    """A classifier's or detector's output, once known, so that no attack computes it again."""

    def __len__(self) -> int:
        return len(self.images)

    def select(self, rows: Tensor) -> Batch:
        model_kwargs = {
            name: values[rows] if isinstance(values, Tensor) else [values[i] for i in rows.tolist()]
            for name, values in self.model_kwargs.items()
        }
        columns = {name: value for name, value in vars(self).items() if name != "model_kwargs"}
        return Batch(**select_rows(columns, rows), model_kwargs=model_kwargs)

    def get_signature(self) -> list[Any]:
        """Batches with equal signatures can be concatenated."""
        tensors = self.images, self.labels, *self.model_kwargs.values()
        return [isinstance(t, Tensor) and (t.shape[1:], t.dtype, t.device) for t in tensors]


PoolTest = Callable[[Batch, int], bool]  # The pool, and the size of the loader's batches.


def split_item(item: Any, kwarg_names: Sequence[str] = ()) -> tuple[Any, Any]:
    """Return the images, as a tensor or a list of them, and the labels of a tuple, a dict or a
    bare tensor."""
    images, labels = item, None
    if isinstance(item, Mapping):
        keys = [key for key in item if key not in kwarg_names]
        images, labels = (
            next((item[key] for key in candidates if key in keys), None)
            for candidates in (IMAGE_KEYS, LABEL_KEYS)
        )
        if images is None or (labels is None and len(keys) > 1):
            raise ValueError(
                f"cannot identify the images and labels in a batch with keys {list(item)}; "
                "name them 'images' and 'labels', or yield (images, labels)"
            )
    elif isinstance(item, (tuple, list)) and item:
        images, labels = item[0], item[1] if len(item) > 1 else None
    first = images[0] if isinstance(images, list | tuple) and images else images
    if not isinstance(first, Tensor) or (first is not images and first.dim() != 3):
        raise TypeError(
            f"a batch's images must be a Tensor, got {type(images).__name__}; loader must yield "
            "(images, labels) or images alone, so give an image data set a ToTensor transform"
        )
    return images, labels


def read_batches(item: Any, kwarg_names: Sequence[str], start_index: int = 0) -> list[Batch]:
    """Copy one item of a loader, which may reuse its buffers for the next. A list of images gives
    a batch for each, since they may differ in size."""
    images, labels = split_item(item, kwarg_names)
    count = len(images)
    if missing := [key for key in kwarg_names if not (isinstance(item, Mapping) and key in item)]:
        found = f"keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise ValueError(
            f"model_kwargs names {missing}, so batches must be dicts with those keys, got {found}"
        )
    if describes_objects(labels):
        labels = pack_labels("labels", labels, count)
    batch = Batch(
        images.detach().as_subclass(Tensor).clone()
        if isinstance(images, Tensor)
        else torch.empty(count),
        None if labels is None else _copy_rows("labels", labels, count),
        torch.arange(start_index, start_index + count),
        {name: _copy_argument(name, item[name], count) for name in kwarg_names},
    )
    if isinstance(images, Tensor):
        return [batch] if count else []
    return [
        replace(batch.select(row), images=image.detach().as_subclass(Tensor)[None].clone())
        for row, image in zip(torch.arange(count)[:, None], images, strict=True)
    ]


def _copy_argument(name: str, values: Any, sample_count: int) -> Any:
    """A list of objects other than numbers and tensors, such as captions, stays a list."""
    is_list = isinstance(values, list | tuple) and len(values) == sample_count
    if is_list and not all(isinstance(value, Tensor | Number | list) for value in values):
        return list(values)
    return _copy_rows(name, values, sample_count)


def _copy_rows(name: str, values: Any, sample_count: int) -> Tensor:
    try:
        if isinstance(values, (list, tuple)) and values and isinstance(values[0], Tensor):
            values = torch.stack(list(values))
        if isinstance(values, np.ndarray):
            values = values.copy()  # Writable, and without negative strides.
        rows = torch.as_tensor(values).detach().clone()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name} must be numbers, such as class indices, got {values!r:.60}"
        ) from None
    if rows.dim() == 0 and sample_count == 1:
        return rows[None]
    if rows.shape[:1] != (sample_count,):
        raise ValueError(
            f"{name} must have one row for each of the batch's {sample_count} samples, got shape "
            f"{tuple(rows.shape)}; wrap a source of single samples in a DataLoader"
        )
    return rows


def get_pool_size(sample_elements: int) -> int:
    """Return the sample count to attack together: 55 ImageNet images, or 220 on a GPU.

    Later stages attack only the survivors, so small batches would underuse the device.
    """
    size = min(POOL_SAMPLES, POOL_ELEMENTS // max(1, sample_elements))
    return max(1, size) * (4 if torch.cuda.is_initialized() else 1)


def pool_batches(batches: Iterable[Batch], can_pool: PoolTest) -> Iterator[Batch]:
    """Concatenate consecutive compatible batches up to the pool size, if `can_pool` agrees."""
    pool: list[Batch] = []
    sample_count = 0
    for batch in batches:
        if pool and batch.get_signature() != pool[0].get_signature():
            yield from _drain_pool(pool, can_pool)
        sample_count = sample_count + len(batch) if pool else len(batch)
        pool.append(batch)
        if sample_count + len(batch) > get_pool_size(batch.images[0].numel()):
            yield from _drain_pool(pool, can_pool)
    yield from _drain_pool(pool, can_pool)


def _drain_pool(pool: list[Batch], can_pool: PoolTest) -> Iterator[Batch]:
    if len(pool) > 1 and can_pool(merged := _concatenate_batches(pool), len(pool[0])):
        pool[:] = [merged]
        del merged
    while pool:
        yield pool.pop(0)


def _concatenate_batches(batches: list[Batch]) -> Batch:
    def join(parts: list[Any]) -> Any:
        return torch.cat(parts) if isinstance(parts[0], Tensor) else [*chain(*parts)]

    return Batch(
        join([batch.images for batch in batches]),
        None if batches[0].labels is None else join([batch.labels for batch in batches]),
        join([batch.indices for batch in batches]),
        {k: join([batch.model_kwargs[k] for batch in batches]) for k in batches[0].model_kwargs},
    )
