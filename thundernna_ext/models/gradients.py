"""Tells whether an output has a gradient with respect to the input, and if not, why."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .inventory import ModelInventory


def has_gradient(outputs: Iterable[Any], target: Any) -> bool:
    """Whether the autograd graph leads from any of `outputs` to the node `target`, and no path to
    it has a node whose backward raises, as for //."""
    stack = [(output.grad_fn, False) for output in outputs if isinstance(output, Tensor)]
    visited, is_reached = set(), False
    while stack:
        node, raises = entry = stack.pop()
        if node is target:
            if raises:
                return False
            is_reached = True
        elif node is not None and entry not in visited:
            visited.add(entry)
            name = node.name()
            if "WarnNotImplemented" not in name:  # A quantized operator's node passes nothing on.
                raises = raises or name.endswith("NotImplemented")
                stack += [(parent, raises) for parent, _ in node.next_functions]
    return is_reached


def is_gradient_refusal(error: Exception) -> bool:
    """Whether an operation, such as `Tensor.numpy`, rejected a tensor for requiring gradients."""
    message = str(error)
    return "requires grad" in message or "requires_grad" in message or "differentiation" in message


def describe_missing_gradient(inventory: ModelInventory, is_label_only: bool) -> str:
    if is_label_only:
        return (
            'The model gives labels only, so it has no gradient. Use method="decision" or '
            "evaluate(), which need none, or pass a differentiable model as surrogate=."
        )
    if inventory.is_quantized():
        return (
            "The model is quantized, and its integer layers have no gradient. Use "
            'method="square" or evaluate(), which need none, or attack the float model.'
        )
    return (
        "The model's output is detached from its input, so it has no gradient. Use "
        'method="square" or evaluate(), which need none, or wrap the step that calls .detach(), '
        ".numpy(), torch.no_grad() or // in thundernna_ext.straight_through."
    )
