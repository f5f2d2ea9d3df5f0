"""Converts probabilities to logits that keep the model's own decision, and a gradient."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._native import private_api
from .operations import AFFINE_LAYERS, COPIES, get_operation_name
from .spec import OutputFormat

# Operations after an activation that keep its input as the logits, if they keep every element.
_ORDER_PRESERVING = COPIES | {"log", "flatten", "reshape", "view", "squeeze", "unsqueeze"}
# Where a head saturates, this multiple of the last layers' output is the only gradient.
_LAYER_WEIGHT = 0.01
_MIN_PROBABILITY = 1e-30


class _DropNanGradient(torch.autograd.Function):
    """The backward pass of a saturated head multiplies 0 by infinity."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.nan_to_num(0, 0, 0)


def _get_version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else private_api.get_version(tensor)


class HeadRecorder(TorchFunctionMode):
    """Records one pass's last sigmoid or softmax, and its last layers with a column for each class.
    Given `fill`, it replaces every layer's output by columns that alternate and end in `fill`."""

    def __init__(self, column_count: int, fill: float | None = None) -> None:
        super().__init__()
        self._column_counts = (1, 2) if column_count <= 2 else (column_count,)
        self._fill = fill
        self.layer_outputs: list[Tensor] = []
        self.activation: str | None = None
        self._source: tuple[Tensor, int] | None = None  # The activation's input, and its version.
        self._result: tuple[Tensor, int] | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_in_place = get_operation_name(func, kwargs)
        if name in AFFINE_LAYERS:
            return self._record_layer(args, func(*args, **kwargs))
        if args and name in ("sigmoid", "log_sigmoid", "softmax"):
            source = args[0].clone() if is_in_place else args[0]
            result, self.activation = func(*args, **kwargs), name
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            if name != "softmax" or dim in (None, 1, 1 - source.dim()):
                self._source = source, _get_version(source)
                self._result = result, _get_version(result)
            return result
        result = func(*args, **kwargs)
        if args and self._result and args[0] is self._result[0] and isinstance(result, Tensor):
            is_reshape = name == "getitem" and result.dim() != args[0].dim()
            is_whole = result.numel() == args[0].numel() and _is_current(self._result)
            if is_whole and (is_reshape or name in _ORDER_PRESERVING):
                self._result = result, _get_version(result)
        return result

    def get_logits(self, item: Tensor, is_binary: bool) -> Tensor | None:
        """The activation's input, if `item` is its result."""
        if self._result is None or self._source is None or self._result[0] is not item:
            return None
        is_usable = _is_current(self._result) and _is_current(self._source)
        return (
            self._source[0]
            if is_usable and not (is_binary and self.activation == "softmax")
            else None
        )

    def _record_layer(self, args: Any, result: Tensor) -> Tensor:
        if result.dim() < 2:
            return result
        if self._fill is not None:
            signs = (-1) ** torch.arange(result.shape[1] - 1, -1, -1, device=result.device)
            return (
                torch.zeros_like(result).transpose(1, -1).add_(signs * self._fill).transpose(1, -1)
            )
        if self.layer_outputs and args and args[0].shape == self.layer_outputs[-1].shape:
            self.layer_outputs.pop()  # That was a hidden layer.
        if result.shape[1] not in self._column_counts:
            return result
        self.layer_outputs.append(result.clone())
        return _DropNanGradient.apply(self.layer_outputs[-1])


def _is_current(entry: tuple[Tensor, int]) -> bool:
    return _get_version(entry[0]) == entry[1]


def compute_logits(
    scores: Tensor, layer_outputs: list[Tensor], output_format: OutputFormat, is_binary: bool
) -> Tensor:
    """`scores` are probabilities or their logarithms. With `is_binary`, each element is its own
    decision at 0.5; else dimension 1 holds the classes."""
    is_log = output_format.activation == "log_probability"
    logits = scores.clamp_min(math.log(_MIN_PROBABILITY)) if is_log else _compute_log(scores)
    if is_binary:
        logits = logits - _compute_log(-scores.expm1() if is_log else 1 - scores)
    parts = [_align_columns(output.to(scores), scores) for output in layer_outputs]
    if parts := [part for part in parts if part.numel() == scores.numel()]:
        mean = torch.stack([part.reshape(scores.shape) for part in parts]).mean(0)
        if is_binary or scores.shape[1] == 2:
            mean = mean * output_format.orientation
        else:  # The head may have reordered the classes.
            mean = mean * (mean.argmax(1, keepdim=True) == scores.argmax(1, keepdim=True))
        logits = logits + _LAYER_WEIGHT * mean
    # Where the two disagree, the model's own decision holds.
    if is_binary:
        is_positive, tiny = (
            scores > (math.log(0.5) if is_log else 0.5),
            torch.finfo(logits.dtype).eps,
        )
        decided = torch.where(is_positive, logits.clamp_min(tiny), logits.clamp_max(0))
    else:
        (top, index), own_index = logits.detach().max(1, True), scores.argmax(1, keepdim=True)
        top = torch.where(index == own_index, top, top.nextafter(top + top.abs() + 1))
        decided = logits.scatter(1, own_index, top)
    logits = decided.detach() + (logits - logits.detach()).nan_to_num(0.0)
    return logits.masked_fill(scores.isnan(), math.nan)


def _compute_log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(_MIN_PROBABILITY).log()


def _align_columns(output: Tensor, scores: Tensor) -> Tensor:
    if output.shape[1] == scores.shape[1]:
        return output
    return output.diff(dim=1) if output.shape[1] == 2 else torch.cat([-output, output], 1)
