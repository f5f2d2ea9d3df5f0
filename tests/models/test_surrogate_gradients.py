"""Straight-through gradients, automatic and explicit."""

import numpy as np
import pytest
import torch
from torch import nn

from tests import assets, toys
from tests.models.defenses import DETACHED_STEPS, FLAT_STEPS, compress_jpeg
from tests.models.interfaces import probe
from tests.toys import WrappedModel
from thundernna_ext import straight_through

STEPS = FLAT_STEPS | DETACHED_STEPS


def compute_surrogate_gradient(model, x):
    """Checks that the forward values are identical, and returns the gradient of the first logit."""
    adapter, x = probe(model, x), x.clone().requires_grad_()
    logits = adapter.with_surrogate_gradients()(x)
    assert torch.equal(logits, adapter(x))
    return torch.autograd.grad(logits[:, 0].sum(), x)[0].flatten(1)


@pytest.mark.parametrize("name", STEPS)
def test_step_gets_an_identity_gradient(name):
    model, x = toys.create_linear_model(768), torch.rand(3, 3, 16, 16)
    gradient = compute_surrogate_gradient(WrappedModel(model, STEPS[name]), x)
    torch.testing.assert_close(gradient, model[1].weight[:1].expand(3, -1), rtol=0.15, atol=0)


@pytest.mark.parametrize("name", ["round", "cast", "jpeg", "no_grad"])
def test_branches_keep_their_weights_under_a_softmax(name):
    model, x = toys.create_linear_model(768), torch.rand(2, 3, 16, 16)
    gradient = compute_surrogate_gradient(
        lambda x: (3 * model(STEPS[name](x)) - model(x)).softmax(1), x
    )
    torch.testing.assert_close(gradient, 2 * model[1].weight[:1].expand(2, -1))


@pytest.mark.parametrize("name", ["round", "cast", "comparison", "numpy", "detach"])
def test_step_inside_the_network(name):
    first, second, x = nn.Linear(20, 30), toys.create_linear_model(30), torch.rand(4, 20)
    gradient = compute_surrogate_gradient(lambda x: second(STEPS[name](first(x) + 0.5)), x)
    expected = second[1].weight[:1] @ first.weight
    assert (torch.cosine_similarity(gradient, expected) > 0.999).all()


@pytest.mark.parametrize(
    "step", [nn.Identity(), lambda x: x * (x > 0.5).float(), lambda x: x + (x.round() - x).detach()]
)
def test_existing_gradient_is_unchanged(step):
    model, x = (
        WrappedModel(assets.create_small_cnn(), step),
        torch.rand(2, 3, 16, 16, requires_grad=True),
    )
    expected = torch.autograd.grad(model(x)[:, 0].sum(), x)[0].flatten(1)
    torch.testing.assert_close(compute_surrogate_gradient(model, x.detach()), expected)


def test_model_that_runs_its_own_backward_pass():
    def purify(x):
        with torch.enable_grad():
            y = (x.detach() * 1).requires_grad_()
            (y - 0.5).square().sum().backward()
        return (y - 0.1 * y.grad).detach()

    model, x = toys.create_linear_model(20), torch.rand(3, 20)
    gradient = compute_surrogate_gradient(WrappedModel(model, purify), x)
    torch.testing.assert_close(gradient, model[1].weight[:1].expand(3, -1))


@pytest.mark.parametrize(
    "function",
    [
        torch.Tensor.round_,
        compress_jpeg,
        lambda x: np.round(x.numpy()).astype(np.float64),
        lambda array: array.astype(np.float16)[..., ::-1],
        nn.Hardshrink(),
    ],
)
def test_straight_through_has_the_function_value_and_identity_gradient(device, function):
    x = torch.rand(2, 3, 8, 8, device=device, requires_grad=True)
    original = x.detach().clone()
    output = nn.Sequential(straight_through(function))(x)
    try:  # On the same device, since CUDA divides by a number through its reciprocal.
        expected = function(original.clone())
    except TypeError:
        expected = function(original.cpu())
    except AttributeError:
        expected = function(original.cpu().numpy()).copy()
    assert torch.equal(output, torch.as_tensor(expected).to(x)) and torch.equal(x, original)
    assert torch.equal(torch.autograd.grad(output.mul_(2), x, original)[0], 2 * original)


def test_straight_through_decorates_a_method():
    class Quantizer(nn.Module):
        level_count = 4

        @straight_through
        def quantize(self, x, offset=0):
            return (x * self.level_count).floor() + offset

    x = torch.tensor([0.3, 0.8], requires_grad=True)
    output = Quantizer().quantize(x, offset=1)
    assert output.tolist() == [2, 4] and torch.autograd.grad(output.sum(), x)[0].tolist() == [1, 1]


def test_straight_through_rejects_bad_functions():
    with pytest.raises(ValueError, match=r"shape \(2, 3\), got \(3,\)"):
        straight_through(lambda x: x[0])(torch.rand(2, 3))
    with pytest.raises(TypeError, match="function is a Tensor"):
        straight_through(torch.rand(2))
