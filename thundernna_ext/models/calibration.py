"""Decides whether scores are logits, probabilities or log-probabilities.

A value outside 0..1 proves that they are not probabilities. Values inside prove nothing, so the
decision then rests on how they were computed, or on fixed probe inputs, and never on the batch.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .head import skip_copies
from .outputs import Activation
from .probabilities import evaluate_head
from .tracing import AFFINE_LAYERS, COPIES, PRODUCTS, RESHAPES, SELECTIONS, Node

_TOLERANCE = 0.01  # A mean of bfloat16 probabilities can exceed 1 by this much.
_PROBE_SCALES = (1.0, 4.0, -4.0, 30.0, -30.0, 1000.0, -1000.0)
_AFFINE_GRAD_NODES = ("AddmmBackward", "ConvolutionBackward")
_VIEW_GRAD_NODES = ("ViewBackward", "SqueezeBackward", "SelectBackward", "ToCopyBackward")
_UNBOUNDED_OPERATIONS = (
    AFFINE_LAYERS
    | PRODUCTS
    | COPIES
    | RESHAPES
    | SELECTIONS
    | {"add", "sub", "rsub", "mul", "div", "neg", "sum", "mean", "cat", "stack"}
    | {
        "adaptive_avg_pool2d",
        "avg_pool2d",
        "batch_norm",
        "layer_norm",
        "input",
        "leaf",
        "parameter",
    }
)
_SQUASHING_OPERATIONS = {
    "sigmoid",
    "softmax",
    "hardsigmoid",
    "clamp",
    "erf",
    "ndtr",
    "softsign",
    "tanh",
    "atan",
}


def _get_range(scores: Tensor) -> tuple[float, float]:
    """The extremes of the values that are not NaN."""
    low, high = scores.detach().aminmax()
    if math.isnan(minimum := low.item()):
        return _get_range(scores.detach().nan_to_num(0.0))
    return minimum, high.item()


def _is_unit_range(low: float, high: float) -> bool:
    return low >= -_TOLERANCE and high <= 1 + _TOLERANCE


def is_evidently_logits(scores: Tensor) -> bool:
    """The test that needs no further pass."""
    if not scores.numel():
        return True
    node = scores.grad_fn
    while node is not None and node.name().startswith(_VIEW_GRAD_NODES):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(_AFFINE_GRAD_NODES):
        return True
    low, high = _get_range(scores)
    return high > _TOLERANCE and not _is_unit_range(low, high)


def _probe_range(run_model: Callable[[Tensor], Tensor], x: Tensor) -> tuple[float, float]:
    """The range of the scores on noise of growing amplitude, up to the first value outside 0..1."""
    generator = torch.Generator().manual_seed(0)
    low, high = math.inf, -math.inf
    for scale in _PROBE_SCALES:
        if scale > 0:
            noise = torch.rand(x.shape, generator=generator, device="cpu").to(x)
        try:
            scores = run_model(noise if scale == 1 else (noise - 0.5) * scale)
        except Exception:  # The model may validate the range of its input.
            continue
        finite = scores[scores.isfinite()]
        if finite.numel():
            low, high = min(low, finite.min().item()), max(high, finite.max().item())
        if low <= high and not _is_unit_range(low, high):
            break
    return low, high


def detect_activation(
    scores: Tensor,
    node: Node,
    is_binary: bool,
    run_model: Callable[[Tensor], Tensor],
    x: Tensor,
) -> Activation | None:
    """None if logits and probabilities cannot be told apart. `node` is the trace of `scores`, and
    `run_model` gives the scores for inputs with the shape of `x`."""
    low, high = _get_range(scores)
    if high <= _TOLERANCE and (is_binary or skip_copies(node).name != "log_softmax"):
        value = evaluate_head(node, is_log=True)
        if value and _is_unit_range(value.low, value.high if is_binary else 1):
            return "log_probability"
    if not _is_unit_range(low, high):
        return "none"
    value = evaluate_head(node, is_log=False)
    if value and math.isfinite(value.high) and _is_unit_range(value.low, value.high):
        return "probability"
    names = {item.name for item in node.iterate_ancestors(lambda item: item.name in AFFINE_LAYERS)}
    if names <= _UNBOUNDED_OPERATIONS and names & (AFFINE_LAYERS | PRODUCTS):
        return "none"
    if not is_binary:  # Either reading gives the same predictions.
        errors = (scores.sum(1) - 1).abs().nan_to_num(0.0)
        return "probability" if errors.max() < _TOLERANCE else "none"
    probe_low, probe_high = _probe_range(run_model, x)
    low, high = min(low, probe_low), max(high, probe_high)
    if not _is_unit_range(low, high):
        return "none"
    is_squashed = names & _SQUASHING_OPERATIONS and not names & PRODUCTS
    return "probability" if is_squashed or (low < 0.1 and high > 0.9) else None
