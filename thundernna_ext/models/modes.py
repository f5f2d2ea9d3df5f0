"""The modes and global flags under which a model is attacked."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from .._native import private_api
from .buffers import BufferGuard
from .inventory import ModelInventory
from .shared_state import acquire_state, release_state
from .training_flags import acquire_eval_mode


class _ThreadState(threading.local):
    scope_depth = 0


_thread_state = _ThreadState()


def is_autocast_enabled(device: torch.device) -> bool:
    name = device.type
    is_available = name in ("cpu", "cuda") or torch.amp.is_autocast_available(name)
    return is_available and torch.is_autocast_enabled(name)


def _bypass_reentrant_checkpoints() -> Any:
    """A reentrant checkpoint gives an input gradient only along with weight gradients."""
    return private_api.bypass_reentrant_checkpoints(lambda: _thread_state.scope_depth > 0)


def _disable_cudnn() -> bool:
    was_enabled = torch.backends.cudnn.enabled
    private_api.set_cudnn_enabled(False)
    return was_enabled


class EvalScope:
    """Eval mode with gradients on and autocast off, whatever the caller's modes are. On exit, every
    mode, flag and buffer is as before. Overlapping scopes are reference-counted."""

    def __init__(self, inventory: ModelInventory, device: torch.device) -> None:
        self._inventory, self._device = inventory, device
        self._contexts: list[AbstractContextManager[Any]] = []
        self._held_keys: list[Hashable] = []
        self._guard: BufferGuard | None = None

    def __enter__(self) -> None:
        inventory = self._inventory
        _thread_state.scope_depth += 1
        try:
            if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
                self._enter_context(torch.inference_mode(False))  # This also enables gradients.
            if is_autocast_enabled(self._device):
                self._enter_context(torch.autocast(self._device.type, enabled=False))
            acquire_eval_mode(inventory.modules, self._held_keys)
            if not inventory.is_builtin:
                restore = private_api.restore_reentrant_checkpoints
                self._acquire("checkpoint", _bypass_reentrant_checkpoints, restore)
            if self._device.type == "cuda" and inventory.has_module_type(nn.RNNBase):
                # cuDNN refuses to backpropagate through a recurrent layer in eval mode.
                self._acquire("cudnn", _disable_cudnn, private_api.set_cudnn_enabled)
            if inventory.buffers:
                key = tuple(map(id, inventory.buffers))
                self._guard = self._acquire(key, lambda: BufferGuard(inventory), None)
        except BaseException:
            self._release()
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.check_buffers()
            elif self._guard:
                self._guard.restore_buffers()
        finally:
            self._release()

    def check_buffers(self) -> None:
        if self._guard:
            self._guard.check_buffers()

    def _enter_context(self, context: AbstractContextManager[Any]) -> None:
        context.__enter__()
        self._contexts.append(context)

    def _acquire(self, key: Hashable, apply: Any, restore: Any) -> Any:
        value = acquire_state(key, apply, restore)
        self._held_keys.append(key)
        return value

    def _release(self) -> None:
        self._guard = None
        _thread_state.scope_depth -= 1
        try:
            while self._held_keys:
                release_state(self._held_keys.pop())
        finally:
            while self._contexts:
                self._contexts.pop().__exit__(None, None, None)


def _swap_attention_flags(flags: dict[str, bool]) -> dict[str, bool]:
    """`sdpa_kernel` does the same, but cannot be exited from another thread."""
    previous = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in flags}
    for name, enabled in flags.items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
    return previous


@contextmanager
def use_math_attention() -> Iterator[None]:
    """Selects the attention backend that has a second derivative. The flags are process-wide, so
    the last of any overlapping callers restores them."""
    flags = {"math": True, "flash": False, "mem_efficient": False, "cudnn": False}
    acquire_state("attention", lambda: _swap_attention_flags(flags), _swap_attention_flags)
    try:
        yield
    finally:
        release_state("attention")
