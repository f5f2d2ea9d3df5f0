"""Decides whether scores are logits, probabilities or log-probabilities.

A value outside 0..1 proves that they are not probabilities. Values inside prove nothing, so the
model is then driven to its extremes, and the decision never rests on the batch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain

import torch
from torch import Tensor

from .head import HeadRecorder
from .spec import Activation

_TOLERANCE = 0.01  # A mean of bfloat16 probabilities can exceed 1 by this much.
_EXTREME_OUTPUT = 30.0
_NOISE_SCALES = (1.0, 4.0, -4.0, 30.0, -30.0, 1000.0, -1000.0)
_VIEW_GRAD_NODES = ("ViewBackward", "SqueezeBackward", "ToCopyBackward")
_LOGIT_GRAD_NODES = ("AddmmBackward", "ConvolutionBackward", "LogSoftmaxBackward")


def _get_range(scores: Tensor) -> tuple[float, float]:
    """The extremes of the values that are not NaN."""
    low, high = scores.detach().aminmax()
    if math.isnan(minimum := low.item()):
        return _get_range(scores.detach().nan_to_num(0.0))
    return minimum, high.item()


def _may_be_probabilities(low: float, high: float) -> bool:
    """Or their logarithms."""
    return high <= _TOLERANCE or (low >= -_TOLERANCE and high <= 1 + _TOLERANCE)


def is_evidently_logits(scores: Tensor, is_binary: bool) -> bool:
    """The test that needs no further pass."""
    node = scores.grad_fn
    while node is not None and node.name().startswith(_VIEW_GRAD_NODES):
        node = node.next_functions[0][0]
    if node is not None and node.name().startswith(_LOGIT_GRAD_NODES[: 2 if is_binary else 3]):
        return True
    return not scores.numel() or not _may_be_probabilities(*_get_range(scores))


def validate_probabilities(scores: Tensor) -> None:
    outside = scores.detach()[(scores < -_TOLERANCE) | (scores > 1 + _TOLERANCE)]
    if outside.numel():
        raise ValueError(
            f'output="probabilities" requires values in 0..1, got {outside[0].item():.3g}: '
            'pass output="logits" or leave it out'
        )


@torch.no_grad()
def detect_activation(
    scores: Tensor, is_binary: bool, compute_scores: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Activation | None, int]:
    """The activation behind `scores`, which `compute_scores` gave for `x`, or None if it cannot be
    told; and the head's orientation. A logit that stayed in 0..1 would never change class."""
    low, high = _get_range(scores)
    is_log = high <= _TOLERANCE
    totals = (scores.exp() if is_log else scores).sum(1).nan_to_num(1.0)
    is_distribution = not is_binary and bool((totals - 1).abs().max() < _TOLERANCE)
    if is_distribution and scores.shape[1] > 2:
        return "log_probability" if is_log else "probability", 1
    extremes = []
    for fill in (-_EXTREME_OUTPUT, _EXTREME_OUTPUT):
        with HeadRecorder(scores.shape[1], fill) as recorder:
            extremes.append(compute_scores(x))
    orientation = -1 if (extremes[1] < extremes[0])[:, -1].any() else 1
    if is_distribution:
        return "log_probability" if is_log else "probability", orientation
    reach = 0.0 if recorder.activation else 0.4  # How far past 0.5 the scores must go, both ways.
    noise_scores = _iterate_noise_scores(compute_scores, x) if is_binary else ()
    for probe in chain([torch.cat(extremes)], noise_scores):
        if (values := probe[~probe.isnan()]).numel():
            low, high = min(low, values.min().item()), max(high, values.max().item())
        if not _may_be_probabilities(low, high):
            return "none", orientation
        is_log = low < -_TOLERANCE
        lowest, highest = (math.exp(low), math.exp(high)) if is_log else (low, high)
        if lowest < 0.5 - reach and highest > 0.5 + reach and (is_binary or not is_log):
            return "log_probability" if is_log else "probability", orientation
    return None if is_binary else "none", orientation  # With classes, the prediction is the same.


def _iterate_noise_scores(
    compute_scores: Callable[[Tensor], Tensor], x: Tensor
) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    for scale in _NOISE_SCALES:
        if scale > 0:
            noise = torch.rand(x.shape, generator=generator, device="cpu").to(x)
        with suppress(ValueError, AssertionError, RuntimeError):  # It may check its input's range.
            yield compute_scores(noise if scale == 1 else (noise - 0.5) * scale)
