"""Dataclasses whose tensors all have one row for each sample."""

from collections.abc import Sequence
from typing import Any, Self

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
    def select(tensor: Tensor) -> Tensor:
        return (
            tensor[index]
            if isinstance(index, slice)
            else tensor.index_select(0, index.to(tensor.device))
        )

    return select(nest) if isinstance(nest, Tensor) else pytree.tree_map_only(Tensor, select, nest)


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
