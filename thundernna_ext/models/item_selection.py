"""Decides which item of a tuple holds the logits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .head import skip_copies
from .outputs import has_score_shape
from .tracing import AFFINE_LAYERS, PRODUCTS, DataflowTrace, Node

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


def _is_classifier_of(source: Node, result: Node, sample_count: int) -> bool:
    """Whether `result` is computed from `source` as logits are from features. A softmax, a
    confidence or a top-k of `source` only summarises it."""
    source = skip_copies(source)
    ancestors = list(result.iterate_ancestors(lambda node: node is source))
    children: dict[Node, list[Node]] = {}
    for node in ancestors:
        for parent in node.parents if node is not source else ():
            children.setdefault(parent, []).append(node)
    path, stack = set(), [source]
    while stack:
        unvisited = [child for child in children.get(stack.pop(), ()) if child not in path]
        path.update(unvisited)
        stack += unvisited
    names = {node.name for node in path}
    if names & (AFFINE_LAYERS | PRODUCTS):
        return True
    is_summary = result.shape.numel() in (sample_count, source.shape.numel()) or "topk" in names
    has_weights = any(parent.name == "parameter" for node in path for parent in node.parents)
    return bool(path) and (has_weights or not is_summary)


def select_item_index(
    run_model: Callable[[], Sequence[Any]],
    items: Sequence[Any],
    candidates: list[int],
    sample_count: int,
) -> int:
    """The first item from which no candidate is computed. A leading loss or None is skipped."""
    indices = [i for i, item in enumerate(items) if isinstance(item, Tensor) and item.dim()]
    if not candidates or candidates == indices[:1]:
        return candidates[0] if candidates else 0
    with torch.no_grad():
        _, traced = DataflowTrace(head_only=False).run(
            run_model, lambda out: [out[i] for i in indices]
        )
    nodes = dict(zip(indices, traced, strict=True))
    for index in indices:
        others = (nodes[other] for other in candidates if other != index)
        if not any(_is_classifier_of(nodes[index], other, sample_count) for other in others):
            return index
    return candidates[0]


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
