"""Reads a classifier's logits before any post-processing: the output of its last linear layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._native import private_api
from .adapter import ModelAdapter
from .gradients import is_gradient_refusal
from .hidden_graph import call_with_hidden_graph
from .operations import AFFINE_LAYERS, PRODUCTS, get_operation_name, iterate_tensors
from .spec import OutputFormat

_LAYERS = AFFINE_LAYERS | PRODUCTS


class _LayerRecorder(TorchFunctionMode):
    """Keeps the output of each layer with one of `shapes`, unless a later such layer reads one."""

    def __init__(self, shapes: set[tuple[int, int]]) -> None:
        super().__init__()
        self.shapes, self.outputs = shapes, list[Tensor]()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if get_operation_name(func, kwargs or {})[0] in _LAYERS and self._has_shape(result):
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


class EarlyLogits:
    """`model`, returning those logits instead. An ensemble has several, which are averaged."""

    def __init__(self, model: Callable[..., Any], column_count: int, hides_graph: bool) -> None:
        self._model, self._column_count, self._hides_graph = model, column_count, hides_graph
        self.is_found = False

    def __call__(self, x: Tensor, **model_kwargs: Any) -> Tensor:
        if self._hides_graph and x.requires_grad:
            return call_with_hidden_graph(lambda alias: self._read_logits(alias, model_kwargs), x)
        return self._read_logits(x, model_kwargs)

    def _read_logits(self, x: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
        counts = (1, 2) if self._column_count <= 2 else (self._column_count,)
        constant = (x.flatten(1)[:, :1] * 0).expand(-1, self._column_count)
        with _LayerRecorder({(len(x), count) for count in counts}) as recorder:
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
    early = _probe_logits(adapter, x, kwargs, hides_graph=False)
    if early is None and adapter.spec.is_differentiable is False:
        return _probe_logits(adapter, x, kwargs, hides_graph=True)
    return early


def _probe_logits(
    adapter: ModelAdapter, x: Tensor, kwargs: Any, hides_graph: bool
) -> ModelAdapter | None:
    assert adapter.spec.output is not None
    column_count, readers = adapter.spec.output.column_count, list[EarlyLogits]()

    def wrap(model: Any) -> EarlyLogits:
        readers.append(EarlyLogits(model, column_count, hides_graph))
        return readers[0]

    early = adapter.wrap_model(wrap, None)
    early.model, early.output = readers[0], "logits"  # Passes without a gradient read them too.
    early.spec = replace(early.spec, output=OutputFormat(column_count=column_count))
    early(x.detach().requires_grad_(), kwargs)
    return early if readers[0].is_found and early.spec.is_differentiable else None
