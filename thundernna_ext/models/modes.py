"""Switches modules to eval mode and back, while other threads may be doing the same."""

import functools
import inspect
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._native import private_api
from .inventory import is_stock_type
from .shared_state import LOCK, Restore, acquire_state
from .state import is_dense, restore_values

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
    effects on flags and on parameters, such as merging an adapter, are then reverted."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.ids = set(map(id, modules))
        reached = [module for module in modules if _overrides_mode_methods(type(module))]  # type: ignore[arg-type]
        private_api.extend_with_descendants_(reached, set(map(id, reached)))
        self.flags = [(module, module.training) for module in (*modules, *reached)]
        self.overriding = [(m, m.training) for m in reached if _overrides_mode_methods(type(m))]  # type: ignore[arg-type]
        parameters = private_api.get_own_tensors(reached)[0]
        self.requires_grad = [(tensor, tensor.requires_grad) for tensor in parameters]
        self.custom_modules = [m for m, _ in self.overriding if not is_stock_type(type(m))]  # type: ignore[arg-type]
        # An adapter may wrap the layer that it merges into. Copying a whole model would be slow.
        children = chain.from_iterable(map(private_api.get_children, self.custom_modules))
        self.custom_modules += list(children)
        self.values = self._copy_values()
        self.slots: list[tuple[nn.Module, str, Tensor]] = []  # After an `eval()` that wrote.
        self.changed_ids: set[int] = set()  # Of the parameters that `eval()` or `train()` wrote.

    def _copy_values(self) -> list[tuple[Tensor, Tensor]]:
        parameters = private_api.get_own_tensors(self.custom_modules)[0]  # Buffers may be caches.
        return [(tensor, tensor.detach().clone()) for tensor in filter(is_dense, parameters)]

    def _record_changes(self, values: list[tuple[Tensor, Tensor]]) -> None:
        self.changed_ids.update(id(each[0]) for each in values if not torch.equal(*each))

    def apply(self) -> Restore:
        _switches.update(dict.fromkeys(self.ids, self))
        try:
            for module, _ in self.overriding:  # Parents come before their children.
                if module.training and id(module) in self.ids:
                    module.eval()
        except BaseException:
            self._record_changes(self.values)
            self.restore()
            raise
        self._record_changes(self.values)
        if self.changed_ids:
            self.slots = private_api.get_state_slots(self.custom_modules)
        for module, training in self.flags:
            _set_training_flag(module, training and id(module) not in self.ids)
        return self.restore

    def restore(self) -> None:
        for module_id in self.ids:
            del _switches[module_id]
        values = self._copy_values()  # `functional_call` may have swapped in others at first.
        try:
            for module, training in self.overriding:
                if module.training != training:
                    module.train(training)
        finally:
            for module, training in self.flags:
                _set_training_flag(module, training)
            for tensor, requires_grad in self.requires_grad:
                if tensor.requires_grad != requires_grad:
                    tensor.requires_grad = requires_grad
            self._record_changes(values)
            restore_values(pair for pair in values + self.values if id(pair[0]) in self.changed_ids)


def switch_to_eval(
    tree: list[nn.Module], restores: list[Restore], ancestor: nn.Module | None = None
) -> list[nn.Module]:
    """Switches `tree`, whose root comes first, and appends what undoes it to `restores`. A module
    in eval mode keeps the layers that its user put in train mode; those are returned.
    `ancestor` is a module in which a pass has registered the root."""
    with LOCK:
        modules = [module for module in tree if module.training or id(module) in _switches]
        if not modules:
            return []
        kept_ids = set() if ancestor is None or id(ancestor) in _switches else {id(tree[0])}
        for module in tree if kept_ids or len(modules) < len(tree) else ():  # Parents come first.
            if id(module) in kept_ids or not (module.training or id(module) in _switches):
                kept_ids.update(map(id, private_api.get_children(module)))
        switches = {_switches[id(module)] for module in modules if id(module) in _switches}
        remaining = [m for m in modules if id(m) not in _switches and id(m) not in kept_ids]
        for switch in [*switches, _Switch(remaining)] if remaining else switches:
            restores.append(acquire_state(switch, switch.apply))
        return [module for module in modules if module.training]


def find_substituted_merges(modules: list[nn.Module]) -> list[str]:
    """Names the tensors that were substitutes when an `eval()` of `modules` wrote a weight."""
    with LOCK:
        switches = {_switches[id(module)] for module in modules if id(module) in _switches}
        return [
            f"{type(module).__name__}.{name}"
            for switch in switches
            for module, name, tensor in switch.slots
            if is_dense(tensor) and is_dense(current := private_api.get_state_tensor(module, name))
            if not tensor.is_set_to(cast(Tensor, current))
        ]
