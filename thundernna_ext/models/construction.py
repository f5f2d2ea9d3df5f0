"""Tells the modules that a pass constructs or copies, for which torch has no hook, from others."""

import copy
import sys
from collections.abc import Callable
from sys import monitoring
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from .._native import private_api
from .shared_state import Restore
from .state import is_dense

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


class BuiltModules:
    """The modules that the current pass has built, such as an inline `nn.Dropout()`. They run as
    built. To later passes, one that is kept is a module like any other."""

    def __init__(self) -> None:
        self.modules: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # By id.
        self._buffers: dict[int, list[tuple[Tensor, Tensor]]] = {}  # Before each one's last call.

    def clear(self) -> None:
        self.modules.clear()
        self._buffers.clear()

    def record_call(self, module: nn.Module) -> None:
        with private_api.disable_torch_functions():
            buffers = filter(is_dense, private_api.get_own_tensors([module])[1])
            self._buffers[id(module)] = [(each, each.detach().clone()) for each in buffers]

    def revert_kept_modules(self) -> bool:
        """Whether a module that ran has outlived the pass. Its train-mode update is reverted."""
        kept = [module for key in self._buffers if (module := self.modules.get(key)) is not None]
        for module in kept:
            for tensor, value in self._buffers[id(module)] if module.training else ():
                tensor.data = value
        return bool(kept)

    def validate_observation(self, module: nn.Module) -> None:
        """Raises if constructions go unreported, so that `module` may have been built."""
        if id(_sentinel := nn.Module()) not in self.modules:
            raise RuntimeError(
                f"The model calls an unregistered {type(module).__name__} in train mode, and "
                "sys.monitoring, which shows whether forward built it, is unavailable: this is a "
                "debugger's prompt, or tool ids 3 and 4 are in use. Call eval() on that module."
            )
