"""Switches modules to eval mode and back, while other threads may be doing the same."""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from .._native import private_api
from .inventory import is_stock_type
from .shared_state import LOCK, Restore, acquire_state

_switches: dict[int, "_Switch"] = {}  # By the id of each module that some call has switched.


@functools.lru_cache(maxsize=1024)
def _overrides_mode_methods(cls: Any) -> bool:
    """False too for a `train` or an `eval` of another meaning, such as one that starts training."""
    if cls.train is nn.Module.train and cls.eval is nn.Module.eval:
        return False
    arguments = list(inspect.signature(cls.train).parameters.values())[1:2]
    takes_mode = any(each.name == "mode" or each.default is True for each in arguments)
    return takes_mode and len(inspect.signature(cls.eval).parameters) == 1


def _set_training_flag(module: nn.Module, training: bool) -> None:
    attributes = vars(module)  # Module.train() recurses, and Module.__setattr__ is slow.
    if "training" in attributes:
        attributes["training"] = training
    else:  # TorchScript keeps the flag in C++.
        module.training = training


class _Switch:
    """An overridden `train()` is called in both directions, since it may maintain a cache. Its side
    effects on flags and on its own parameters, such as merging an adapter, are then reverted."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.ids = set(map(id, modules))
        reached = [module for module in modules if _overrides_mode_methods(type(module))]  # type: ignore[arg-type]
        private_api.extend_with_descendants_(reached, set(map(id, reached)))
        self.flags = [(module, module.training) for module in (*modules, *reached)]
        self.overriding = [(m, m.training) for m in reached if _overrides_mode_methods(type(m))]  # type: ignore[arg-type]
        parameters = private_api.get_own_tensors(reached)[0]
        self.requires_grad = [(tensor, tensor.requires_grad) for tensor in parameters]
        custom = [module for module, _ in self.overriding if not is_stock_type(type(module))]  # type: ignore[arg-type]
        parameters = private_api.get_own_tensors(custom)[0]
        self.values = [(tensor, tensor.detach().clone()) for tensor in parameters]

    def apply(self) -> Restore:
        _switches.update(dict.fromkeys(self.ids, self))
        try:
            for module, _ in self.overriding:  # Parents come before their children.
                if module.training and id(module) in self.ids:
                    module.eval()
        except BaseException:
            self.restore()
            raise
        for module, training in self.flags:
            _set_training_flag(module, training and id(module) not in self.ids)
        return self.restore

    def restore(self) -> None:
        for module_id in self.ids:
            del _switches[module_id]
        try:
            for module, training in self.overriding:
                if module.training != training:
                    module.train(training)
        finally:
            for module, training in self.flags:
                _set_training_flag(module, training)
            for tensor, requires_grad in self.requires_grad:
                tensor.requires_grad = requires_grad
            for tensor, value in self.values:
                tensor.data.copy_(value)


class EvalMode:
    """One call's switches. A module in eval mode keeps the modes that its user gave its layers,
    unless `is_forced`. The functions that undo the switches are appended to `restores`."""

    def __init__(self, is_forced: bool, restores: list[Restore]) -> None:
        self._is_forced, self._restores = is_forced, restores
        self._pending: dict[int, nn.Module] = {}
        self._parents: dict[int, nn.Module] = {}

    def add_tree(self, tree: list[nn.Module]) -> list[int]:
        """Finds the modules to switch before they run, and returns the ids of those that stay in
        train mode. The root comes first in `tree`."""
        root, modules = tree[0], tree[:1]
        with LOCK:
            for module in modules:
                if module.training or id(module) in _switches:
                    self._pending[id(module)] = module
                elif not self._is_forced:
                    continue
                for child in private_api.get_children(module):
                    if id(child) not in self._parents and child is not root:
                        self._parents[id(child)] = module
                        modules.append(child)
            return [id(m) for m in tree if m.training and id(m) not in self._pending]

    def switch_all(self) -> None:
        self._switch(list(self._pending.values()))

    def switch_for_call(self, module: nn.Module) -> None:
        """Also switches what can run without a call of its own: the module's ancestors, through
        another method, and its leaves, through `forward`."""
        if not self._pending:
            return
        parent = self._parents.pop(id(module), None)
        if parent is not None:
            self.switch_for_call(parent)
        if _overrides_mode_methods(type(module)):  # type: ignore[arg-type]
            return self._switch(module.modules())
        children = private_api.get_children(module)
        return self._switch([module, *(c for c in children if not private_api.get_children(c))])

    def _switch(self, modules: Iterable[nn.Module]) -> None:
        modules = [module for module in modules if self._pending.pop(id(module), None) is not None]
        with LOCK:
            switches = {_switches[id(module)] for module in modules if id(module) in _switches}
            remaining = [module for module in modules if id(module) not in _switches]
            for switch in [*switches, _Switch(remaining)] if remaining else switches:
                self._restores.append(acquire_state(switch, switch.apply))
