"""Reads a loader's items as batches, and pools small batches into large ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

POOL_ELEMENTS, POOL_SAMPLES = 2**23, 1024

IMAGE_KEYS = ("pixel_values", "images", "image", "img", "inputs", "input", "x")
LABEL_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass
class Batch:
    images: Tensor
    labels: Any
    indices: Tensor
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    """Per-sample keyword arguments of the model."""

    def __len__(self) -> int:
        return len(self.images)

    def get_signature(self) -> list[Any]:
        """Batches with equal signatures can be concatenated."""
        tensors = self.images, self.labels, *self.model_kwargs.values()
        return [None if t is None else (t.shape[1:], t.dtype, t.device) for t in tensors]


def split_item(item: Any, kwarg_names: Sequence[str] = ()) -> tuple[Tensor, Any]:
    """Return the images and labels of a tuple, a dict or a bare tensor."""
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
    if not isinstance(images, Tensor):
        raise TypeError(
            f"a batch's images must be a Tensor, got {type(images).__name__}; loader must yield "
            "(images, labels) or images alone, so give an image data set a ToTensor transform"
        )
    return images, labels


def read_batch(item: Any, kwarg_names: Sequence[str], start_index: int = 0) -> Batch:
    """Copy one item of a loader, which may reuse its buffers for the next."""
    images, labels = split_item(item, kwarg_names)
    count = len(images)
    if missing := [key for key in kwarg_names if not (isinstance(item, Mapping) and key in item)]:
        found = f"keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
        raise ValueError(
            f"model_kwargs names {missing}, so batches must be dicts with those keys, got {found}"
        )
    return Batch(
        images.detach().clone(),
        None if labels is None else _copy_rows("labels", labels, count),
        torch.arange(start_index, start_index + count),
        {name: _copy_rows(name, item[name], count) for name in kwarg_names},
    )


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


def pool_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Concatenate consecutive compatible batches up to the pool size."""
    pool: list[Batch] = []
    sample_count = 0
    for batch in batches:
        if pool and batch.get_signature() != pool[0].get_signature():
            yield _drain_pool(pool)
        sample_count = sample_count + len(batch) if pool else len(batch)
        pool.append(batch)
        if sample_count + len(batch) > get_pool_size(batch.images[0].numel()):
            yield _drain_pool(pool)
    if pool:
        yield _drain_pool(pool)


def _drain_pool(pool: list[Batch]) -> Batch:
    merged = pool[0]
    if len(pool) > 1:
        labels = [batch.labels for batch in pool if batch.labels is not None]
        merged = Batch(
            torch.cat([batch.images for batch in pool]),
            torch.cat(labels) if labels else None,
            torch.cat([batch.indices for batch in pool]),
            {k: torch.cat([batch.model_kwargs[k] for batch in pool]) for k in merged.model_kwargs},
        )
    pool.clear()
    return merged
