"""Converts probabilities to logits that keep the model's own decision, and a gradient."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._native import private_api
from .operations import AFFINE_LAYERS, COPIES, get_operation_name

# A smooth activation is nearly flat beyond this magnitude of its input. A clamp is flat where it
# changes its input.
_SATURATION = {"sigmoid": 8, "log_sigmoid": 8, "softmax": 8, "log_softmax": 8, "exp": 8}
_SATURATION |= {"tanh": 4, "erf": 2, "ndtr": 3, "hardsigmoid": 3}
ACTIVATIONS = {"clamp", "clip", "clamp_min", "clamp_max", "hardtanh", "relu", "relu6"}
ACTIVATIONS |= _SATURATION.keys()
# These move or pick elements, so they apply to the logits as they do to the probabilities.
_SELECTIONS = COPIES | {"flatten", "reshape", "view", "squeeze", "unsqueeze", "getitem", "flip"}
_SELECTIONS |= {"T", "t", "transpose", "permute", "narrow", "index_select", "gather", "roll"}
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


class _Head(NamedTuple):
    """A sigmoid's or a softmax's output, or a selection from it, and the logits of its elements."""

    logits: Tensor
    output: Tensor
    version: int
    is_softmax: bool

    def is_output(self, value: Any) -> bool:
        return value is self.output and _get_version(value) == self.version


class HeadRecorder(TorchFunctionMode):
    """Records the activations that one pass applies to tensors with a column for each class."""

    def __init__(self, column_count: int) -> None:
        super().__init__()
        self._column_counts = (1, 2) if column_count <= 2 else (column_count,)
        self._activations: list[tuple[str, Tensor, Tensor]] = []  # The name, input and output.
        self._head: _Head | None = None

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        x: Any = args[0] if args else None
        if isinstance(x, Tensor) and private_api.is_transformed(x):
            return func(*args, **kwargs)
        name, is_in_place = get_operation_name(func, kwargs)
        head = self._head if self._head and self._head.is_output(x) else None
        if head and (name in _SELECTIONS or name == "log") and not is_in_place:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and result.is_floating_point():
                logits = (
                    head.logits
                    if name == "log" or name in COPIES
                    else func(head.logits, *args[1:], **kwargs)
                )
                self._head = _Head(logits, result, _get_version(result), head.is_softmax)
            return result
        if name in AFFINE_LAYERS and args:  # An activation that feeds a layer is a hidden one.
            self._activations = [each for each in self._activations if each[1].shape != x.shape]
        is_head = name in ("sigmoid", "log_sigmoid", "softmax") and args and x.dim() <= 2
        has_columns = (name in ACTIVATIONS or name == "log") and self._has_class_columns(x)
        if not (is_head or has_columns):
            return func(*args, **kwargs)
        source = x.clone()
        result = func(x if is_in_place else _DropNanGradient.apply(source), *args[1:], **kwargs)
        undoes_log = name == "exp" and any(each[0].startswith("log_") for each in self._activations)
        if has_columns and name != "log" and not undoes_log:
            self._activations.append((name, source, result))
        if name in ("sigmoid", "log_sigmoid", "softmax"):
            dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            is_over_columns = name != "softmax" or dim in (None, 1, 1 - x.dim())
            logits = source if is_over_columns else source.log_softmax(dim)
            self._head = _Head(logits, result, _get_version(result), name == "softmax")
        return result

    def compute_logits(self, item: Tensor, scores: Tensor, is_log: bool, is_binary: bool) -> Tensor:
        """`scores` are `item`, reshaped: probabilities or, if `is_log`, their logarithms. With
        `is_binary`, each element is its own decision at 0.5; else dimension 1 holds the classes."""
        if self._head and self._head.is_output(item) and not (is_binary and self._head.is_softmax):
            return self._head.logits.reshape(scores.shape).to(scores)
        logits = scores.clamp_min(math.log(_MIN_PROBABILITY)) if is_log else _compute_log(scores)
        excess = self._compute_excess(scores, is_binary)
        # Where rounding or a tie makes the logits disagree with the model, the model decides.
        if is_binary:
            is_positive = scores > (math.log(0.5) if is_log else 0.5)
            logits = logits - _compute_log(-scores.expm1() if is_log else 1 - scores)
            logits = logits + torch.where(is_positive, excess, -excess)
            tiny = torch.finfo(logits.dtype).eps
            decided = torch.where(is_positive, logits.clamp_min(tiny), logits.clamp_max(0))
        else:
            own_index = scores.argmax(1, keepdim=True)
            logits = logits - excess.expand_as(logits).scatter(1, own_index, 0)
            top, index = logits.detach().max(1, keepdim=True)
            top = torch.where(index == own_index, top, top.nextafter(top + top.abs() + 1))
            decided = logits.scatter(1, own_index, top)
        logits = decided.detach() + (logits - logits.detach()).nan_to_num(0.0)
        return logits.masked_fill(scores.isnan(), math.nan)

    def _compute_excess(self, scores: Tensor, is_binary: bool) -> Tensor:
        """How far the activations' inputs lie in their flat ranges: 0 while any of the smooth ones
        has a gradient. It continues the logits where the probabilities have stopped changing."""
        smooth, total = [], torch.zeros_like(scores)
        for name, x, output in self._activations:
            x = x.to(scores) - output.to(scores) if name not in _SATURATION else x.to(scores)
            x = x.reshape(len(x), -1) if scores.dim() == 2 else x
            if (
                x.shape[:1] + x.shape[2:] != scores.shape[:1] + scores.shape[2:]
                or x.shape[1] not in self._column_counts
            ):
                continue
            if x.shape[1] > scores.shape[1]:  # One column of a two-class softmax.
                x = x.diff(dim=1)
            elif (
                x.shape[1] > 1 and not is_binary and name in _SATURATION
            ):  # The head may have reordered the classes.
                agrees = x.argmax(1, keepdim=True) == scores.argmax(1, keepdim=True)
                x = (x.amax(1, keepdim=True) - x).where(agrees, math.inf)
            if name not in _SATURATION:
                total = total + x.abs()
            else:
                smooth.append((x.abs() - _SATURATION[name]).relu().expand_as(scores))
        return total + torch.stack(smooth).amin(0).nan_to_num(0, 0, 0) if smooth else total

    def _has_class_columns(self, x: Any) -> bool:
        is_float = isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 0
        return is_float and (x.dim() == 1 or x.shape[1] in self._column_counts)


def _compute_log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(_MIN_PROBABILITY).log()
