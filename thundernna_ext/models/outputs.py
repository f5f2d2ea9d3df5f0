"""Extracts the scores from whatever structure a model returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._native.private_api import pytree

NESTED_KINDS = "raw", "detection"
_FIELD_NAMES = {
    "logits": ("logits",),
    "multilabel": ("logits",),
    "dense": ("logits", "out"),
    "features": ("image_embeds", "pooler_output", "last_hidden_state", "logits"),
}
_EXPECTED_SHAPES = {
    "logits": "logits [N, C]",
    "multilabel": "logits [N, C]",
    "dense": "logits [N, C, ...]",
    "features": "features [N, ...]",
}


def convert_arrays(output: Any, device: torch.device) -> Any:
    """`output` with its numpy arrays as tensors."""
    if isinstance(output, Tensor) or not any(
        isinstance(leaf, np.ndarray) for leaf in pytree.tree_leaves(output)
    ):
        return output

    def convert_array(array: np.ndarray) -> Any:
        return torch.from_numpy(array.copy()).to(device) if array.dtype.kind in "biuf" else array

    return pytree.tree_map_only(np.ndarray, convert_array, output)


def is_sequence_output(output: Any, kind: str) -> bool:
    """Whether `output` is a tuple or list in which no field name identifies the scores."""
    return isinstance(output, tuple | list) and not any(
        hasattr(output, name) for name in _FIELD_NAMES[kind]
    )


def select_item(output: Any, kind: str, item_index: int) -> Tensor:
    """The scores in a tensor, a tuple, a dict or an object with `.logits`."""
    item = output
    if not isinstance(output, Tensor):
        is_mapping = isinstance(output, Mapping)
        fields = (
            output.get(name) if is_mapping else getattr(output, name, None)
            for name in _FIELD_NAMES[kind]
        )
        item = next((field for field in fields if field is not None), None)
        if item is None and is_mapping and len(output) == 1:
            item = next(iter(output.values()))
        elif item is None and isinstance(output, tuple | list) and output:
            item = output[item_index]
        item = torch.tensor(item) if isinstance(item, np.ndarray) else item
    if not isinstance(item, Tensor) or not item.is_floating_point():
        actual = item.dtype if isinstance(item, Tensor) else type(output).__name__
        raise TypeError(
            f"The model returned {actual}: pass as output= a function of that value that returns "
            f"floating-point {_EXPECTED_SHAPES[kind]}"
        )
    return item


def has_score_shape(item: Tensor, kind: str, sample_count: int) -> bool:
    shape = item.shape
    if kind == "dense":
        return len(shape) >= 3 and shape[0] == sample_count
    if sample_count == 1 and len(shape) <= 1:  # The model called squeeze().
        return True
    is_flat = kind == "features" or sum(size > 1 for size in shape[1:]) <= 1
    return is_flat and shape[:1] == (sample_count,)


def validate_raw_output(output: Any, sample_count: int) -> None:
    """A raw output is split and joined by rows, so its tensors need one for each sample."""
    shapes = [tuple(leaf.shape) for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]
    if not shapes or any(shape[:1] != (sample_count,) for shape in shapes):
        raise ValueError(
            f"The model returned a {type(output).__name__} with tensors of shapes {shapes!s:.80} "
            f"for {sample_count} samples: pass as output= a function of that value that returns a "
            "tensor [N, ...], or a tuple or dict of them"
        )


def reshape_scores(item: Tensor, kind: str, sample_count: int) -> Tensor:
    """`item` in the shape of `kind`, and in float32 or wider."""
    shape = item.shape
    if len(shape) != 2 or shape[0] != sample_count or kind == "dense":
        if not has_score_shape(item, kind, sample_count):
            hint = ', or task="segmentation"' if kind == "logits" and len(shape) > 3 else ""
            raise ValueError(
                f"The model returned shape {tuple(shape)} for {sample_count} samples: pass as "
                f"output= a function of that value that returns {_EXPECTED_SHAPES[kind]}{hint}"
            )
        if len(shape) < 2 or kind in ("logits", "multilabel"):
            item = item.reshape(sample_count, -1)
    return item.float() if item.itemsize < 4 else item


def is_binary_output(scores: Tensor, kind: str) -> bool:
    """Whether each element is compared with a threshold, instead of with the other classes."""
    return kind == "multilabel" or scores.shape[1] == 1


def expand_single_logit(logits: Tensor, kind: str) -> Tensor:
    """One logit z is the two classes [0, z]."""
    if kind in ("logits", "dense") and logits.shape[1] == 1:
        return functional.pad(logits, (0, 0) * (logits.dim() - 2) + (1, 0))
    return logits


def read_scores(output: Any, kind: str, item_index: int, sample_count: int) -> Any:
    """What `kind` requires of an output that has no activation to undo."""
    if kind in NESTED_KINDS:
        validate_raw_output(output, sample_count)
        return output
    scores = reshape_scores(select_item(output, kind, item_index), kind, sample_count)
    return expand_single_logit(scores, kind)
