"""Dataclasses whose tensors all have one row for each sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .._native.private_api import pytree


class TensorBatch:
    """Fields are tensors, None, other batches or nests of them. Any other value is shared."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        pytree.register_pytree_node(
            cls,
            lambda batch: (list(vars(batch).values()), None),
            lambda values, _: cls(*values),
        )

    def select(self, index: Tensor | slice) -> Self:
        """Views for a slice, copies for a tensor of indices."""
        return select_rows(self, index)

    def get_tensors(self) -> list[Tensor]:
        return [leaf for leaf in pytree.tree_leaves(self) if isinstance(leaf, Tensor)]

    def assign_(self, index: Tensor, source: Self) -> None:
        for destination, rows in zip(self.get_tensors(), source.get_tensors(), strict=True):
            destination.index_copy_(0, index, rows)


def select_rows(nest: Any, index: Tensor | slice) -> Any:
    if isinstance(index, slice):
        return pytree.tree_map_only(Tensor, lambda tensor: tensor[index], nest)
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.index_select(0, index), nest)


def concatenate[T](parts: Sequence[T]) -> T:
    """Joins tensors or nests of the same structure. A single part is returned as it is."""
    if len(parts) == 1:
        return parts[0]
    return pytree.tree_map(
        lambda *leaves: torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0], *parts
    )


def move_to_device[T](nest: T, device: torch.device) -> T:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), nest)


def find_indices(condition: Tensor) -> Tensor:
    return condition.nonzero().squeeze(1)


@dataclass(frozen=True)
class SharedTensor:
    """Hides a tensor from row selection."""

    value: Tensor


@dataclass
class ModelKwargs(TensorBatch):
    """The model's keyword arguments. Tensors whose first dimension is N follow their samples."""

    arguments: dict[str, Any]

    @classmethod
    def create(cls, arguments: Any, sample_count: int, device: torch.device) -> Self:
        if not isinstance(arguments, Mapping):
            raise TypeError(
                f"model_kwargs must be a dict of keyword arguments, got {type(arguments).__name__}"
            )

        for name, value in arguments.items():
            if isinstance(value, np.ndarray) and value.shape[:1] == (sample_count,):
                raise TypeError(
                    f"model_kwargs[{name!r}] is a numpy array with a row for each sample: pass a "
                    "tensor, which is sliced with the images"
                )

        def prepare(tensor: Tensor | SharedTensor) -> Tensor | SharedTensor:
            if isinstance(tensor, SharedTensor):
                return SharedTensor(tensor.value.detach().to(device))
            tensor = tensor.detach().to(device, copy=tensor.is_inference())
            return tensor if tensor.shape[:1] == (sample_count,) else SharedTensor(tensor)

        return cls(pytree.tree_map_only((Tensor, SharedTensor), prepare, dict(arguments)))

    def to_dict(self) -> dict[str, Any]:
        return pytree.tree_map_only(SharedTensor, lambda shared: shared.value, self.arguments)
