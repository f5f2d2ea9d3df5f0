"""A loss of the caller's own, on the model's raw output and any nest of per-sample data."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._native.private_api import pytree
from .base import Objective
from .labels import convert_to_tensor


class LossOnlyObjective(Objective):
    """The highest loss wins, and only the caller's `is_adversarial` defines a success."""

    ranks_by_loss = True
    has_criterion = False
    is_graded = True

    def predict(self, output: Any) -> Any:
        return pytree.tree_map_only(Tensor, Tensor.detach, output)

    def compute_margin(self, output: Any, labels: Any) -> Tensor:
        tensor = next(leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor))
        return tensor.new_full(tensor.shape[:1], -1.0, dtype=torch.float32)


class CustomObjective(LossOnlyObjective):
    output_kind = "raw"
    compares_clean_loss = True
    loss_names = ()

    def prepare_labels(self, name: str, labels: Any, sample_count: int) -> Any:
        def prepare_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | np.ndarray) and not _is_number_list(leaf):
                if not isinstance(leaf, int | float | None):
                    raise TypeError(
                        f"{name} must be tensors, in tuples, lists or dicts, got a "
                        f"{type(leaf).__name__}; to give the loss other per-sample data, pass "
                        f"{name}=torch.arange(N) and index that data with it"
                    )
                return leaf
            rows = convert_to_tensor(name, leaf)
            if rows.shape[:1] != (sample_count,):
                raise ValueError(
                    f"each tensor in {name} must have {sample_count} rows, one for each sample, "
                    f"got shape {tuple(rows.shape)}; let the loss close over shared data instead"
                )
            return rows

        return pytree.tree_map(prepare_leaf, labels, is_leaf=_is_number_list)

    def compute_loss(self, output: Any, labels: Any) -> Tensor:
        return self.evaluate_loss(output, labels)


def _is_number_list(value: Any) -> bool:
    """Whether `value` is a possibly nested list of numbers, which stands for a tensor."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, int | float) or _is_number_list(item) for item in value)
