"""Records an autograd graph through a model's own `no_grad`, without the model seeing it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from .._native.private_api import pytree
from ..core.errors import logger
from .operations import TensorTable, get_operation_name, iterate_tensors


def _copy_values(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class _HiddenGraph(TorchFunctionMode):
    """The model receives detached aliases, and each operation runs on their sources instead. So its
    code behaves as it does without gradients, and no tensor that it keeps has a graph."""

    def __init__(self) -> None:
        super().__init__()
        self._sources = TensorTable[Tensor]()

    def create_alias(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        self._sources.set(alias := tensor.detach(), tensor)
        return alias

    def get_source(self, tensor: Tensor) -> Tensor:
        """An alias that requires gradients belongs to a backward pass of the model's own."""
        source = self._sources.get(tensor)
        return tensor if source is None or tensor.requires_grad else source

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_in_place = get_operation_name(func, kwargs)
        operands = iterate_tensors(args[:1] if is_in_place else (*args, *kwargs.values()))
        if name == "requires_grad" or all(self.get_source(each) is each for each in operands):
            return func(*args, **kwargs)
        sources, named_sources = pytree.tree_map_only(Tensor, self.get_source, (args, kwargs))
        try:
            # The model may overwrite what the backward pass needs, so that is saved as copies.
            with torch.enable_grad(), saved_tensors_hooks(_copy_values, lambda saved: saved):
                result = func(*sources, **named_sources)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # Autograd refuses the operation, as it does `numpy` and `out=`.
            return func(*args, **kwargs)
        if is_in_place:
            return None if result is None else args[0]
        has_tensors = any(True for _ in iterate_tensors([result]))
        return pytree.tree_map_only(Tensor, self.create_alias, result) if has_tensors else result


class _HiddenGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        graph, context.x = _HiddenGraph(), x.detach().requires_grad_()
        with torch.enable_grad():
            alias = graph.create_alias(context.x.clone())
            with graph:
                output = function(alias)
        context.output = graph.get_source(output)
        return output.detach()

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        try:
            return torch.autograd.grad(context.output, context.x, grad_outputs)[0], None
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            logger.info("No gradient passes through the model's no_grad: %s", error)
            return torch.zeros_like(context.x), None


def call_with_hidden_graph(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, with a gradient. The gradient is zero in a pass that has an operation without
    a derivative."""
    return _HiddenGradient.apply(x, function)
