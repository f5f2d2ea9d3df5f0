"""Decides which item of a tuple holds the logits."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .operations import AFFINE_LAYERS, PRODUCTS, TensorTable, get_operation_name, iterate_tensors
from .outputs import has_score_shape

_MAX_CHANCE = 1e-3  # Labels fit an item if guessing would match as many less often than this.
_MIN_AUXILIARY_COUNT = 8  # An auxiliary head can beat the main one on a few samples.


def find_candidates(items: Sequence[Any], kind: str, sample_count: int) -> list[int]:
    """The indices of the items that have the dtype and shape of scores."""
    return [
        index
        for index, item in enumerate(items)
        if isinstance(item, Tensor)
        and item.is_floating_point()
        and item.dim() > 0
        and has_score_shape(item, kind, sample_count)
    ]


class _LayerTracker(TorchFunctionMode):
    """Gives each tensor the layers that it is computed through, as the bits of an integer."""

    def __init__(self) -> None:
        super().__init__()
        self.table: TensorTable[int] = TensorTable()
        self._next_bit = 1

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_in_place = get_operation_name(func, kwargs)
        operands = list(iterate_tensors((*args, *kwargs.values())))
        layers = reduce(or_, (self.table.get(tensor) or 0 for tensor in operands), 0)
        has_weight = any(isinstance(tensor, nn.Parameter) and tensor.dim() for tensor in operands)
        if name in AFFINE_LAYERS or name in PRODUCTS or has_weight:
            layers, self._next_bit = layers | self._next_bit, self._next_bit * 2
        result = func(*args, **kwargs)
        for tensor in iterate_tensors([args[:1] if is_in_place else result]):
            self.table.set(tensor, layers)
        return result


def select_item_index(
    run_model: Callable[[], Sequence[Any]], items: Sequence[Any], candidates: list[int]
) -> int:
    """The first item from which no candidate is computed through a further layer, as logits are
    from features. A leading loss or None is skipped."""
    indices = [i for i, item in enumerate(items) if isinstance(item, Tensor) and item.dim()]
    if not candidates or candidates == indices[:1]:
        return candidates[0] if candidates else 0
    with torch.no_grad(), _LayerTracker() as tracker:
        items = run_model()
    layers = {index: tracker.table.get(items[index]) or 0 for index in indices}
    return next(
        index
        for index, own in layers.items()
        if not any(own != layers[other] == own | layers[other] for other in candidates)
    )


def check_labels_fit(scores: dict[int, Tensor], item_index: int, labels: Tensor) -> bool:
    """Whether `labels` agree with the selected item. Raises if they agree with another instead.
    `scores` holds each candidate's [n, C] scores for the first n of the labelled samples."""
    sample_count, max_label = len(scores[item_index]), int(labels.max())
    labels = labels[:sample_count].cpu()

    def count_matches(item: Tensor) -> tuple[int, int]:
        predictions = item.argmax(1) if item.shape[1] > 1 else (item[:, 0] > 0).long()
        return max(item.shape[1], 2), int((predictions.cpu() == labels).sum())

    width, match_count = count_matches(scores[item_index])
    for index, item in scores.items():
        other_width, other_count = count_matches(item)
        is_significant = other_count * math.log(other_width) >= -math.log(_MAX_CHANCE)
        is_significant &= other_width != width or other_count >= _MIN_AUXILIARY_COUNT
        is_better = 4 * match_count <= sample_count <= 2 * other_count
        if width <= max_label < other_width or (is_significant and is_better):
            raise ValueError(
                f"The labels fit item {index} of the model's output ({other_count} of "
                f"{sample_count} match) instead of item {item_index} ({match_count} match): pass "
                f"output=lambda items: items[{index}], or the index that holds the logits"
            )
    return 2 * match_count > sample_count
