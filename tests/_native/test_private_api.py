"""Each private torch API behaves as the package assumes."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from thundernna_ext._native import private_api


def test_get_version_counts_writes_through_views():
    tensor = torch.zeros(4)
    version = private_api.get_version(tensor)
    tensor[1:].add_(1)
    assert private_api.get_version(tensor) == version + 1


def test_get_versions_and_view_base():
    base = torch.zeros(4)
    view = base[1:].add_(1)
    assert private_api.get_versions([view, torch.zeros(1)]) == [private_api.get_version(base), 0]
    assert private_api.get_view_base(view) is base and private_api.get_view_base(base) is None


def test_get_compiled_original():
    for model in (nn.Linear(1, 1), lambda x: x):
        assert private_api.get_compiled_original(torch.compile(model, backend="eager")) is model
        assert private_api.get_compiled_original(model) is None


def test_module_tables_match_the_public_iterators():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    modules = [nn.Sequential(nn.Linear(2, 2, bias=False), norm, norm)]
    private_api.extend_with_descendants_(modules, set())
    assert modules == list(modules[0].modules())
    assert private_api.get_own_tensors(modules) == ([*modules[0].parameters()], [*norm.buffers()])
    assert private_api.get_own_buffers(norm) == dict(norm.named_buffers())
    names = [name for _, name, _ in private_api.get_persistent_buffer_slots(modules)]
    assert names == ["running_mean", "running_var", "num_batches_tracked"]


def test_local_and_global_hooks_are_found():
    modules = [nn.ReLU()]
    assert not private_api.has_module_hooks(modules)
    with modules[0].register_forward_pre_hook(print):
        assert private_api.has_module_hooks(modules)
        assert private_api.get_forward_hooks(modules) == [print]
    with nn.modules.module.register_module_forward_hook(print):
        assert private_api.has_module_hooks(modules)


def test_set_cudnn_enabled():
    for enabled in (False, True):
        private_api.set_cudnn_enabled(enabled)
        assert torch.backends.cudnn.enabled == enabled


@pytest.mark.parametrize("is_active", [False, True])
def test_reentrant_checkpoint_bypass_is_reversible(is_active):
    previous = private_api.bypass_reentrant_checkpoints(lambda: is_active)
    try:
        output = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)
    finally:
        private_api.restore_reentrant_checkpoints(previous)
    assert output.grad_fn.name().startswith("Sin" if is_active else "Checkpoint")
    assert "apply" not in vars(CheckpointFunction)


def test_tree_functions_visit_every_leaf():
    assert private_api.map_tree(max, {"a": (1, [5])}, {"a": (2, [3])}) == {"a": (2, [5])}
    assert private_api.get_tree_leaves({"a": (1, [5])}) == [1, 5]


def test_run_backward_differentiates_only_the_input():
    x, weight = torch.ones(2, requires_grad=True), torch.full((2,), 3.0, requires_grad=True)
    grad = private_api.run_backward((x * weight,), (torch.tensor([1.0, 2.0]),), x, False)
    assert grad.tolist() == [3, 6] and weight.grad is None and x.grad is None
    assert private_api.run_backward((weight * 2,), (torch.ones(2),), x, False) is None


def test_copy_all_copies_mixed_dtypes():
    destinations = [torch.zeros(2), torch.zeros(1, dtype=torch.int64)]
    private_api.copy_all_(destinations, [torch.ones(2), torch.tensor([5])])
    assert [tensor.tolist() for tensor in destinations] == [[1, 1], [5]]


def test_version_handle_counts_writes_without_retaining_memory():
    tensor = torch.zeros(4)
    handle = private_api.create_version_handle(tensor)
    version = private_api.get_version(handle)
    tensor[1:].add_(1)
    assert private_api.get_version(handle) == version + 1
    assert handle.untyped_storage().nbytes() == 0 and tensor.tolist() == [0, 1, 1, 1]


def test_wrapper_tensor_has_metadata_when_overrides_are_disabled():
    class Wrapper(torch.Tensor):
        __torch_function__ = __torch_dispatch__ = classmethod(lambda *_: "overridden")

    wrapper = private_api.create_wrapper_tensor(Wrapper, (2, 3), torch.half, "cpu", True)
    assert wrapper.dim() == "overridden"
    with private_api.disable_subclass_overrides():
        assert (wrapper.shape, wrapper.dtype, wrapper.requires_grad) == ((2, 3), torch.half, True)


def test_avx512_bfloat16_implies_onednn_support():
    is_supported = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    assert private_api.has_avx512_bfloat16() in {False, is_supported}


def test_fold_batch_norms_equals_batch_norm():
    x, statistics = torch.randn(5, 3), torch.rand(4, 3) + 0.5
    (scale,), (shift,) = private_api.fold_batch_norms([(*statistics, 0.1)])
    torch.testing.assert_close(x * scale + shift, functional.batch_norm(x, *statistics, eps=0.1))


@pytest.mark.parametrize("has_residual", [False, True])
def test_packed_convolution_equals_conv2d(has_residual):
    x, weight, bias = torch.randn(2, 4, 6, 6), torch.randn(4, 4, 3, 3), torch.randn(4)
    x, settings = x.contiguous(memory_format=torch.channels_last), ((1, 1), (1, 1), (1, 1), 1)
    packed = private_api.pack_convolution_weight(weight, settings, x.shape)
    actual = private_api.convolve_packed(
        x, packed, bias, settings, x if has_residual else None, True
    )
    expected = (functional.conv2d(x, weight, bias, padding=1) + has_residual * x).relu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_packed_transposed_convolution_equals_conv_transpose2d():
    x, weight = torch.randn(2, 4, 6, 6), torch.randn(4, 5, 3, 3)
    settings = (1, 1), (1, 0), (2, 2), (1, 1), 1
    packed = private_api.pack_transposed_convolution_weight(weight, settings, x.shape)
    actual = private_api.convolve_transposed_packed(x, packed, settings)
    expected = functional.conv_transpose2d(x, weight, None, 2, 1, (1, 0))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_packed_linear_equals_linear():
    x, weight, bias = torch.randn(2, 4), torch.randn(5, 4), torch.randn(5)
    packed = private_api.pack_linear_weight(weight, 2)
    actual = private_api.apply_linear_packed(x, packed, bias, True)
    torch.testing.assert_close(actual, functional.linear(x, weight, bias).relu())


def test_softmax_backward_in_place_equals_autograd():
    logits, grad = torch.randn(3, 21, requires_grad=True), torch.randn(3, 21)
    probabilities = logits.softmax(-1)
    (expected,) = torch.autograd.grad(probabilities, logits, grad)
    private_api.apply_softmax_backward_(grad, probabilities.detach())
    torch.testing.assert_close(grad, expected)
