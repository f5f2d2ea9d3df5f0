"""Plain attributes, which a model may set freely unless its next output depends on them."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._native import private_api
from .inventory import is_stock_type
from .state import is_dense

_MODULE_FIELDS = frozenset(vars(nn.Module()))


class AttributeSnapshot:
    def __init__(self) -> None:
        self._entries: list[tuple[Any, dict[str, Any], dict[str, Any]]] = []
        self._first_entries = self._entries

    def add_owners(self, owners: list[Any]) -> None:
        for owner in owners:
            if not is_stock_type(type(owner)):  # type: ignore[arg-type]
                values = _get_attributes(owner)
                self._entries.append(
                    (owner, values, {k: _copy_contents(v) for k, v in values.items()})
                )

    def accept_changes(self) -> None:
        entries, self._entries = self._entries, []
        self.add_owners([owner for owner, _, _ in entries])

    def find_changes(self) -> list[str]:
        return [f"{type(owner).__name__}.{name}" for owner, name, _, _ in self._iterate_changes()]

    def restore(self, reverts_accepted: bool = False) -> None:
        """Each attribute is again its original object, with its original contents."""
        self._entries = self._first_entries if reverts_accepted else self._entries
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
        for owner, values, copies in self._entries:
            for name, value in _get_attributes(owner).items():
                if (
                    name not in values
                    or value is not values[name]
                    or not _has_contents(value, copies[name])
                ):
                    yield owner, name, values, copies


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
