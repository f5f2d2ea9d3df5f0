"""The modes, flags and guards under which the caller's model runs."""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from itertools import takewhile
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._native import private_api
from .attributes import AttributeSnapshot
from .construction import BuiltModules, observe_construction
from .inventory import ModelInventory
from .modes import find_substituted_merges, switch_to_eval
from .shared_state import Restore, acquire_state
from .state import ModelStateError, StateGuard

_GUARDED_PASS_COUNT = 2  # For each batch size. Later writes show in the weights' versions.
_OPAQUE_TYPES = torch.jit.ScriptModule, fx.GraphModule  # Their children call no hook.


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
        if id(module) in scope.built.modules:
            scope.built.record_call(module)
            return
        if id(module) not in scope.inventory.module_ids:
            scope.prepare_callers(module)
        scope.prepare_module(module)


def _record_construction(module: nn.Module) -> None:
    if (scope := _thread_state.scope) is not None:
        scope.built.modules[id(module)] = module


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
        "pass would attack a different model. What had been saved was restored. Call model.eval() "
        "before exporting or tracing, disable quantization observers, and adapt only a copy of the "
        "weights inside forward."
    )


def _disable_cudnn() -> Restore:
    restore = partial(private_api.set_cudnn_enabled, torch.backends.cudnn.enabled)
    private_api.set_cudnn_enabled(False)
    return restore


class ModelScope:
    """Eval mode with gradients on and autocast off, whatever the caller's modes are. On exit, every
    mode, flag and buffer is as before. A model that is not stock is followed by a forward pre-hook,
    which acts in this thread only and finds the unregistered modules that run."""

    def __init__(
        self, inventory: ModelInventory, device: torch.device, is_training: bool, compiles: bool
    ) -> None:
        self.inventory, self._device = inventory, device
        self._is_training, self._compiles = is_training, compiles
        self.called_ids: set[int] = set()
        self.training_layers: list[nn.Module] = []  # Those that the caller keeps in train mode.
        self.unregistered_modules: list[nn.Module] = []
        self.built = BuiltModules()
        self._has_kept_modules = self._rebuilds_modules = False
        self.attributes: AttributeSnapshot | None = None  # Taken by the probe.
        self.guard: StateGuard | None = None
        self._has_late_switch = False  # A module left train mode after its own code had begun.
        self._restores: list[Restore] = []
        self._guarded_pass_counts: Counter[int] = Counter()

    def __enter__(self) -> None:
        try:
            self._apply()
        except BaseException:
            self._release()
            raise

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            names = self.guard.finish(error_type is ModelStateError) if self.guard else []
            self.built.revert_updates()  # A pass that raised may have been the last.
            if self.attributes is not None and (names or error_type is ModelStateError):
                self.attributes.restore(reverts_accepted=True)
        finally:
            self._release()
        if names and error_type is None:
            _raise_state_error(names)

    def run(self, function: Callable[[], Any], batch_size: int) -> Any:
        """Calls `function`, which runs the model once. It is called again if that pass was not the
        caller's model in eval mode, or was the first to write a weight or to keep a new module."""
        output, is_stale, keeps_modules = self._run_pass(function, batch_size)
        if keeps_modules:
            output, is_stale, self._rebuilds_modules = self._run_pass(function, batch_size)
        return self._run_pass(function, batch_size)[0] if is_stale else output

    def _run_pass(self, function: Callable[[], Any], batch_size: int) -> tuple[Any, bool, bool]:
        """The output, whether it is stale, and whether the pass has kept a module that it built."""
        guard, outer_scope = self.guard, _thread_state.scope
        is_guarded = guard is not None and self._count_guarded_pass(batch_size)
        _thread_state.scope, self._has_late_switch = self, False
        try:
            with guard if guard and is_guarded else nullcontext():
                output = function()
        finally:
            _thread_state.scope = outer_scope
            has_write, is_kept = self._finish_pass(guard, is_guarded) if guard else (False, False)
        has_other_path = is_guarded and self._guard_changes_output()  # It may have found attention.
        is_stale = has_write or has_other_path or self._has_late_switch
        return output, is_stale, is_kept and not self._rebuilds_modules

    def _count_guarded_pass(self, batch_size: int) -> bool:
        """False once the limit is reached. All passes whose output the guard changes share one."""
        key, limit = (0, 1) if self._guard_changes_output() else (batch_size, _GUARDED_PASS_COUNT)
        is_guarded = self._guarded_pass_counts[key] < limit
        self._guarded_pass_counts[key] += is_guarded
        return is_guarded

    def _finish_pass(self, guard: StateGuard, is_guarded: bool) -> tuple[bool, bool]:
        """Whether the pass was the first to write a weight, and whether it kept a new module."""
        has_write, (is_kept, parameters) = False, self.built.finish_pass()
        self._has_kept_modules |= is_kept
        if guard.running_modules and (names := find_substituted_merges(guard.running_modules)):
            raise ModelStateError(
                f"An unregistered module in train mode ran with a substitute for {names[0]}, as "
                "under functional_call, and its eval() writes to its weights, as a merge of an "
                "adapter does. Disable merging, or load the substitutes into a copy of the module "
                "in train mode and pass that copy."
            )
        with private_api.disable_torch_functions():
            if parameters:
                guard.discard_snapshots(parameters)
            if is_guarded or guard.running_modules:
                has_write = guard.finish_pass(restores_buffers=self._has_late_switch)
            if has_write and self.attributes is not None:  # A flag may record the write.
                self.attributes.accept_changes()
        return has_write, is_kept

    def _guard_changes_output(self) -> bool:
        """Any mode turns off attention's inference path, which pads with other values."""
        return not torch.is_grad_enabled() and self.inventory.has_module_type(nn.MultiheadAttention)

    def check_state(self) -> None:
        if self.guard and (names := self.guard.find_changes()):
            _raise_state_error(names)

    def prepare_module(self, module: nn.Module) -> None:
        """Called before the first pass of `module`."""
        if id(module) not in self.inventory.module_ids:
            self.unregistered_modules.append(module)
            if (is_running := _thread_state.scope is self) and module.training:
                self.built.validate_observation(module)
            candidates = reversed(self.inventory.modules if self._has_kept_modules else ())
            ancestor = next((each for each in candidates if module in each.modules()), None)
            with private_api.disable_torch_functions():
                if names := self.built.revert_updates(module):
                    raise ModelStateError(
                        f"The first pass built a {names[0]} and ran it several times in train "
                        "mode, which changed its statistics. Build the model again, and either do "
                        "so before this call or call eval() where it is built."
                    )
                self._add_modules(self.inventory.add_tree(module), is_running, ancestor)
        self.called_ids.add(id(module))
        if isinstance(module, _OPAQUE_TYPES):
            self.called_ids.update(map(id, module.modules()))
        if self.training_layers:
            self._switch_training_layers(self.called_ids)

    def _switch_training_layers(self, ids: Container[int]) -> None:
        """Those with buffers would update them, and training attacks no layer in train mode."""
        for layer in [layer for layer in self.training_layers if id(layer) in ids]:
            if self._is_training or private_api.get_own_tensors([layer])[1]:
                self.training_layers.remove(layer)
                switch_to_eval([layer], self._restores)

    def prepare_callers(self, callee: nn.Module | None = None) -> None:
        """Finds the modules that were entered through a method, which calls no hook."""
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        frames = takewhile(lambda frame: frame.f_code is not ModelScope._run_pass.__code__, stack)
        for frame in reversed([frame for frame in frames if frame.f_code.co_argcount]):
            owner: Any = frame.f_locals.get(frame.f_code.co_varnames[0])
            is_method = isinstance(owner, nn.Module) and hasattr(type(owner), frame.f_code.co_name)
            is_known = id(owner) in self.inventory.module_ids or id(owner) in self.built.modules
            if is_method and not is_known and hasattr(owner, "training"):  # It is initialized.
                self._has_late_switch |= owner.training and owner is not callee
                self.prepare_module(owner)

    def _apply(self) -> None:
        inventory = self.inventory
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            self._enter_context(torch.inference_mode(False))  # This also enables gradients.
        if is_autocast_enabled(self._device):
            self._enter_context(torch.autocast(self._device.type, enabled=False))
        if not inventory.is_builtin:
            self._acquire("checkpoint", _bypass_reentrant_checkpoints)
        if not inventory.is_stock:
            self.guard = StateGuard(self.called_ids)
            self.guard.on_training_call = self.prepare_callers
            self._acquire("hook", partial(private_api.register_quiet_pre_hook, _observe_call))
            self._acquire("construction", partial(observe_construction, _record_construction))
            _register_optimizer_hook()
            if not self._compiles:  # Each batch size and gradient mode would compile it again.
                self._acquire("compiler", private_api.disable_compiler)
        if inventory.modules:
            self._add_modules(inventory.modules, is_running=False)
            self.prepare_module(inventory.modules[0])
        if inventory.is_stock:
            self._switch_training_layers(inventory.module_ids)

    def _add_modules(
        self, modules: list[nn.Module], is_running: bool, ancestor: nn.Module | None = None
    ) -> None:
        self.training_layers += switch_to_eval(modules, self._restores, ancestor)
        if self.guard is not None:
            self.guard.add_modules(modules, is_running)
        if self.attributes is not None:
            self.attributes.add_owners(modules)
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
        self.guard = self.attributes = None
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
