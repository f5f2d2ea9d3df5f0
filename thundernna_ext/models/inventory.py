"""Lists the modules and tensors behind a model, including those that are not registered."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, fx, nn

from .._native import private_api
from .references import find_reachable_objects, is_library_type

_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_BUILTIN_LAYERS = frozenset(cls for cls in vars(nn).values() if isinstance(cls, type))
_MODULE_FIELDS = frozenset(vars(nn.Module()))


def unwrap_model(model: Any) -> Any:
    """The model inside DataParallel, DistributedDataParallel and torch.compile."""
    while True:
        is_parallel = isinstance(model, _PARALLEL_WRAPPERS)
        inner = model.module if is_parallel else private_api.get_compiled_original(model)
        if inner is None:
            return model
        model = inner


@functools.lru_cache(maxsize=1024)
def _is_stateless_in_eval_mode(cls: type) -> bool:
    """Quantisation observers and traced graphs are library code, but ignore `training`."""
    return is_library_type(cls) and not cls.__module__.startswith(
        ("torch.ao", "torch.fx", "torch.jit")
    )


class ModelInventory:
    """A model's modules, parameters and buffers. Modules count whether they are registered or held
    in a container, a closure or a global. Registered modules come first."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self.modules: list[nn.Module] = []
        self._referenced: list[Any] = []
        visited_ids: set[int] = set()
        roots: list[Any] = [model]
        self._has_custom_code = False
        if isinstance(model, nn.Module):
            visited_ids.add(id(model))
            roots = self._add_modules([model], visited_ids)
        while roots:
            self._has_custom_code = True
            reachable = find_reachable_objects(roots, visited_ids)
            self._referenced += reachable
            unregistered = [value for value in reachable if isinstance(value, nn.Module)]
            roots = self._add_modules(unregistered, visited_ids)
        self.module_types = set(map(type, self.modules))
        # Whether every layer is one of torch.nn's own.
        self.is_builtin = not self._has_custom_code and self.module_types <= _BUILTIN_LAYERS
        self.parameters, self.buffers = private_api.get_own_tensors(self.modules)
        self.tensors: list[Tensor] = [*self.parameters, *self.buffers]

    def _add_modules(self, modules: list[nn.Module], visited_ids: set[int]) -> list[Any]:
        """Adds `modules` and their descendants. Returns what their custom code refers to."""
        private_api.extend_with_descendants_(modules, visited_ids)
        self.modules += modules
        roots = private_api.get_forward_hooks(modules)
        has_forward_hooks = bool(roots)
        for module in modules:
            attributes = vars(module)
            # A hook can read any attribute of a library module.
            if has_forward_hooks or not is_library_type(type(module)):  # type: ignore[arg-type]
                roots.append(type(module))
                if len(attributes) > len(_MODULE_FIELDS):
                    roots += [v for name, v in attributes.items() if name not in _MODULE_FIELDS]
            elif "forward" in attributes or "lambd" in attributes or "function" in attributes:
                # A patched method, torchvision's Lambda, or StraightThrough.
                roots += filter(callable, map(attributes.get, ("forward", "lambd", "function")))
        return roots

    def has_module_type(self, cls: type) -> bool:
        return any(issubclass(module_type, cls) for module_type in self.module_types)

    def has_hooks(self) -> bool:
        """Whether the caller has code that runs around a layer and expects the real tensors."""
        return private_api.has_module_hooks(self.modules)

    def is_from_known_libraries(self) -> bool:
        """Whether the forward pass runs no code of the caller's."""
        return not self._has_custom_code

    def may_write_buffers(self) -> bool:
        """Whether the model has code that could update a buffer in eval mode."""
        return self._has_custom_code or not all(map(_is_stateless_in_eval_mode, self.module_types))  # type: ignore[arg-type]

    def is_quantized(self) -> bool:
        class_paths = (cls.__module__ for cls in self.module_types | set(map(type, self.tensors)))
        return any(".quantized" in path or path.startswith("torchao") for path in class_paths)

    def mixes_samples(self) -> bool:
        """Batch norm without running statistics makes each output depend on the whole batch."""
        for module in self.modules:
            if private_api.get_own_buffers(module).get("running_mean", 0) is None:
                if not isinstance(module, _INSTANCE_NORMS):
                    return True
            elif isinstance(module, fx.GraphModule) and any(
                "batch_norm" in str(node.target) and node.args[3:5] == (None, None)
                for node in module.graph.nodes
            ):
                return True
        return False

    def get_batch_size_limits(self) -> tuple[int, int | None]:
        """The smallest and the largest batch that a `torch.export` module in the model accepts."""
        if self.is_builtin or not self.has_module_type(fx.GraphModule):
            return 1, None
        for module in self.modules:
            if isinstance(module, fx.GraphModule) and hasattr(module, "range_constraints"):
                for node in module.graph.find_nodes(op="placeholder")[:1]:
                    for size in getattr(node.meta.get("val"), "shape", ())[:1]:
                        if isinstance(size, int):
                            return size, size
                        for symbol, limits in vars(module)["range_constraints"].items():
                            if str(symbol) == str(size):
                                upper = int(limits.upper) if limits.upper < 2**31 else None
                                return max(int(limits.lower), 1), upper
        return 1, None

    def get_fingerprint_objects(self) -> list[Any]:
        """Every object that the forward pass can read. Replacing one changes the model."""
        attributes = chain.from_iterable(map(dict.values, map(vars, self.modules)))
        return [*attributes, *self.module_types, *self._referenced]
