"""Lets a detector's frozen batch norms fold into their convolutions.

Such a layer multiplies by values that it computes in each pass, which no rule can tell from data.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

_DEFAULT_EPS = 1e-5  # That of transformers' layers, which have no such attribute.


def is_frozen_batch_norm(layer_type: type) -> bool:
    is_library = layer_type.__module__.startswith(("torchvision.", "transformers."))
    return is_library and layer_type.__name__.endswith("FrozenBatchNorm2d")


@contextmanager
def replace_frozen_batch_norms(layers: Iterable[nn.Module]) -> Iterator[None]:
    """In this thread, each of `layers` runs on one pixel, and `batch_norm` gives its output."""
    inputs, thread_id = dict.fromkeys(map(id, layers)), threading.get_ident()

    def is_replaced(layer: nn.Module, arguments: Any) -> bool:
        return id(layer) in inputs and len(arguments) == 1 and threading.get_ident() == thread_id

    def replace_input(layer: Any, arguments: Any) -> Any:
        if not is_replaced(layer, arguments):
            return None
        inputs[id(layer)] = arguments[0]
        return layer.weight.view(1, -1, 1, 1)

    def replace_output(layer: Any, arguments: Any, _: Any) -> Any:
        if not is_replaced(layer, arguments):
            return None
        x: Any = inputs[id(layer)]
        inputs[id(layer)] = None
        tensors = layer.running_mean, layer.running_var, layer.weight, layer.bias
        return functional.batch_norm(x, *tensors, eps=getattr(layer, "eps", _DEFAULT_EPS))

    with ExitStack() as stack:
        if inputs:
            stack.enter_context(register_module_forward_pre_hook(replace_input))
            stack.enter_context(register_module_forward_hook(replace_output))
        yield
