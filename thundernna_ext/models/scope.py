"""The modes, flags and guards under which the caller's model runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._native import private_api
from .inventory import ModelInventory
from .modes import EvalMode
from .shared_state import Restore, acquire_state
from .state import AttributeSnapshot, ModelStateError, StateGuard

_GUARDED_PASS_COUNT = 2  # Later writes are detected at the end of the call.


class _ThreadState(threading.local):
    scope: "ModelScope | None" = None  # Of the model that this thread is running.


_thread_state = _ThreadState()


def is_autocast_enabled(device: torch.device) -> bool:
    name = device.type
    is_available = name in ("cpu", "cuda") or torch.amp.is_autocast_available(name)
    return is_available and torch.is_autocast_enabled(name)


def _observe_call(module: nn.Module, _: Any) -> None:
    scope = None if torch.compiler.is_compiling() else _thread_state.scope
    if scope is not None and id(module) not in scope.called_ids:
        scope.prepare_module(module)


def _refuse_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and (scope := _thread_state.scope) is not None:
        ids = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        slots = private_api.get_state_slots(scope.inventory.modules)
        if names := [f"{type(m).__name__}.{name}" for m, name, each in slots if id(each) in ids]:
            _raise_state_error(names)


@cache
def _register_optimizer_hook() -> None:
    """It is never removed: an optimizer in another thread may be iterating over the hooks."""
    register_optimizer_step_pre_hook(_refuse_optimizer_step)


def _raise_state_error(names: list[str]) -> NoReturn:
    raise ModelStateError(
        f"A forward pass changes the model ({', '.join(list(dict.fromkeys(names))[:3])}), so each "
        "pass would attack a different model. Its values were restored. Put batch norm in eval "
        "mode, call model.eval() before exporting or tracing, disable quantization observers, and "
        "adapt only a copy of the weights inside forward."
    )


def _disable_cudnn() -> Restore:
    restore = partial(private_api.set_cudnn_enabled, torch.backends.cudnn.enabled)
    private_api.set_cudnn_enabled(False)
    return restore


class ModelScope:
    """Eval mode with gradients on and autocast off, whatever the caller's modes are. On exit, every
    mode, flag, buffer and weight is as before. A model that is not stock is followed by a forward
    pre-hook, which acts in this thread only: a module that does not run is never touched."""

    def __init__(
        self, inventory: ModelInventory, device: torch.device, is_training: bool, compiles: bool
    ) -> None:
        self.inventory, self._device, self._compiles = inventory, device, compiles
        self.called_ids: set[int] = set()
        self.training_ids: list[int] = []  # Of the modules that the caller keeps in train mode.
        self.unregistered_modules: list[nn.Module] = []
        self.attributes: AttributeSnapshot | None = None
        self._restores: list[Restore] = []
        self._eval_mode = EvalMode(is_training, self._restores)
        self._guard: StateGuard | None = None

    def __enter__(self) -> None:
        try:
            self._apply()
        except BaseException:
            self._release()
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            names = self._guard.restore() if self._guard else []
        finally:
            self._release()
        if names and error_type is None:
            _raise_state_error(names)

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls `function`, which runs the model once."""
        guard, outer_scope = self._guard, _thread_state.scope
        _thread_state.scope = self
        try:
            if guard is None or guard.pass_index >= _GUARDED_PASS_COUNT:
                return function()
            guard.pass_index += 1
            with guard:
                output = function()
        finally:
            _thread_state.scope = outer_scope
        with private_api.disable_torch_functions():
            guard.save_written_weights()
        return output

    def check_state(self) -> None:
        if self._guard and (names := self._guard.restore()):
            _raise_state_error(names)

    def prepare_module(self, module: nn.Module) -> None:
        """Called before the first pass of `module`."""
        with private_api.disable_torch_functions():
            if id(module) not in self.inventory.module_ids:
                self.unregistered_modules.append(module)
                self._add_modules(self.inventory.add_tree(module))
            self._eval_mode.switch_for_call(module)
        self.called_ids.add(id(module))
        if isinstance(module, torch.jit.ScriptModule | fx.GraphModule):  # It calls no layer's hook.
            for layer in module.modules():
                self._eval_mode.switch_for_call(layer)
                self.called_ids.add(id(layer))

    def _apply(self) -> None:
        inventory, modules = self.inventory, self.inventory.modules
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            self._enter_context(torch.inference_mode(False))  # This also enables gradients.
        if is_autocast_enabled(self._device):
            self._enter_context(torch.autocast(self._device.type, enabled=False))
        if not inventory.is_builtin:
            self._acquire("checkpoint", _bypass_reentrant_checkpoints)
        if inventory.is_stock:
            self._add_modules(modules)
            self._eval_mode.switch_all()
            self.called_ids = inventory.module_ids
            if self.training_ids:
                self._guard = StateGuard(self.called_ids)
                self._guard.add_modules(modules)
            return
        self._guard = StateGuard(self.called_ids)
        self._acquire("hook", partial(private_api.register_quiet_pre_hook, _observe_call))
        _register_optimizer_hook()
        if not self._compiles:  # Each batch size and gradient mode would compile the model again.
            self._acquire("compiler", private_api.disable_compiler)
        if modules:
            self._add_modules(modules)
            self.prepare_module(modules[0])

    def _add_modules(self, modules: list[nn.Module]) -> None:
        self.training_ids += self._eval_mode.add_tree(modules)
        for recorder in (self._guard, self.attributes):
            if recorder is not None:
                recorder.add_modules(modules)
        if self._device.type == "cuda" and self.inventory.has_module_type(nn.RNNBase):
            self._acquire("cudnn", _disable_cudnn)  # It has no backward pass in eval mode.
        if self.inventory.has_module_type(nn.parallel.DistributedDataParallel):
            for module in modules:
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    self._acquire(id(module), partial(private_api.disable_collectives, module))

    def _enter_context(self, context: AbstractContextManager[Any]) -> None:
        context.__enter__()
        self._restores.append(partial(context.__exit__, None, None, None))

    def _acquire(self, key: Any, apply: Callable[[], Restore]) -> None:
        self._restores.append(acquire_state(key, apply))

    def _release(self) -> None:
        self._guard = self.attributes = None
        try:
            while self._restores:
                self._restores.pop()()
        finally:
            if self._restores:  # An overridden train() raised.
                self._release()


def _bypass_reentrant_checkpoints() -> Restore:
    """A reentrant checkpoint gives an input gradient only along with weight gradients."""
    return private_api.bypass_reentrant_checkpoints(lambda: _thread_state.scope is not None)


def _swap_attention_flags(flags: dict[str, bool]) -> Restore:
    """`sdpa_kernel` does the same, but cannot be exited from another thread."""
    previous = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in flags}
    for name, enabled in flags.items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)
    return partial(_swap_attention_flags, previous)


@contextmanager
def use_math_attention() -> Iterator[None]:
    """Selects the attention backend that has a second derivative, for the whole process."""
    flags = {"math": True, "flash": False, "mem_efficient": False, "cudnn": False}
    release = acquire_state("attention", partial(_swap_attention_flags, flags))
    try:
        yield
    finally:
        release()
