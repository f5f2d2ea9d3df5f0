"""Decides whether scores are logits, probabilities or log-probabilities.

A value outside 0..1 proves that they are not probabilities. Values inside prove nothing, so the
model is then driven to its extremes, and the decision never rests on the batch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._native.private_api import is_transformed
from .head import ACTIVATIONS
from .operations import AFFINE_LAYERS, PRODUCTS, get_operation_name, iterate_tensors
from .spec import Activation

_TOLERANCE = 0.01  # A mean of bfloat16 probabilities can exceed 1 by this much.
_EXTREME_OUTPUTS = range(30, 44, 2)
_NOISE_SCALES = (1.0, 4.0, -4.0, 30.0, -30.0, 1000.0, -1000.0)
_VIEW_GRAD_NODES = ("ViewBackward", "SqueezeBackward", "ToCopyBackward")
_POOLING_GRAD_NODES = (*_VIEW_GRAD_NODES, "MeanBackward", "AsStridedBackward")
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


def _skip_nodes(node: Any, names: tuple[str, ...]) -> Any:
    while node is not None and node.name().startswith(names):
        node = node.next_functions[0][0]
    return node


def is_evidently_logits(scores: Tensor, is_binary: bool) -> bool:
    """The test that needs no further pass."""
    node = _skip_nodes(scores.grad_fn, _VIEW_GRAD_NODES)
    pooled = _skip_nodes(node, _POOLING_GRAD_NODES)
    if pooled is not None and pooled.name().startswith("ReluBackward"):  # As in SqueezeNet's head.
        node = pooled.next_functions[0][0]
    # A last layer may average probabilities. Among classes, that changes no prediction.
    if not is_binary and node is not None and node.name().startswith(_LOGIT_GRAD_NODES):
        return True
    return not scores.numel() or not _may_be_probabilities(*_get_range(scores))


def validate_probabilities(scores: Tensor) -> None:
    outside = scores.detach()[(scores < -_TOLERANCE) | (scores > 1 + _TOLERANCE)]
    if outside.numel():
        raise ValueError(
            f'output="probabilities" requires values in 0..1, got {outside[0].item():.3g}: '
            'pass output="logits" or leave it out'
        )


def _may_average(parameters: list[Tensor]) -> bool:
    """Whether a layer's weight and bias are those of a sum. False if packed, sparse or vmapped."""
    return all(
        each.layout == torch.strided
        and each.is_floating_point()
        and not is_transformed(each)
        and (each >= 0).all()
        for each in parameters
    ) and any(each.dim() > 1 and each.any() for each in parameters)


class _ExtremeLayers(TorchFunctionMode):
    """Replaces every layer's output by large columns that alternate between two signs. A layer
    that may average or blur probabilities is kept."""

    def __init__(self, even_sign: int, odd_sign: int) -> None:
        super().__init__()
        self.even_sign, self.odd_sign, self.is_squashed = even_sign, odd_sign, False
        # They differ between layers, so that the difference of two heads is not 0.
        self.magnitudes = cycle(_EXTREME_OUTPUTS)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, (name, _) = func(*args, **kwargs), get_operation_name(func, kwargs)
        self.is_squashed = name in ACTIVATIONS or (self.is_squashed and name not in PRODUCTS)
        if name not in AFFINE_LAYERS or result.dim() < 2:
            return result
        operands = list(iterate_tensors([*args, *({"input": None} | kwargs).values()]))
        data = operands.pop(1 if name == "addmm" else 0)
        if _may_average(operands):
            # A normalization turns constant columns into 0, which shows nothing about the range.
            if self.is_squashed and not is_transformed(data):
                self.is_squashed = not (data.abs() <= _TOLERANCE).all()
            return result
        self.is_squashed = False
        if not result.is_quantized:
            magnitude = next(self.magnitudes)
            result = torch.full_like(result, self.even_sign * magnitude)
            result[:, 1::2] = self.odd_sign * magnitude
        return result


@torch.no_grad()
def detect_activation(
    scores: Tensor, is_binary: bool, compute_scores: Callable[[Tensor], Tensor], x: Tensor
) -> Activation | None:
    """The activation behind `scores`, which `compute_scores` gave for `x`; None if it cannot be
    told. A logit that stayed in 0..1 would never change class."""
    low, high = _get_range(scores)
    is_log = high <= _TOLERANCE
    totals = (scores.exp() if is_log else scores).sum(1).nan_to_num(1.0)
    if not is_binary and (totals - 1).abs().max() < _TOLERANCE:
        return "log_probability" if is_log else "probability"
    # Alternating signs saturate a softmax, and equal ones do not cancel in a mean.
    extremes = []
    for signs in [(1, 1), (-1, -1)] * is_binary + [(-1, 1), (1, -1)]:
        with _ExtremeLayers(*signs) as mode:
            extremes.append(compute_scores(x))
        if not _may_be_probabilities(*_get_range(extremes[-1])):
            return "none"
    probes = torch.stack(extremes)
    observed = torch.cat([scores.detach()[None], probes]).flatten()
    low, high = _get_range(observed)
    if not _may_be_probabilities(low, high) or (low < -_TOLERANCE and not is_binary):
        return "none"
    # Probes that cancel or reach no layer give equal scores, which show nothing.
    if not _spans_probabilities(probes, low < -_TOLERANCE):
        if not is_binary:
            return "none"  # With classes, the prediction is the same.
        probes = scores.detach().flatten()
        for noise_scores in _iterate_noise_scores(compute_scores, x):
            probes = torch.cat([probes, noise_scores[~noise_scores.isnan()]])
            low, high = _get_range(torch.cat([observed, probes]))
            if not _may_be_probabilities(low, high):
                return "none"
        if not (mode.is_squashed or _spans_probabilities(probes, low < -_TOLERANCE)):
            return None
    return "log_probability" if low < -_TOLERANCE else "probability"


def _spans_probabilities(scores: Tensor, is_log: bool) -> bool:
    """Whether some score goes from near 0 to near 1 along the first dimension."""
    probabilities = scores.exp() if is_log else scores
    return bool(((probabilities < 0.1).any(0) & (probabilities > 0.9).any(0)).any())


def _iterate_noise_scores(
    compute_scores: Callable[[Tensor], Tensor], x: Tensor
) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    for scale in _NOISE_SCALES:
        if scale > 0:
            noise = torch.rand(x.shape, generator=generator, device="cpu").to(x)
        with suppress(ValueError, AssertionError, RuntimeError):  # It may check its input's range.
            yield compute_scores(noise if scale == 1 else (noise - 0.5) * scale)
