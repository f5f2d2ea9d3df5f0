"""Detects a forward pass that changes the model's weights or buffers, and reverts the change."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._native import private_api
from .operations import get_operation_name, iterate_tensors


class ModelStateError(ValueError):
    """The model changes from one pass to the next."""


def is_dense(tensor: Any) -> bool:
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

    def find_changes(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that has changed, with its saved value."""
        if torch.equal(_pack_bytes(self.tensors), self.values):
            return []
        values = self.values.view(self.dtype).split([shape.numel() for shape in self.shapes])
        return [
            (tensor, value.view(shape))
            for tensor, shape, value in zip(self.tensors, self.shapes, values, strict=True)
            if not torch.equal(_pack_bytes([tensor]), _pack_bytes([value]))
        ]


class StateGuard(TorchFunctionMode):
    """Buffers are copied at once. A weight is copied just before a write to it, which the guard
    sees while it is the active mode. It may change once, as under a max-norm constraint. Modules
    outside `called_ids` may belong to another thread, so only writes that the guard saw count."""

    def __init__(self, called_ids: Container[int]) -> None:
        super().__init__()
        self.on_training_call: Callable[[], None] | None = None
        self._called_ids = called_ids
        self._slots: list[tuple[nn.Module, str, Tensor]] = []
        self._tensors_by_address: dict[int, Tensor] = {}
        self._weights: list[tuple[nn.Module, Tensor, int, Tensor | None]] = []  # Version, gradient.
        self._buffers: list[_Snapshot] = []
        # By the id of each tensor that was written: its values before and after that pass.
        self.originals: dict[int, _Snapshot] = {}
        self._settled: dict[int, _Snapshot] = {}

    def add_modules(self, modules: list[nn.Module]) -> None:
        slots = [slot for slot in private_api.get_state_slots(modules) if is_dense(slot[2])]
        self._slots += slots
        groups: dict[object, list[Tensor]] = {}
        for module, _, tensor in slots:
            self._tensors_by_address[tensor.untyped_storage().data_ptr()] = tensor
            if type(tensor) is Tensor:
                groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
            elif not tensor.is_inference():
                self._weights.append((module, tensor, private_api.get_version(tensor), tensor.grad))
        self._buffers += map(_Snapshot, groups.values())

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_in_place = get_operation_name(func, kwargs)
        is_write = is_in_place or name == "set" or "out" in kwargs
        # Batch norm's first call in train mode increments its counter.
        if self.on_training_call and (kwargs.get("training") or (is_write and name == "add")):
            self.on_training_call()
        if is_write and name != "requires_grad":
            with private_api.disable_torch_functions():
                for tensor in filter(is_dense, iterate_tensors([kwargs.get("out", args[:1])])):
                    address, is_weight = (
                        tensor.untyped_storage().data_ptr(),
                        tensor.is_leaf and tensor.requires_grad,
                    )
                    owner = tensor if is_weight else self._tensors_by_address.get(address)
                    if owner is not None and id(owner) not in self.originals:
                        self.originals[id(owner)] = _Snapshot([owner])
        return func(*args, **kwargs)

    def finish_pass(self) -> None:
        written = [each.tensors[0] for each in self.originals.values()] + self._find_unseen_writes()
        self._settled |= {id(t): _Snapshot([t]) for t in written if id(t) not in self._settled}

    def find_changes(self, restores: bool) -> list[str]:
        """Names each buffer that has changed, and each weight that keeps changing."""
        names = dict.fromkeys(self.originals, "a tensor outside its modules")
        changed = [
            weight for weight in self._find_unseen_writes() if id(weight) not in self._settled
        ]
        changed += [tensor for each in self._settled.values() for tensor, _ in each.find_changes()]
        for module, name, tensor in self._slots:
            if id(module) in self._called_ids or id(tensor) in self.originals:
                names[id(tensor)] = f"{type(module).__name__}.{name}"
                current = private_api.get_state_tensor(module, name)
                # A replacement of another shape is a cache that grew, such as a position table.
                if current is not tensor and current is not None and current.shape == tensor.shape:
                    setattr(module, name, tensor)
                    changed += [] if torch.equal(current, tensor.to(current)) else [tensor]
        buffers = [
            pair for each in self._buffers for pair in each.find_changes() if id(pair[0]) in names
        ]
        if restores:
            self._restore(
                [pair for each in self.originals.values() for pair in each.find_changes()]
                + buffers,
                names,
            )
        return [names[id(tensor)] for tensor in (*changed, *(pair[0] for pair in buffers))]

    def _restore(self, changes: list[tuple[Tensor, Tensor]], ids: Container[int]) -> None:
        for tensor, value in changes:
            with torch.inference_mode(tensor.is_inference()):
                if tensor.shape == value.shape:
                    tensor.data.copy_(value)
                else:
                    tensor.data = value.clone()
        self.originals, self._settled = {}, {}
        for _, weight, _, grad in self._weights:
            if weight.grad is not grad and id(weight) in ids:
                weight.grad = grad

    def _find_unseen_writes(self) -> list[Tensor]:
        """Weights that were written where the mode could not see it, and that it cannot restore."""
        return [
            weight
            for module, weight, version, _ in self._weights
            if private_api.get_version(weight) != version
            if id(module) in self._called_ids and id(weight) not in self.originals
        ]
