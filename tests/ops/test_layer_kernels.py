"""The layer kernels against torch's own layers: outputs, input gradients and opcheck."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from thundernna_ext._native import kernels
from thundernna_ext.engines import policy
from thundernna_ext.engines.fused import FoldedWeights
from thundernna_ext.engines.fused.convolution import Convolution, Geometry, MaxPool, Patchify
from thundernna_ext.engines.fused.elementwise import Activate, LayerNorm
from thundernna_ext.engines.fused.linear import apply_linear
from thundernna_ext.ops.activation import Activation
from thundernna_ext.ops.winograd import pack_winograd_weight

SIZES = st.integers(3, 12)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def compute_output_and_grad(function, x):
    x = x.detach().requires_grad_()
    out = function(x)
    grad_output = (torch.arange(out.numel(), device=x.device) % 5 - 2).view(out.shape)
    return out, torch.autograd.grad(out, x, grad_output.to(out.dtype))[0]


def assert_same_layer(function, reference, x, rtol=0.0, atol=0.0):
    """`reference` runs in float32."""
    actual = compute_output_and_grad(function, x)
    expected = compute_output_and_grad(reference, x.float())
    assert all(tensor.dtype == x.dtype for tensor in actual)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, check_dtype=False)


def create_integers(*shape):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def create_layer(weight, bias):
    return FoldedWeights([], torch.float32).get_layer(weight, bias, None, 0)


@settings(max_examples=40)
@each_dtype
@given(SIZES, SIZES, st.integers(1, 3), st.integers(1, 3), st.integers(0, 1), st.booleans())
def test_max_pool(device, dtype, height, width, kernel, stride, padding, relu):
    assume(2 * padding <= kernel)
    rng = torch.Generator().manual_seed(height)
    x = torch.randint(-9, 5, (2, 32, height, width), generator=rng).to(device, dtype)  # With ties.
    window = kernel, stride, padding
    assert_same_layer(
        lambda t: MaxPool.apply(t, window, relu),
        lambda t: functional.max_pool2d(t.relu() if relu else t, *window),
        x,
    )


@settings(max_examples=60)
@given(SIZES, SIZES, st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.integers(0, 3))
def test_patchify(device, height, width, channels, stride, padding, extra_channels):
    x = torch.rand(2, channels, height, width, device=device)
    affine = torch.randn(2, channels, 1, 1, device=device)
    grid = [(height + padding) // stride, (width + padding) // stride + 1]
    like = x.new_empty(1, channels * stride**2 + extra_channels)

    def compute_expected(t):
        t = functional.pad(t * affine[0] + affine[1], (padding, stride, padding, 0))
        t = t[:, :, : grid[0] * stride, : grid[1] * stride]
        t = t.unflatten(3, (-1, stride)).unflatten(2, (-1, stride)).permute(0, 3, 5, 1, 2, 4)
        return functional.pad(t.flatten(1, 3), (0, 0, 0, 0, 0, extra_channels))

    arguments = affine, stride, padding, grid, like
    assert_same_layer(lambda t: Patchify.apply(t, *arguments), compute_expected, x, 1e-5, 1e-5)


def assert_same_convolution(x, weight, relu, has_residual, tolerance):
    """Integers, and a bias that keeps every sum away from the ReLU's kink."""
    bias, padding = torch.arange(len(weight)) % 32 - 15.5, weight.shape[2] // 2
    residual = create_integers(len(x), len(weight), *x.shape[2:]) if has_residual else None
    geometry = Geometry((1, 1), (padding, padding), (1, 1), x.shape[1] // weight.shape[1])
    layer = create_layer(weight, bias)

    def compute_expected(t):
        out = functional.conv2d(t, weight, bias, *geometry) + (residual if has_residual else 0)
        return out.relu() if relu else out

    arguments = residual, layer, geometry, relu, False
    assert_same_layer(lambda t: Convolution.apply(t, *arguments), compute_expected, x, 0, tolerance)
    return layer


@settings(max_examples=25)
@given(SIZES, SIZES, st.sampled_from([32, 48]), st.integers(0, 20), st.booleans(), st.booleans())
def test_winograd(height, width, channels, extra_samples, relu, has_residual):
    x = create_integers(256 // (height * width) + 1 + extra_samples, 32, height, width)
    layer = assert_same_convolution(
        x, create_integers(channels, 32, 3, 3), relu, has_residual, 0.01
    )
    assert ("winograd", True) in layer.packed_weights


def test_winograd_with_a_weight_larger_than_the_cache():
    x, weight = create_integers(50, 176, 4, 5), create_integers(192, 176, 3, 3)
    assert ("winograd", True) in assert_same_convolution(x, weight, True, True, 0.1).packed_weights


@pytest.mark.parametrize("is_packed", [False, True])
def test_linear(monkeypatch, is_packed):
    monkeypatch.setattr(policy, "should_pack_linear", lambda *_: is_packed)
    weight, bias, x = create_integers(12, 20), create_integers(12), create_integers(3, 5, 20)
    layer = create_layer(weight, bias)
    assert_same_layer(
        lambda t: apply_linear(t, layer, True),
        lambda t: functional.linear(t, weight, bias).relu(),
        x,
    )


ACTIVATIONS = {
    Activation.IDENTITY: lambda t: t * 1,
    Activation.RELU: torch.relu,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda t: functional.gelu(t, approximate="tanh"),
}


@each_dtype
@pytest.mark.parametrize("activation", Activation, ids=lambda activation: activation.name)
@pytest.mark.parametrize("has_affine", [False, True])
def test_activation(device, dtype, activation, has_affine):
    torch.manual_seed(0)
    values = torch.randn(3 * 48 * 35 + 1) * 10 ** torch.randint(-2, 3, (3 * 48 * 35 + 1,)).float()
    x = values.to(device, dtype)[1:].view(3, 48, 5, 7)  # Not aligned.
    affine = torch.randn(2, 48, device=device) if has_affine else None
    scale, shift = affine[..., None, None] if has_affine else (1, 0)
    assert_same_layer(
        lambda t: Activate.apply(t, affine, activation),
        lambda t: ACTIVATIONS[activation](t * scale + shift),
        x,
        *[TOLERANCES[dtype]] * 2,
    )
    assert Activate.apply(x * torch.nan, affine, activation).isnan().all()


@each_dtype
@pytest.mark.parametrize("size", [3, 96, 500])
def test_layer_norm(device, dtype, size):
    torch.manual_seed(0)
    x = (torch.randn(5, 7, size) + 3).to(device, dtype)
    weight, bias = torch.randn(2, size, device=device)
    assert_same_layer(
        lambda t: LayerNorm.apply(t, weight, bias, 1e-3),
        lambda t: functional.layer_norm(t.double(), (size,), weight.double(), bias.double(), 1e-3),
        x,
        *[5 * TOLERANCES[dtype]] * 2,
    )


def create_operator_arguments():
    x, grad, out = (torch.rand(1, 4, 4, 16) for _ in range(3))
    vector, statistics, image = torch.rand(16), torch.rand(16, 2), torch.rand(1, 4, 8, 8)
    weight, indices = torch.rand(16, 16, 3, 3), torch.zeros(x.shape, dtype=torch.uint8)
    packed = pack_winograd_weight(weight, False).zero_()
    return {
        "activate": (x, torch.rand(2, 16), 2, grad, out),
        "layer_norm": (x, vector, vector.clone(), 1e-5, statistics, out),
        "layer_norm_backward": (x, vector, statistics, grad, out),
        "max_pool": (x, 3, 2, 1, True),
        "max_pool_backward": (grad, indices, 8, 8, 2, 2, 0),
        "patchify": (image, None, 2, 0, out),
        "patchify_backward": (image, None, 2, 0, grad),
        "winograd": (x, packed, vector, grad, True, out),
        "winograd_pack": (weight, True, packed),
    }


@pytest.mark.parametrize("name", create_operator_arguments())
def test_operator_passes_opcheck_and_rejects_integers(name):
    operator, (first, *rest) = getattr(kernels, name).default, create_operator_arguments()[name]
    torch.library.opcheck(operator, (first, *rest))
    with pytest.raises(RuntimeError, match=r"[Ff]loat"):
        operator(first.int(), *rest)
