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


def test_get_view_base():
    base = torch.zeros(4)
    assert private_api.get_view_base(base[1:]) is base and private_api.get_view_base(base) is None


def test_disabled_compiler_compiles_nothing():
    graphs = []
    function = torch.compile(torch.sin, backend=lambda graph, _: graphs.append(graph) or graph)
    restore = private_api.disable_compiler()
    function(torch.ones(1))
    restore()
    assert not graphs
    function(torch.ones(1))
    assert len(graphs) == 1


def test_compiler_error_type_covers_a_graph_break():
    function = torch.compile(lambda x: print(x), backend="eager", fullgraph=True)
    with pytest.raises(private_api.get_compiler_error_type()):
        function(torch.ones(1))


@pytest.mark.filterwarnings("error:.*global hooks")
def test_quiet_hook_runs_and_is_not_the_callers():
    calls, model = [], torch.compile(nn.ReLU(), backend="eager")
    remove = private_api.register_quiet_pre_hook(lambda module, _: calls.append(module))
    with torch.compiler.set_stance("force_eager"):
        model(torch.ones(1))
        assert len(calls) == 2 and not private_api.has_module_hooks([model])
        remove()
        model(torch.ones(1))
    assert len(calls) == 2


def test_module_tables_match_the_public_iterators():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.zeros(1), persistent=False)
    modules = [nn.Sequential(nn.Linear(2, 2, bias=False), norm, norm)]
    private_api.extend_with_descendants_(modules, set())
    assert modules == list(modules[0].modules())
    assert private_api.get_children(modules[0]) == list(modules[0])
    assert private_api.get_own_tensors(modules) == ([*modules[0].parameters()], [*norm.buffers()])
    names = [name for _, name, _ in private_api.get_state_slots([norm])]
    assert names == [*norm.state_dict(), "cache"]
    assert private_api.get_state_tensor(norm, "weight") is norm.weight
    assert private_api.get_state_tensor(norm, "cache") is None
    assert private_api.get_transient_buffers(norm) == {"cache": norm.cache}


def test_local_and_global_hooks_are_found():
    modules = [nn.ReLU()]
    assert not private_api.has_module_hooks(modules)
    with modules[0].register_forward_pre_hook(print):
        assert private_api.has_module_hooks(modules)
    with nn.modules.module.register_module_forward_hook(print):
        assert private_api.has_module_hooks(modules)


def test_set_cudnn_enabled():
    for enabled in (False, True):
        private_api.set_cudnn_enabled(enabled)
        assert torch.backends.cudnn.enabled == enabled


@pytest.mark.parametrize("is_active", [False, True])
def test_reentrant_checkpoint_bypass_is_reversible(is_active):
    restore = private_api.bypass_reentrant_checkpoints(lambda: is_active)
    try:
        output = checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True)
    finally:
        restore()
    assert output.grad_fn.name().startswith("Sin" if is_active else "Checkpoint")
    assert "apply" not in vars(CheckpointFunction)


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
