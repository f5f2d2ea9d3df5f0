"""Reads a model's labels as one-hot logits, so that no later step can depend on its scores."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

LABEL_LOGIT = 32.0  # Of the predicted class; the others have 0. Its softmax rounds to 1.
# Indices do not show the class count, so the rows have spare columns for classes not yet seen.
_MIN_COLUMN_COUNT, _HEADROOM = 1024, 4
_MAX_INDEX = 2**18


def convert_to_column(output: Any, sample_count: int) -> Tensor | None:
    """[N] if `output` is a tensor, an array or a list with one number for each sample."""
    items = output if isinstance(output, list | tuple) else [output]
    if all(map(_is_scalar, items)):
        output = torch.stack([torch.as_tensor(item) for item in items]) if items else None
    elif isinstance(output, list) and all(isinstance(item, list) for item in items):
        output = torch.tensor(output) if all(len(item) == 1 for item in items) else None
    is_column = isinstance(output, Tensor) and output.shape[:1] == (sample_count,)
    return output.flatten() if is_column and output.numel() == sample_count else None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) or (isinstance(value, Tensor) and not value.dim())


def is_index_output(output: Any, sample_count: int, accepts_floats: bool) -> bool:
    """With `accepts_floats`, whole floating-point numbers are class indices too."""
    column = convert_to_column(output, sample_count)
    if column is None or not column.is_floating_point():
        return column is not None
    return accepts_floats and not column.frac().any()


def select_column_count(output: Any, sample_count: int) -> int:
    """The width of every later row, given the first output."""
    largest = max(_read_indices(output, sample_count, _MAX_INDEX).tolist(), default=0)
    return max(_MIN_COLUMN_COUNT, _HEADROOM << largest.bit_length())


def encode_indices(output: Any, x: Tensor, column_count: int) -> Tensor:
    """[N, `column_count`] logits for the class indices that the model returned for `x`."""
    indices = _read_indices(output, len(x), column_count).to(x.device)
    logits = x.new_zeros((len(x), column_count), dtype=torch.float32)
    return logits.scatter_(1, indices[:, None], LABEL_LOGIT)


def encode_top_class(logits: Tensor) -> Tensor:
    """Logits that show only the top class of `logits`. A non-finite row stays non-finite."""
    top, indices = logits.detach().max(1, keepdim=True)
    return torch.zeros_like(logits).scatter_(1, indices, top * 0 + LABEL_LOGIT)


def _read_indices(output: Any, sample_count: int, limit: int) -> Tensor:
    column = convert_to_column(output, sample_count)
    if column is None:
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"The model returned {actual} for {sample_count} samples, after class indices in an "
            "earlier pass: return one index for each sample"
        )
    indices = column.long()
    if len(invalid := column[(indices < 0) | (indices >= limit) | (indices != column)]):
        raise ValueError(
            f"The model returned the class index {invalid[0].item()}, expected an integer from 0 "
            f"to {limit - 1}: renumber its classes, or return one-hot rows [N, C] and pass "
            'output="labels"'
        )
    return indices
