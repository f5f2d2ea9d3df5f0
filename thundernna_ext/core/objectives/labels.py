"""Class labels in each accepted form."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def convert_to_tensor(name: str, values: Any) -> Tensor:
    """A tensor without a graph that autograd may save."""
    if isinstance(values, Tensor):
        return values.clone() if values.is_inference() else values.detach()
    try:
        if isinstance(values, np.ndarray):
            return torch.from_numpy(values.copy())  # Writable, and without negative strides.
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
            return torch.stack(list(values)).detach()
        return torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"{name}={values!r:.60} is invalid: pass class numbers, or task='custom'"
        ) from None


def parse_class_labels(name: str, labels: Any, sample_count: int) -> Tensor:
    """int64 [N], or [N, C] for one-hot and soft labels."""
    values = convert_to_tensor(name, labels)
    if values.dim() == 0 and (sample_count == 1 or name == "targets"):
        values = values.expand(sample_count)
    if values.dim() not in (1, 2) or values.shape[0] != sample_count:
        hint = ', or task="segmentation" for masks' if values.dim() > 2 else ""
        raise ValueError(
            f"{name} have shape {tuple(values.shape)}: pass {sample_count}, one a sample{hint}"
        )
    if values.dim() == 2 and values.shape[1] != 1:
        return _validate_distributions(name, values)
    if values.is_floating_point():
        fractions = values[values.frac() != 0]
        if len(fractions):
            raise ValueError(
                f"{name} hold {fractions[0].item()}: pass whole class numbers, or task='custom'"
            )
    return (values if values.dim() == 1 else values[:, 0]).long().contiguous()


def _validate_distributions(name: str, values: Tensor) -> Tensor:
    rows = values.float()
    is_distribution = (rows >= 0).all(1) & ((rows.sum(1) - 1).abs() < 0.01)
    # With every class equally probable, no prediction would be wrong.
    is_invalid = ~is_distribution | (rows.amax(1) == rows.amin(1))
    if is_invalid.any():
        raise ValueError(
            f"Row {int(is_invalid.nonzero()[0])} of {name} is not one-hot, nor a distribution that "
            'favors a class: pass class numbers, or task="multilabel", "embedding" or "custom"'
        )
    return rows


def is_one_hot(labels: Tensor) -> bool:
    return labels.dim() == 2 and bool((labels.amax(1) == 1).all())


def validate_class_labels(name: str, labels: Tensor, class_count: int) -> None:
    if labels.dim() == 2:
        if labels.shape[1] != class_count:
            raise ValueError(
                f"{name} have {labels.shape[1]} columns but the model has {class_count} classes: "
                "pass class numbers"
            )
        return
    values = labels.tolist() if len(labels) < 64 else torch.stack(labels.aminmax()).tolist()
    for value in (min(values, default=0), max(values, default=0)):
        if not 0 <= value < class_count:
            raise ValueError(
                f"{name} hold {value} but the model has {class_count} classes: "
                f"use 0 to {class_count - 1}, and leave out samples that have no label"
            )
