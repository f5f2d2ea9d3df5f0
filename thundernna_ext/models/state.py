"""Detects a forward pass that changes the model, and reverts the change."""

import copy
from collections import deque
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._native import private_api
from .inventory import is_stock_type
from .operations import get_operation_name, iterate_tensors

_MODULE_FIELDS = frozenset(vars(nn.Module()))


class ModelStateError(ValueError):
    """The model changes from one pass to the next."""


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_quantized or tensor.is_meta)


def _pack_bytes(tensors: list[Tensor]) -> Tensor:
    """One copy of tensors of the same dtype and device. As bytes, NaN equals itself."""
    flat = [tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in tensors]
    return torch.cat(flat).detach().view(torch.uint8)


class _Snapshot:
    """The values of tensors of one dtype and device, in one copy that one operation compares."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.shapes = tensors, [tensor.shape for tensor in tensors]
        self.dtype, self.values = tensors[0].dtype, _pack_bytes(tensors)

    def restore(self, ids: Container[int]) -> list[Tensor]:
        """Restores the tensors with these `ids`, and returns those that had changed."""
        if torch.equal(_pack_bytes(self.tensors), self.values):
            return []
        changed = []
        values = self.values.view(self.dtype).split([shape.numel() for shape in self.shapes])
        for tensor, shape, value in zip(self.tensors, self.shapes, values, strict=True):
            if id(tensor) not in ids or torch.equal(*map(_pack_bytes, ([tensor], [value]))):
                continue
            changed.append(tensor)
            with torch.inference_mode(tensor.is_inference()):
                if tensor.shape == shape:
                    tensor.data.copy_(value.view(shape))
                else:
                    tensor.data = value.view(shape).clone()
        return changed


class StateGuard(TorchFunctionMode):
    """Buffers are copied at once. A weight is copied just before a write to it, which the guard
    sees while it is the active mode, and which otherwise shows in the weight's version. Modules
    outside `called_ids` may belong to another thread, so only writes that the guard saw count."""

    def __init__(self, called_ids: Container[int]) -> None:
        super().__init__()
        self.pass_index, self._called_ids = 0, called_ids
        self._slots: list[tuple[nn.Module, str, Tensor]] = []
        self._tensors_by_address: dict[int, Tensor] = {}
        self._weights: list[tuple[nn.Module, Tensor, int, Tensor | None]] = []  # Version, gradient.
        self._snapshots: list[_Snapshot] = []
        self._first_writes: dict[int, int] = {}  # The index of the pass, by the tensor's id.
        self._rewritten_ids: set[int] = set()

    def add_modules(self, modules: list[nn.Module]) -> None:
        slots = [slot for slot in private_api.get_state_slots(modules) if _is_dense(slot[2])]
        self._slots += slots
        groups: dict[object, list[Tensor]] = {}
        for module, _, tensor in slots:
            self._tensors_by_address[tensor.untyped_storage().data_ptr()] = tensor
            if type(tensor) is Tensor:
                groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
            elif not tensor.is_inference():
                self._weights.append((module, tensor, private_api.get_version(tensor), tensor.grad))
        self._snapshots += map(_Snapshot, groups.values())

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_in_place = get_operation_name(func, kwargs)
        if name == "batch_norm" and kwargs.get("training"):
            self._save(args[1:3])
        elif is_in_place or name == "set" or "out" in kwargs:
            with private_api.disable_torch_functions():
                for tensor in filter(_is_dense, iterate_tensors([kwargs.get("out", args[:1])])):
                    owner = self._tensors_by_address.get(tensor.untyped_storage().data_ptr())
                    self._save([tensor if type(tensor) is nn.Parameter else owner])
        return func(*args, **kwargs)

    def save_written_weights(self) -> None:
        """For writes that the mode cannot see. They are tolerated if they do not recur."""
        self._save(self._find_unsaved_weights())

    def restore(self) -> list[str]:
        """Reverts the changes, and names each tensor that had changed."""
        # A tensor outside any module is no temporary if two passes write to it.
        names = dict.fromkeys(self._rewritten_ids, "a tensor outside its modules")
        changed = []
        for module, name, tensor in self._slots:
            if id(module) in self._called_ids or id(tensor) in self._first_writes:
                names[id(tensor)] = f"{type(module).__name__}.{name}"
                current = private_api.get_state_tensor(module, name)
                # A replacement of another shape is a cache that grew, such as a position table.
                if current is not tensor and current is not None and current.shape == tensor.shape:
                    setattr(module, name, tensor)
                    changed += [] if torch.equal(current, tensor.to(current)) else [tensor]
        for snapshot in reversed(self._snapshots):
            changed += snapshot.restore(names.keys() | self._first_writes.keys())
        for _, weight, _, grad in self._weights:
            if weight.grad is not grad and id(weight) in names:
                weight.grad = grad
        return [
            *(names[id(tensor)] for tensor in changed if id(tensor) in names),
            *(f"{names[id(each)]}, not restorable" for each in self._find_unsaved_weights()),
        ]

    def _find_unsaved_weights(self) -> list[Tensor]:
        return [
            weight
            for module, weight, version, _ in self._weights
            if private_api.get_version(weight) != version
            if id(module) in self._called_ids and id(weight) not in self._first_writes
        ]

    def _save(self, tensors: Any) -> None:
        for tensor in filter(_is_dense, tensors):
            if id(tensor) not in self._first_writes:
                self._first_writes[id(tensor)] = self.pass_index
                self._snapshots.append(_Snapshot([tensor]))
            elif self._first_writes[id(tensor)] != self.pass_index:
                self._rewritten_ids.add(id(tensor))


class AttributeSnapshot:
    """Plain attributes, which a model may set freely unless its next output depends on them."""

    def __init__(self) -> None:
        self._entries: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []

    def add_modules(self, modules: list[nn.Module]) -> None:
        for module in modules:
            if not is_stock_type(type(module)):  # type: ignore[arg-type]
                values = _get_attributes(module)
                copies = {name: _copy_contents(value) for name, value in values.items()}
                self._entries.append((module, values, copies))

    def restore(self) -> list[str]:
        """Returns the names of the attributes that had changed."""
        names = []
        for module, values, copies in self._entries:
            for name, value in _get_attributes(module).items():
                if name not in values:
                    delattr(module, name)
                elif value is not values[name] or not _has_contents(value, copies[name]):
                    setattr(module, name, _copy_contents(copies[name]))
                else:
                    continue
                names.append(f"{type(module).__name__}.{name}")
        return names


def _get_attributes(module: nn.Module) -> dict[str, Any]:
    attributes = vars(module) | (
        private_api.get_transient_buffers(module) if isinstance(module, nn.Module) else {}
    )
    return {name: value for name, value in attributes.items() if name not in _MODULE_FIELDS}


def _copy_contents(value: Any) -> Any:
    if _is_dense(value):
        return value.detach().clone()
    return copy.copy(value) if isinstance(value, list | dict | deque) else value


def _has_contents(value: Any, contents: Any) -> bool:
    if value is contents:
        return True
    if isinstance(value, Tensor):
        return torch.equal(_pack_bytes([value]), _pack_bytes([contents]))
    items = (each.values() if isinstance(each, dict) else each for each in (value, contents))
    return len({tuple(map(id, each)) for each in items}) == 1
