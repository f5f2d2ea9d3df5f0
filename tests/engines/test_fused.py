"""The fused engine computes the model's output and input gradient."""

import pytest
import torch
from torch import nn

from tests import assets
from tests.engines.networks import NETWORKS, create_network
from thundernna_ext.engines.fused import FoldedWeights, fuse


def get_tensors(model):
    return [*model.parameters(), *model.buffers()]


def fuse_model(model, weights=None, leading_weights=()):
    weights = weights or FoldedWeights(get_tensors(model), torch.float32)
    return fuse(lambda x, kwargs: model(x, **(kwargs or {})), weights, leading_weights)


def compute_output_and_grad(function, x):
    x = x.detach().requires_grad_()
    output = function(x).float()
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output.detach(), torch.autograd.grad(output, x, grad_output.to(x.device))[0]


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def assert_matches_autograd(model, x, function=None, output_error=1e-4, grad_error=1e-2):
    output, grad = compute_output_and_grad(function or fuse_model(model), x)
    expected_output, expected_grad = compute_output_and_grad(lambda t: model(t.clone()), x)
    assert compute_relative_error(output, expected_output) < output_error
    assert compute_relative_error(grad, expected_grad) < grad_error


@pytest.mark.parametrize("name", NETWORKS)
def test_gradient_equals_autograd(device, name):
    model, x = create_network(name, device), torch.rand(3, 3, 32, 32, device=device)
    weights = FoldedWeights(get_tensors(model), torch.float32)
    assert weights.is_empty
    assert_matches_autograd(model, x, fuse_model(model, weights))
    assert not weights.is_empty


@pytest.mark.parametrize("name", sorted(NETWORKS.keys() - {"resnet", "mobilenet"}))
@pytest.mark.parametrize(
    ("dtype", "leading_count"), [(torch.float16, 0), (torch.bfloat16, 0), (torch.bfloat16, 2)]
)
def test_low_precision_gradient_is_close(device, name, dtype, leading_count):
    model, x = create_network(name, device), torch.rand(2, 3, 32, 32, device=device)
    wide, narrow = (FoldedWeights(get_tensors(model), one) for one in (torch.float32, dtype))
    function = fuse_model(model, narrow, [wide] * leading_count)
    tolerances = (0.01, 0.15) if dtype == torch.float16 else (0.08, 0.4)
    assert_matches_autograd(model, x, function, *tolerances)
    assert wide.is_empty == (leading_count == 0 or name == "standardised")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_input_without_requires_grad_builds_no_graph(device, mode):
    model = create_network("shared_layers", device)
    with mode():
        x = torch.rand(3, 3, 32, 32, device=device)
        original, output = x.clone(), fuse_model(model)(x, None)
        assert not output.requires_grad and torch.equal(x, original)
        torch.testing.assert_close(output, model(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["shared_layers", "pre_activation"])
def test_refresh_reads_the_live_weights(device, name):
    model, x = create_network(name, device), torch.rand(3, 3, 32, 32, device=device)
    weights = FoldedWeights(get_tensors(model), torch.float32)
    function = fuse_model(model, weights)
    compute_output_and_grad(function, x)
    for tensor in get_tensors(model):
        tensor.data.mul_(2)
    for tensor in weights.get_folded_tensors():  # None of these may be the model's own.
        tensor.fill_(torch.nan)
    weights.refresh_()
    assert_matches_autograd(model, x, function)


def test_model_kwargs_reach_the_model():
    layer, x = nn.Linear(4, 3), torch.rand(2, 4)
    weights = FoldedWeights(get_tensors(layer), torch.float32)
    function = fuse(lambda t, kwargs: layer(t) * kwargs["scale"], weights)
    torch.testing.assert_close(function(x, {"scale": 3}), layer(x) * 3)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, grad: grad)


class ReverseGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize("function", [StraightThrough, ReverseGradient])
@pytest.mark.parametrize("index", [0, 1])
def test_custom_autograd_function_keeps_its_backward(device, function, index):
    layers, x = assets.create_small_cnn().to(device), torch.rand(3, 3, 16, 16, device=device)

    def model(x):
        hidden = layers[:index](x)
        return layers[index:](function.apply(hidden) + 0.3 * hidden)

    weights = FoldedWeights(get_tensors(layers), torch.float32)
    assert_matches_autograd(model, x, fuse_model(model, weights))


def test_stored_activation_is_computed_before_the_input_changes():
    layer, x, stored = nn.Conv2d(3, 4, 1), torch.rand(2, 3, 4, 4), []
    expected = layer(x)

    def model(t):
        stored.append(layer(t))
        return stored[0].relu().flatten(1)

    fuse_model(model, FoldedWeights(get_tensors(layer), torch.float32))(x, None)
    x.zero_()
    torch.testing.assert_close(stored[0] + 0, expected)
