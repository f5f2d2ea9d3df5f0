"""Every private torch API that the package uses. tests/_native/ tests each."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.nn.modules import module as torch_module
from torch.utils import _pytree as pytree  # noqa: F401
from torch.utils.checkpoint import CheckpointFunction

_quiet_hook_ids: set[int] = set()


def mark_batch_dynamic(x: Tensor) -> None:
    """Makes torch.compile treat the first dimension of `x` as dynamic from the first call."""
    torch._dynamo.maybe_mark_dynamic(x, 0)


def get_compiler_error_type() -> type[Exception]:
    """The base of the errors with which torch.compile rejects a program."""
    return torch._dynamo.exc.TorchDynamoException


def get_version(tensor: Tensor) -> int:
    """The counter that every in-place write to `tensor` or to one of its views increments."""
    return tensor._version


def get_view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_transformed(tensor: Tensor) -> bool:
    """Whether `tensor` is a wrapper of `vmap` or `jvp`, which has no storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def disable_compiler() -> Callable[[], Any]:
    """Makes compiled models run their own Python. Returns the function that undoes it."""
    if "torch._dynamo" not in sys.modules:  # Nothing is compiled, and the import takes seconds.
        return lambda: None
    return partial(torch.compiler.set_stance("force_eager").__exit__, None, None, None)


def disable_collectives(model: nn.parallel.DistributedDataParallel) -> Callable[[], Any]:
    """Makes a pass of `model` local to this rank. Returns the function that undoes it."""
    restore = partial(setattr, model, "_use_python_reducer", model._use_python_reducer)
    model._use_python_reducer = True
    return restore


def register_quiet_pre_hook(hook: Callable[..., None]) -> Callable[[], Any]:
    """A global forward pre-hook about which a compiled module does not warn. Returns the function
    that removes it."""
    handle = torch_module.register_module_forward_pre_hook(hook)
    has_any_global_hook, torch_module._has_any_global_hook = torch_module._has_any_global_hook, bool
    _quiet_hook_ids.add(handle.id)

    def remove_hook() -> None:
        handle.remove()
        torch_module._has_any_global_hook = has_any_global_hook
        _quiet_hook_ids.clear()

    return remove_hook


BatchNorm = nn.modules.batchnorm._BatchNorm
replicate = nn.Module._replicate_for_data_parallel


def get_children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module._modules.values() if child is not None]


def extend_with_descendants_(modules: list[nn.Module], visited_ids: set[int]) -> None:
    """Several times as fast as `Module.modules()`. Parents come before their children."""
    for module in modules:
        for child in module._modules.values():
            if child is not None and id(child) not in visited_ids:
                visited_ids.add(id(child))
                modules.append(child)


def get_own_tensors(modules: list[nn.Module]) -> tuple[list[Tensor], list[Tensor]]:
    """The parameters and the buffers of `modules`, without those of their children."""
    return (
        [p for module in modules for p in module._parameters.values() if p is not None],
        [b for module in modules for b in module._buffers.values() if b is not None],
    )


def get_state_slots(modules: list[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """The owner, name and value of each parameter and buffer."""
    return [
        (module, name, tensor)
        for module in modules
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    ]


def get_state_tensor(module: nn.Module, name: str) -> Tensor | None:
    """The parameter or buffer that the state dict would hold under `name`."""
    table = module._parameters if name in module._parameters else module._buffers
    is_saved = name in table and name not in module._non_persistent_buffers_set
    return table[name] if is_saved else None


def get_transient_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def has_module_hooks(modules: list[nn.Module]) -> bool:
    """Whether any forward or backward hook of the caller's, local or global, runs around these."""
    names = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    global_ids = [key for name in names for key in list(getattr(torch_module, f"_global_{name}"))]
    return not _quiet_hook_ids.issuperset(global_ids) or any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


def set_cudnn_enabled(enabled: bool) -> None:
    """Unlike `cudnn.flags`, this neither reads nor writes the TF32 flags."""
    torch._C._set_cudnn_enabled(enabled)


def bypass_reentrant_checkpoints(is_active: Callable[[], bool]) -> Callable[[], Any]:
    """While `is_active()`, `checkpoint(use_reentrant=True)` calls its function directly. Returns
    the function that undoes it."""
    previous, original = vars(CheckpointFunction).get("apply"), CheckpointFunction.apply

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args) if is_active() else original(function, preserve_rng_state, *args)

    CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
    if previous is None:
        return partial(delattr, CheckpointFunction, "apply")
    return partial(setattr, CheckpointFunction, "apply", previous)


def run_backward(
    outputs: tuple[Tensor, ...], grad_outputs: tuple[Tensor, ...], x: Tensor, create_graph: bool
) -> Tensor | None:
    """`torch.autograd.grad` without its shape check, which imports sympy: 0.4 s on first use."""
    return _engine_run_backward(
        outputs, grad_outputs, create_graph, create_graph, (x,), True, accumulate_grad=False
    )[0]


def copy_all_(destinations: list[Tensor], sources: list[Tensor]) -> None:
    """Copies many tensors in few kernel launches."""
    torch._foreach_copy_(destinations, sources)


def create_version_handle(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version counter of `tensor`, but not its memory."""
    handle = tensor.detach()
    handle.data = handle.new_empty(0)
    return handle


def create_wrapper_tensor(
    cls: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, requires_grad: bool
) -> Any:
    """An instance of the Tensor subclass `cls` that has metadata and no memory."""
    return Tensor._make_wrapper_subclass(
        cls, shape, dtype=dtype, device=device, requires_grad=requires_grad
    )


def disable_subclass_overrides() -> AbstractContextManager[None]:
    """A context that skips the `__torch_function__` of Tensor subclasses."""
    return torch._C.DisableTorchFunctionSubclass()


def disable_torch_functions() -> AbstractContextManager[None]:
    """A context that skips every mode's and subclass's `__torch_function__`."""
    return torch._C.DisableTorchFunction()


def has_avx512_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def fold_batch_norms(batch_norms: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The scales and shifts of many (mean, variance, weight, bias, eps), in four launches."""
    means, variances, weights, biases, eps = zip(*batch_norms, strict=True)
    scales = torch._foreach_add(variances, list(eps))
    torch._foreach_rsqrt_(scales)
    torch._foreach_mul_(scales, weights)
    return scales, torch._foreach_addcmul(biases, means, scales, value=-1)


def pack_convolution_weight(weight: Tensor, settings: Any, input_shape: Any) -> Tensor:
    """Reorders `weight` for oneDNN. `settings` is (padding, stride, dilation, groups)."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *settings, input_shape)


def convolve_packed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: Any,
    residual: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """relu(conv(x) + bias + residual) in one oneDNN call."""
    convolve = torch.ops.mkldnn._convolution_pointwise
    if residual is None:
        return convolve.default(x, weight, bias, *settings, "relu" if relu else "none", [], "")
    activation = "relu" if relu else None
    return convolve.binary(x, residual, weight, bias, *settings, "add", None, activation, [], None)


def pack_transposed_convolution_weight(weight: Tensor, settings: Any, input_shape: Any) -> Tensor:
    """`settings` is (padding, output_padding, stride, dilation, groups)."""
    return torch.ops.mkldnn._reorder_convolution_transpose_weight(weight, *settings, input_shape)


def convolve_transposed_packed(x: Tensor, weight: Tensor, settings: Any) -> Tensor:
    convolve = torch.ops.mkldnn._convolution_transpose_pointwise.default
    return convolve(x, weight, None, *settings, "none", [], "")


def pack_linear_weight(weight: Tensor, row_count: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, row_count)


def apply_linear_packed(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    activation = "relu" if relu else "none"
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "")
