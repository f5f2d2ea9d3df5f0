"""Every private torch API that the package uses. tests/_native/ tests each."""

import types
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward
from torch.nn.modules import module as torch_module
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction


def mark_batch_dynamic(x: Tensor) -> None:
    """Makes torch.compile treat the first dimension of `x` as dynamic from the first call."""
    torch._dynamo.maybe_mark_dynamic(x, 0)


def get_version(tensor: Tensor) -> int:
    """The counter that every in-place write to `tensor` or to one of its views increments."""
    return tensor._version


def get_versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def get_view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def get_compiled_original(model: Any) -> Any:
    """What `torch.compile` wrapped to give `model`, or None."""
    if isinstance(model, nn.Module):
        return model._orig_mod if "_orig_mod" in model._modules else None
    is_function = isinstance(model, types.FunctionType)
    return vars(model).get("_torchdynamo_orig_callable") if is_function else None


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


def get_own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table of buffers, in which an absent buffer is None. TorchScript gives a copy."""
    buffers = module._buffers
    return buffers if isinstance(buffers, dict) else dict(buffers.items())


def get_persistent_buffer_slots(modules: list[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """The owner, name and value of each buffer that belongs to the state dict."""
    return [
        (module, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]


def get_forward_hooks(modules: list[nn.Module]) -> list[Any]:
    return [
        hook
        for module in modules
        if module._forward_hooks or module._forward_pre_hooks
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    ]


def has_module_hooks(modules: list[nn.Module]) -> bool:
    """Whether any forward or backward hook, local or global, runs around these modules."""
    names = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return any(getattr(torch_module, f"_global_{name}") for name in names) or any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


def set_cudnn_enabled(enabled: bool) -> None:
    """Unlike `cudnn.flags`, this neither reads nor writes the TF32 flags."""
    torch._C._set_cudnn_enabled(enabled)


def bypass_reentrant_checkpoints(is_active: Callable[[], bool]) -> Any:
    """While `is_active()`, `checkpoint(use_reentrant=True)` calls its function directly. Returns
    the argument for `restore_reentrant_checkpoints`."""
    previous, original = vars(CheckpointFunction).get("apply"), CheckpointFunction.apply

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args) if is_active() else original(function, preserve_rng_state, *args)

    CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
    return previous


def restore_reentrant_checkpoints(previous: Any) -> None:
    if previous is None:
        del CheckpointFunction.apply
    else:
        CheckpointFunction.apply = previous  # type: ignore[method-assign]


def map_tree(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Maps over the leaves of nested tuples, lists, dicts and registered output classes."""
    return pytree.tree_map(function, tree, *other_trees)


def get_tree_leaves(tree: Any) -> list[Any]:
    return pytree.tree_leaves(tree)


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


def apply_softmax_backward_(grad: Tensor, probabilities: Tensor) -> None:
    """Turns the gradient of a softmax over the last dimension into that of its input."""
    torch.ops.aten._softmax_backward_data.out(grad, probabilities, -1, grad.dtype, grad_input=grad)
