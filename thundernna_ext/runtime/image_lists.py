"""A list of images that differ in size, as one batch for each size."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.batch import select_rows
from ..core.model_kwargs import ModelKwargs
from ..core.objectives.labels import parse_class_labels
from ..core.options import AttackOptions
from ..models import ModelSession
from ..ops.validation import validate_amount
from .inputs import BatchArguments


class ImageGroup(NamedTuple):
    rows: Tensor  # The images' indices in the list.
    session: ModelSession  # If the model mixes samples or refuses a batch, it gets single images.
    images: Tensor
    arguments: BatchArguments


def is_image_list(images: Any, options: AttackOptions) -> bool:
    return isinstance(images, list | tuple) and options.objective_type.output_kind == "detection"


def group_by_size(
    model: Any, images: Sequence[Any], options: AttackOptions, arguments: BatchArguments
) -> list[ImageGroup]:
    """Validates the per-image arguments, and slices them for each group."""
    rows_by_shape, count = defaultdict[Any, list[int]](list), len(images)
    for index, image in enumerate(images):
        if not isinstance(image, Tensor) or image.dim() != 3:
            found = tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__
            raise TypeError(f"images[{index}] must be a tensor [C, H, W], got {found}")
        rows_by_shape[image.shape, image.dtype, image.device].append(index)
    if not images:
        raise ValueError("images is an empty list: pass at least one image")
    if len(rows_by_shape) > 1 and np.ndim(options.step_size):
        raise ValueError("step_size must be one number for images of several sizes")
    eps, targets, mask, model_kwargs = (
        getattr(options, name) if (value := getattr(arguments, name)) is None else value
        for name in ("eps", "targets", "mask", "model_kwargs")
    )
    objective = options.create_objective(targets is not None)
    labels, targets = (
        None if value is None else objective.prepare_labels(name, value, count)
        for name, value in (("labels", arguments.labels), ("targets", targets))
    )
    indices = range(count) if arguments.indices is None else arguments.indices
    whole = BatchArguments(
        labels,
        None if eps is None else validate_amount("eps", eps, torch.empty(count, 1)),
        targets,
        indices=parse_class_labels("indices", indices, count),
        model_kwargs=ModelKwargs.create(model_kwargs, count, torch.device("cpu")),
    )
    groups = []
    for rows in map(torch.tensor, rows_by_shape.values()):
        batch = torch.stack([images[row].detach().as_subclass(Tensor) for row in rows])
        own_mask = _select_masks(mask, rows, count, batch)
        groups.append(
            ImageGroup(
                rows,
                ModelSession(model, 1),
                batch,
                select_rows(whole, rows)._replace(mask=own_mask),
            )
        )
    return groups


def _select_masks(mask: Any, rows: Tensor, count: int, images: Tensor) -> Any:
    if isinstance(mask, Tensor) and mask.dim() == 4 and len(mask) == count:
        return select_rows(mask, rows)
    if not isinstance(mask, list | tuple):
        return mask
    try:
        if len(mask) == count:
            return torch.stack(
                [torch.as_tensor(mask[row]).expand(images.shape[1:]) for row in rows]
            )
    except RuntimeError:
        pass
    raise ValueError(f"mask must hold {count} tensors, each of which broadcasts to its image")


def restore_order[T](groups: Sequence[ImageGroup], parts: Iterable[Iterable[T]]) -> list[T]:
    """The items of each group's part, in the order of the list."""
    items = [item for part in parts for item in part]
    return [items[index] for index in torch.cat([each.rows for each in groups]).argsort()]
