"""Plain attributes, which a model may set freely unless its next output depends on them."""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._native import private_api
from .inventory import is_stock_type
from .state import is_dense

_MODULE_FIELDS = frozenset(vars(nn.Module()))


class AttributeSnapshot:
    def __init__(self) -> None:
        # By the id of each owner: a reference to it, its attributes, and copies of their contents.
        self._entries: dict[int, tuple[Callable[[], Any], dict[str, Any], dict[str, Any]]] = {}

    def add_owners(self, owners: list[Any]) -> None:
        for owner in owners:
            if not is_stock_type(type(owner)) and id(owner) not in self._entries:  # type: ignore[arg-type]
                values = _get_attributes(owner)
                copies = {name: _copy_contents(value) for name, value in values.items()}
                self._entries[id(owner)] = _create_reference(owner), values, copies

    def accept_changes(self) -> None:
        entries, self._entries = self._entries.values(), {}
        self.add_owners([owner for each in entries if (owner := each[0]()) is not None])

    def find_changes(self) -> list[str]:
        return [f"{type(owner).__name__}.{name}" for owner, name, _, _ in self._iterate_changes()]

    def restore(self) -> None:
        """Each attribute is again its original object, with its original contents."""
        for owner, name, values, copies in list(self._iterate_changes()):
            if name not in values:
                delattr(owner, name)
                continue
            setattr(owner, name, value := values[name])
            if isinstance(value, Tensor) and value is not copies[name]:
                value.data = copies[name].clone()
            elif isinstance(value, list | dict | deque):
                value.clear()
                (value.update if isinstance(value, dict) else value.extend)(copies[name])

    def _iterate_changes(self) -> Iterator[tuple[Any, str, dict[str, Any], dict[str, Any]]]:
        for reference, values, copies in self._entries.values():
            owner = reference()
            for name, value in _get_attributes(owner).items() if owner is not None else ():
                if (
                    name not in values
                    or value is not values[name]
                    or not _has_contents(value, copies[name])
                ):
                    yield owner, name, values, copies


def _create_reference(owner: Any) -> Callable[[], Any]:
    """Weak for a module, so that one that a pass builds does not outlive it."""
    return weakref.ref(owner) if isinstance(owner, nn.Module) else lambda: owner


def _get_attributes(owner: Any) -> dict[str, Any]:
    buffers = private_api.get_transient_buffers(owner) if isinstance(owner, nn.Module) else {}
    return {k: v for k, v in (vars(owner) | buffers).items() if k not in _MODULE_FIELDS}


def _copy_contents(value: Any) -> Any:
    if is_dense(value):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, list | dict | deque) else value


def _has_contents(value: Any, contents: Any) -> bool:
    if value is contents or isinstance(value, Tensor):
        return value is contents or torch.equal(value, contents)
    items = (each.values() if isinstance(each, dict) else each for each in (value, contents))
    return len({tuple(map(id, each)) for each in items}) == 1
