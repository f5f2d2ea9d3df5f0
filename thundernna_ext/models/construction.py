"""Tells the modules that a pass constructs or copies, for which torch has no hook, from others."""

import copy
import sys
from collections.abc import Callable
from sys import monitoring
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._native import private_api
from .shared_state import Restore
from .state import ModelStateError

_UNRESERVED_TOOL_IDS = 3, 4
_BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)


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


def _updates_statistics(module: nn.Module) -> bool:
    return isinstance(module, _BATCH_NORMS) and module.training and module.track_running_stats


def _get_statistics(layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    return layer.running_mean, layer.running_var, layer.num_batches_tracked


def _copy_statistics(layer: nn.Module) -> list[Tensor]:
    """A lazy layer's are the values that its first call initializes them to."""
    pairs = zip(_get_statistics(layer), (0, 1, 0), strict=True)
    return [torch.tensor(value) if is_lazy(each) else each.clone() for each, value in pairs]


class BuiltModules:
    """The modules that the current pass has built, such as an inline `nn.Dropout()`. They run as
    built. To later passes, one that is kept is a module like any other."""

    def __init__(self) -> None:
        self.modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # By id.
        self._called_ids: set[int] = set()
        # For each batch norm: its buffers, and its count of train-mode calls since they were set.
        self._updates: WeakKeyDictionary[nn.Module, tuple[list[Tensor], int]] = WeakKeyDictionary()

    def record_call(self, module: nn.Module) -> None:
        self._called_ids.add(id(module))
        if _updates_statistics(module):
            with private_api.disable_torch_functions():
                values, count = self._pop_updates(module)
                self._updates[module] = values or _copy_statistics(module), count + 1

    def finish_pass(self) -> tuple[bool, list[Tensor]]:
        """Whether a module that ran has outlived the pass, and the parameters of all that have."""
        modules, called_ids = list(self.modules.values()), self._called_ids
        self.modules.clear()
        self._called_ids = set()
        is_kept = any(id(module) in called_ids for module in modules)
        return is_kept, private_api.get_own_tensors(modules)[0]

    def revert_updates(self, root: nn.Module) -> None:
        """Before a kept module is switched to eval mode, undoes what its first pass recorded."""
        for module in root.modules() if self._updates else ():
            if not _updates_statistics(module):
                continue
            values, count = self._pop_updates(module)
            if count > 1:  # The calls may be the attack's, or a calibration.
                raise ModelStateError(
                    f"The first pass built a {type(module).__name__} and ran it {count} times in "
                    "train mode, which changed its statistics. Build the model again, and either "
                    "do so before this call or call eval() where it is built."
                )
            for buffer, value in zip(_get_statistics(module), values, strict=True) if count else ():
                buffer.data.copy_(value)

    def _pop_updates(self, module: Any) -> tuple[list[Tensor], int]:
        """Nothing if the counter shows that other values were loaded since."""
        values, count = self._updates.pop(module, ([], 0))
        is_current = count and bool(module.num_batches_tracked == values[-1] + count)
        return (values, count) if is_current else ([], 0)

    def validate_observation(self, module: nn.Module) -> None:
        """Raises if constructions go unreported, so that `module` may have been built."""
        if id(_sentinel := nn.Module()) not in self.modules:
            raise RuntimeError(
                f"The model calls an unregistered {type(module).__name__} in train mode, and "
                "sys.monitoring, which shows whether forward built it, is unavailable: this is a "
                "debugger's prompt, or tool ids 3 and 4 are in use. Call eval() on that module."
            )
