"""Detects a forward pass that changes the model's weights or buffers, and reverts the change."""

from collections.abc import Callable, Container, Iterable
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
    return is_plain and not (
        tensor.is_quantized or tensor.is_meta or private_api.is_transformed(tensor)
    )


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _pack_bytes(tensors: list[Tensor]) -> Tensor:
    """One copy of tensors of the same dtype and device. As bytes, NaN equals itself."""
    flat = [tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in tensors]
    return torch.cat(flat).detach().view(torch.uint8)


class _Snapshot:
    """The values of tensors of one dtype and device, in one copy that one operation compares."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.shapes = tensors, [tensor.shape for tensor in tensors]
        self.dtype, self.values = tensors[0].dtype, _pack_bytes(tensors)

    def find_changes(self, allows_rounding: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that has changed, with its saved value."""
        if torch.equal(_pack_bytes(self.tensors), self.values):
            return []
        values = self.values.view(self.dtype).split([shape.numel() for shape in self.shapes])
        return [
            (tensor, value.view(shape))
            for tensor, shape, value in zip(self.tensors, self.shapes, values, strict=True)
            if not torch.equal(_pack_bytes([tensor]), _pack_bytes([value]))
            if not (allows_rounding and _differs_by_rounding(tensor, value.view(shape)))
        ]


def _differs_by_rounding(tensor: Tensor, value: Tensor) -> bool:
    """Normalizing a normalized weight changes its last bits."""
    if tensor.shape != value.shape or not tensor.is_floating_point():
        return False
    limits = torch.finfo(tensor.dtype)
    return tensor.allclose(value.to(tensor), max(4 * limits.eps, 1e-5), limits.tiny)


def restore_values(changes: Iterable[tuple[Tensor, Tensor]]) -> None:
    for tensor, value in changes:
        with torch.inference_mode(tensor.is_inference()):
            if tensor.shape == value.shape:
                tensor.data.copy_(value)
            else:
                tensor.data = value.clone()


def _restore_snapshots(snapshots: list[_Snapshot], tensor_ids: Container[int]) -> None:
    for snapshot in snapshots:
        restore_values(pair for pair in snapshot.find_changes() if id(pair[0]) in tensor_ids)


class StateGuard(TorchFunctionMode):
    """Buffers are copied at once. A weight is copied just before a write to it, which the guard
    sees while it is the active mode. It may change once, as under a max-norm constraint. Modules
    outside `called_ids` may belong to another thread, so only writes that the guard saw count."""

    def __init__(self, called_ids: Container[int]) -> None:
        super().__init__()
        self.on_training_call: Callable[[], None] | None = None
        self._called_ids = called_ids
        self._slots: list[tuple[nn.Module, str, Tensor]] = []
        # What each slot held when a pass first reached it. `functional_call` swaps in others.
        self._first_tensors: dict[tuple[int, str], Tensor] = {}
        self._tensors_by_address: dict[int, Tensor] = {}
        self._weights: list[tuple[int, Tensor, int, Tensor | None]] = []  # Version and gradient.
        self._buffers: list[_Snapshot] = []
        # By the id of each tensor that was written: its values before and after that pass.
        self._originals: dict[int, _Snapshot] = {}
        self._settled: dict[int, _Snapshot] = {}
        self.running_modules: list[nn.Module] = []  # Those that were added during this pass.

    def add_modules(self, modules: list[nn.Module], is_running: bool) -> bool:
        """The slots of running modules are read again after the pass. Returns whether one holds
        another tensor than at first."""
        self.running_modules += modules if is_running else []
        has_replacement = False
        groups: dict[object, list[Tensor]] = {}
        for module, name, tensor in private_api.get_state_slots(modules):
            if not is_dense(tensor):
                continue
            if not is_running:
                self._slots.append((module, name, tensor))
            if (key := (id(module), name)) in self._first_tensors:
                if self._first_tensors[key] is tensor:
                    continue
                has_replacement = True
            self._first_tensors.setdefault(key, tensor)
            self._tensors_by_address[_get_address(tensor)] = tensor
            if type(tensor) is Tensor:
                groups.setdefault((tensor.dtype, tensor.device), []).append(tensor)
            elif not tensor.is_inference():
                self._weights.append((key[0], tensor, private_api.get_version(tensor), tensor.grad))
        self._buffers += map(_Snapshot, groups.values())
        return has_replacement

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_in_place = get_operation_name(func, kwargs)
        is_write = is_in_place or name == "set" or "out" in kwargs
        # In train mode, a module's first call may be a write to its statistics.
        if self.on_training_call and (kwargs.get("training") or (is_write and name != "relu")):
            self.on_training_call()
        if is_write and name != "requires_grad":
            with private_api.disable_torch_functions():
                for tensor in filter(is_dense, iterate_tensors([kwargs.get("out", args[:1])])):
                    address = _get_address(tensor)
                    is_weight = tensor.is_leaf and tensor.requires_grad
                    owner = tensor if is_weight else self._tensors_by_address.get(address)
                    if owner is not None and id(owner) not in self._originals:
                        self._originals[id(owner)] = _Snapshot([owner])
        return func(*args, **kwargs)

    def discard_snapshots(self, parameters: list[Tensor]) -> None:
        """A snapshot of `parameters` that this pass has created holds uninitialized memory."""
        addresses = set(map(_get_address, filter(is_dense, parameters)))
        for key, snapshot in list(self._originals.items()):
            address = _get_address(snapshot.tensors[0])
            if address in addresses and address not in self._tensors_by_address:
                del self._originals[key]

    def finish_pass(self, restores_buffers: bool) -> bool:
        """Returns whether this pass was the first to write or replace a weight."""
        modules, self.running_modules = self.running_modules, []
        has_replacement = self.add_modules(modules, is_running=False)
        if restores_buffers:
            _restore_snapshots(self._buffers, self._get_names())
        written = [
            each.tensors[0] for each in self._originals.values()
        ] + self._find_unseen_writes()
        is_first_write = has_replacement or bool(written and not self._settled)
        self._settled |= {id(t): _Snapshot([t]) for t in written if id(t) not in self._settled}
        return is_first_write

    def find_changes(self, names: dict[int, str] | None = None) -> list[str]:
        """Names each buffer that has changed, and each weight that keeps changing."""
        names = names or self._get_names()
        changed = [each for each in self._find_unseen_writes() if id(each) not in self._settled]
        for each in self._settled.values():
            changed += [tensor for tensor, _ in each.find_changes(allows_rounding=True)]
        for module, name, tensor in self._slots:
            current = private_api.get_state_tensor(module, name) if id(tensor) in names else None
            # A replacement of another shape is a cache that grew, such as a position table.
            if current is not tensor and current is not None and current.shape == tensor.shape:
                is_equal = torch.equal(current, tensor.to(current))
                setattr(module, name, tensor if is_equal else self._first_tensors[id(module), name])
                changed += [] if is_equal else [tensor]
        changed += [tensor for each in self._buffers for tensor, _ in each.find_changes()]
        return [names[id(tensor)] for tensor in changed if id(tensor) in names]

    def finish(self, is_refused: bool) -> list[str]:
        """`find_changes`, after which a model that `is_refused` or has changed is restored. A write
        that settled stays, since the model may have recorded it."""
        names = self._get_names()
        changes = self.find_changes(names)
        if changes or is_refused:
            _restore_snapshots([*self._originals.values(), *self._buffers], names)
        for module_id, weight, _, grad in self._weights:
            if weight.grad is not grad and (module_id in self._called_ids or id(weight) in names):
                weight.grad = grad
        return changes

    def _get_names(self) -> dict[int, str]:
        """By id, the tensors for which this thread's passes are responsible."""
        return dict.fromkeys(self._originals, "a tensor outside its modules") | {
            id(tensor): f"{type(module).__name__}.{name}"
            for module, name, tensor in self._slots
            if id(module) in self._called_ids or id(tensor) in self._originals
        }

    def _find_unseen_writes(self) -> list[Tensor]:
        """Weights that were written where the mode could not see it, and that it cannot restore."""
        return [
            weight
            for module_id, weight, version, _ in self._weights
            if private_api.get_version(weight) != version
            if module_id in self._called_ids and id(weight) not in self._originals
        ]
