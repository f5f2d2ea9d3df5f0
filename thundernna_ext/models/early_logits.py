"""Reads a classifier's logits before any post-processing: the output of its last linear layer."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from .._native import private_api
from ..core.errors import logger
from .adapter import ModelAdapter
from .gradients import is_gradient_refusal
from .operations import AFFINE_LAYERS, PRODUCTS, get_operation_name, iterate_tensors
from .spec import OutputFormat

_LAYERS = AFFINE_LAYERS | PRODUCTS


class _LayerRecorder(TorchFunctionMode):
    """Keeps the output of each layer with one of `shapes`, unless a later such layer reads one."""

    def __init__(self, shapes: set[tuple[int, int]], overrides_no_grad: bool) -> None:
        super().__init__()
        self.overrides_no_grad = overrides_no_grad
        self.shapes, self.outputs = shapes, list[Tensor]()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_in_place = get_operation_name(func, kwargs)
        # A write to a tensor without a graph, which may be the model's own, gives it none.
        operands = () if "out" in kwargs else args[:1] if is_in_place else (*args, *kwargs.values())
        has_graph = self.overrides_no_grad and any(t.grad_fn for t in iterate_tensors(operands))
        with torch.enable_grad() if has_graph else nullcontext():
            result = func(*args, **kwargs)
            if name in _LAYERS and self._has_shape(result):
                if any(map(self._has_shape, iterate_tensors(args[:1]))):
                    self.outputs.clear()
                self.outputs.append(result.reshape(len(result), -1).clone())
        return result

    def _has_shape(self, value: Any) -> bool:
        return (
            isinstance(value, Tensor)
            and value.is_floating_point()
            and value.dim() > 1
            and (len(value), value.shape[1:].numel()) in self.shapes
            and not private_api.is_transformed(value)
        )


def _copy_values(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class EarlyLogits:
    """`model`, returning those logits instead. An ensemble has several, which are averaged."""

    def __init__(
        self, model: Callable[..., Any], column_count: int, overrides_no_grad: bool
    ) -> None:
        self._model, self._column_count = model, column_count
        self._overrides_no_grad, self.is_found = overrides_no_grad, False

    def __call__(self, x: Tensor, **model_kwargs: Any) -> Tensor:
        counts = (1, 2) if self._column_count <= 2 else (self._column_count,)
        constant = (x.flatten(1)[:, :1] * 0).expand(-1, self._column_count)
        overrides = self._overrides_no_grad and x.requires_grad
        with (
            # Code under no_grad may overwrite what the backward pass needs.
            saved_tensors_hooks(_copy_values, lambda saved: saved) if overrides else nullcontext(),
            _LayerRecorder({(len(x), count) for count in counts}, overrides) as recorder,
        ):
            try:
                self._model(x, **model_kwargs)
            except RuntimeError as error:  # The post-processing may be in numpy.
                if not is_gradient_refusal(error):
                    raise
        outputs = [each for each in recorder.outputs if each.shape == recorder.outputs[-1].shape]
        self.is_found |= bool(outputs)
        return sum(outputs[1:], outputs[0]) / len(outputs) if outputs else constant


def read_early_logits(adapter: ModelAdapter, x: Tensor, kwargs: Any) -> ModelAdapter | None:
    """An adapter for those logits, if a pass on `x` finds them and they have a gradient."""
    if adapter.spec.is_differentiable is False:
        try:
            return _read_early_logits(adapter, x, kwargs, overrides_no_grad=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            logger.info("The model does not run with gradients under its no_grad: %s", error)
    return _read_early_logits(adapter, x, kwargs, overrides_no_grad=False)


def _read_early_logits(
    adapter: ModelAdapter, x: Tensor, kwargs: Any, overrides_no_grad: bool
) -> ModelAdapter | None:
    assert adapter.spec.output is not None
    column_count, readers = adapter.spec.output.column_count, list[EarlyLogits]()

    def wrap(model: Any) -> EarlyLogits:
        readers.append(EarlyLogits(model, column_count, overrides_no_grad))
        return readers[0]

    early = adapter.wrap_model(wrap, None)
    early.model, early.output = readers[0], "logits"  # Passes without a gradient read them too.
    early.spec = replace(early.spec, output=OutputFormat(column_count=column_count))
    early(x.detach().requires_grad_(), kwargs)
    return early if readers[0].is_found and early.spec.is_differentiable else None
