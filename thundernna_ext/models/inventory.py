"""A model's registered modules, and those that its passes have been seen to call."""

import functools
import types
from itertools import islice
from typing import Any

from torch import Tensor, fx, nn

from .._native import private_api

_STOCK_PREFIXES = (
    *("torch.nn.modules.", "torch.nn.functional.", "timm.", "transformers."),
    *("torchvision.models.", "torchvision.ops.", "torchvision.transforms.transforms.Normalize"),
)
_BUILTIN_LAYERS = frozenset(cls for cls in vars(nn).values() if isinstance(cls, type))


@functools.lru_cache(maxsize=1024)
def is_stock_type(cls: Any) -> bool:
    return f"{cls.__module__}.{cls.__name__}".startswith(_STOCK_PREFIXES)


def _is_stock_callable(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return f"{value.__globals__.get('__name__')}.".startswith(_STOCK_PREFIXES)
    return isinstance(value, type | types.BuiltinFunctionType)


class ModelInventory:
    """`is_stock` means that a pass runs library layers only, so it needs no supervision, and
    `is_builtin` that they are all of torch.nn."""

    def __init__(self, model: Any) -> None:
        self.modules: list[nn.Module] = []
        self.module_ids: set[int] = set()
        self.module_types: set[type] = set()
        self.attribute_values: list[Any] = []
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        self.batch_size_limits = 1, 2**62  # Those that a `torch.export` module declares.
        owner = getattr(model, "__self__", None) if isinstance(model, types.MethodType) else model
        if isinstance(owner, nn.Module):
            self.add_tree(owner)
        functions = list(filter(callable, self.attribute_values))
        self.is_stock = (
            isinstance(model, nn.Module)
            and all(map(is_stock_type, self.module_types))
            and all(map(_is_stock_callable, functions))
            and not self.has_hooks()
        )
        self.is_builtin = self.is_stock and not functions and self.module_types <= _BUILTIN_LAYERS

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.parameters, *self.buffers]

    def add_tree(self, root: nn.Module) -> list[nn.Module]:
        """Adds `root` and its descendants, and returns the new ones, parents first."""
        modules = [root]
        self.module_ids.add(id(root))
        private_api.extend_with_descendants_(modules, self.module_ids)
        parameters, buffers = private_api.get_own_tensors(modules)
        self.modules += modules
        self.module_types.update(map(type, modules))
        for module in modules:  # The first attribute is `training`.
            self.attribute_values += islice(vars(module).values(), 1, None)
        self.parameters += parameters
        self.buffers += buffers
        if self.has_module_type(fx.GraphModule):
            limits = filter(None, map(_get_export_limits, modules))
            self.batch_size_limits = next(limits, self.batch_size_limits)
        return modules

    def has_module_type(self, cls: type) -> bool:
        return any(issubclass(module_type, cls) for module_type in self.module_types)

    def has_hooks(self) -> bool:
        """Whether the caller has code that runs around a layer and expects the real tensors."""
        return private_api.has_module_hooks(self.modules)

    def is_quantized(self) -> bool:
        class_paths = (cls.__module__ for cls in self.module_types | set(map(type, self.tensors)))
        return any(".quantized" in path or path.startswith("torchao") for path in class_paths)


def _get_export_limits(module: nn.Module) -> tuple[int, int] | None:
    if not (isinstance(module, fx.GraphModule) and "range_constraints" in vars(module)):
        return None
    for node in module.graph.find_nodes(op="placeholder")[:1]:
        for size in getattr(node.meta.get("val"), "shape", ())[:1]:
            if isinstance(size, int):
                return size, size
            for symbol, limits in vars(module)["range_constraints"].items():
                if str(symbol) == str(size):
                    return max(int(limits.lower), 1), int(min(limits.upper, 2**62))
    return None
