"""Tells the modules that a pass constructs or copies, for which torch has no hook, from others."""

import copy
import sys
from collections.abc import Callable
from sys import monitoring
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from .._native import private_api
from .shared_state import Restore
from .state import is_dense, restore_values

_UNRESERVED_TOOL_IDS = 3, 4


def observe_construction(callback: Callable[[nn.Module], None]) -> Restore:
    """Only the functions that create a module are instrumented, so no other code slows down."""
    tool_id = next((i for i in _UNRESERVED_TOOL_IDS if monitoring.get_tool(i) is None), None)
    if tool_id is None:
        return lambda: None
    functions = nn.Module.__init__, nn.Module.__setstate__, copy.deepcopy, private_api.replicate

    def observe_return(_code: Any, _offset: int, value: Any) -> None:
        arguments = sys._getframe(1).f_locals
        module: Any = arguments.get("self") if value is None else value
        is_original = module is arguments.get("x")  # A memo can exempt it from deepcopy(x).
        if issubclass(type(module), nn.Module) and not is_original:
            callback(module)

    monitoring.use_tool_id(tool_id, "thundernna_ext")
    monitoring.register_callback(tool_id, monitoring.events.PY_RETURN, observe_return)
    for function in functions:
        monitoring.set_local_events(tool_id, function.__code__, monitoring.events.PY_RETURN)

    def stop_observing() -> None:
        for function in functions:
            monitoring.set_local_events(tool_id, function.__code__, monitoring.events.NO_EVENTS)
        monitoring.free_tool_id(tool_id)

    return stop_observing


def _updates_statistics(module: Any) -> bool:
    return (
        isinstance(module, private_api.BatchNorm)
        and module.training
        and all(is_lazy(each) or is_dense(each) for each in _get_statistics(module))
    )


def _get_statistics(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    return layer.running_mean, layer.running_var, layer.num_batches_tracked


def _copy_statistics(layer: nn.Module) -> list[Tensor]:
    """A lazy layer's are the values that its first call initializes them to."""
    pairs = zip(_get_statistics(layer), (0, 1, 0), strict=True)
    return [torch.tensor(value) if is_lazy(t) else t.detach().clone() for t, value in pairs]


def _has_statistics(layer: nn.Module, values: list[Tensor]) -> bool:
    return all(
        value.shape in ((), tensor.shape)
        and tensor.allclose(value.to(tensor), rtol=0, atol=0, equal_nan=True)
        for tensor, value in zip(_get_statistics(layer), values, strict=True)
        if not is_lazy(tensor)
    )


class _BatchNormUpdates(NamedTuple):
    """A layer's statistics before and after `call_count` calls that changed its moments."""

    before: list[Tensor]
    after: list[Tensor]
    call_count: int


class BuiltModules:
    """The modules that the current pass has built, such as an inline `nn.Dropout()`. They run as
    built. To later passes, one that is kept is a module like any other."""

    def __init__(self) -> None:
        self.modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # By id.
        self._called_ids: set[int] = set()
        self._hooks: list[RemovableHandle] = []  # KeyboardInterrupt skips even `always_call`.
        self._updates: WeakKeyDictionary[nn.Module, _BatchNormUpdates] = WeakKeyDictionary()

    def record_call(self, module: nn.Module) -> None:
        self._called_ids.add(id(module))
        if not _updates_statistics(module):
            return
        with private_api.disable_torch_functions():
            values = _copy_statistics(module)
            before, _, call_count = self._get_updates(module) or (values, values, 0)

        def record_update(layer: nn.Module, *_: Any) -> None:
            handle.remove()
            with private_api.disable_torch_functions():
                if not _has_statistics(layer, values):
                    after = _copy_statistics(layer)
                    is_update = not _has_statistics(layer, [*values[:2], after[2]])
                    self._updates[layer] = _BatchNormUpdates(before, after, call_count + is_update)

        handle = module.register_forward_hook(record_update, always_call=True)
        self._hooks.append(handle)

    def finish_pass(self) -> tuple[bool, list[Tensor]]:
        """Whether a module that ran has outlived the pass, and the parameters of all that have."""
        while self._hooks:
            self._hooks.pop().remove()
        modules, called_ids = list(self.modules.values()), self._called_ids
        self.modules.clear()
        self._called_ids = set()
        is_kept = any(id(module) in called_ids for module in modules)
        return is_kept, private_api.get_own_tensors(modules)[0]

    def revert_updates(self, root: nn.Module | None = None) -> list[str]:
        """Undoes the update of each kept batch norm under `root`, or of all. Names those that had
        several, which may be a calibration."""
        if not self._updates:
            return []
        names = []
        for module in list(self._updates if root is None else root.modules()):
            if (updates := self._get_updates(module)) and updates.call_count > 1:
                names.append(type(module).__name__)
            elif updates:
                pairs = zip(_get_statistics(module), updates.before, strict=True)
                restore_values((buffer, value.expand_as(buffer)) for buffer, value in pairs)
        return names

    def _get_updates(self, module: nn.Module) -> _BatchNormUpdates | None:
        """None too if other statistics have been loaded since."""
        updates = self._updates.get(module) if _updates_statistics(module) else None
        return updates if updates and _has_statistics(module, updates.after) else None

    def validate_observation(self, module: nn.Module) -> None:
        """Raises if constructions go unreported, so that `module` may have been built."""
        if id(_sentinel := nn.Module()) not in self.modules:
            raise RuntimeError(
                f"The model calls an unregistered {type(module).__name__} in train mode, and "
                "sys.monitoring, which shows whether forward built it, is unavailable: this is a "
                "debugger's prompt, or tool ids 3 and 4 are in use. Call eval() on that module."
            )
