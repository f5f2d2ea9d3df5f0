"""Checkpointed, exported, quantized and non-differentiable models."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import toys
from tests.models.interfaces import probe
from tests.toys import WrappedModel
from thundernna_ext import attack
from thundernna_ext.models import ModelAdapter


def compute_gradient(model, x):
    adapter, x = probe(model, x), x.clone().requires_grad_()
    with adapter.open_scope():
        logits = adapter(x)
        assert adapter.spec.is_differentiable
        return logits, torch.autograd.grad(logits.square().sum(), x)[0]


def test_reentrant_checkpoint_has_a_gradient():
    model, x = toys.create_linear_model(20), torch.rand(3, 20)
    actual = compute_gradient(lambda x: checkpoint(model, x, use_reentrant=True), x)
    torch.testing.assert_close(actual, compute_gradient(model, x))
    assert model[1].weight.grad is None


def test_fixed_batch_export_accepts_any_batch():
    model = toys.create_linear_model(20)
    exported = torch.export.export(model, (torch.rand(4, 20),)).module()
    for count in (1, 4, 9):
        x = torch.rand(count, 20)
        assert ModelAdapter(exported, x).inventory.batch_size_limits == (4, 4)
        for wrapper in (exported, WrappedModel(exported), lambda x: exported(x)):
            torch.testing.assert_close(compute_gradient(wrapper, x), compute_gradient(model, x))


@pytest.mark.parametrize(
    "step",
    [
        torch.detach,
        lambda x: x + x // 0.5,
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.mul(x, 1, out=torch.empty(x.shape)),
    ],
)
def test_model_without_gradient_runs_forward(step):
    model, x = WrappedModel(toys.create_linear_model(20), before=step), torch.rand(3, 20)
    adapter = probe(model, x)
    assert adapter.spec.is_differentiable is False
    assert torch.equal(adapter(x.clone().requires_grad_()), model(x))
    assert "straight_through" in adapter.describe_missing_gradient()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_logit_within_unit_range_is_not_a_probability():
    layer = torch.ao.nn.quantized.Linear(4, 1)
    weight = torch.quantize_per_tensor(torch.tensor([[0.1, -0.1, 0.1, -0.1]]), 0.01, 0, torch.qint8)
    layer.set_weight_bias(weight, torch.tensor([0.3]))
    layer.scale = 0.01

    def model(x):
        return layer(torch.quantize_per_tensor(x.relu(), 0.01, 0, torch.quint8)).dequantize()

    x = torch.full((2, 4), 0.5)
    with pytest.raises(ValueError, match="a logit or a probability"):
        ModelAdapter(model, x)(x)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_model_runs_forward():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(20, 10)))
    x = torch.rand(3, 20)
    adapter = probe(model, x)
    assert adapter.spec.is_differentiable is False and torch.equal(adapter(x), model(x))
    assert "quantized" in adapter.describe_missing_gradient()


def test_bounded_export_accepts_any_batch():
    model, shapes = toys.create_linear_model(20), [{0: torch.export.Dim("batch", min=3, max=5)}]
    exported = torch.export.export(model, (torch.rand(4, 20),), dynamic_shapes=shapes).module()
    for count in (1, 4, 9):
        x = torch.rand(count, 20)
        torch.testing.assert_close(compute_gradient(exported, x), compute_gradient(model, x))


def test_model_that_fails_on_a_single_sample():
    model, x = toys.create_linear_model(20), torch.rand(1, 20)
    squeezing = WrappedModel(model, lambda x: x.mul_(2), lambda z: z.squeeze().softmax(1))
    torch.testing.assert_close(
        compute_gradient(squeezing, x), compute_gradient(lambda x: model(2 * x), x)
    )


def test_numpy_output_is_accepted():
    model, x = toys.create_linear_model(20), torch.rand(3, 20)
    assert torch.equal(ModelAdapter(lambda x: model(x).numpy(force=True), x)(x), model(x))


def test_a_pooled_head_needs_no_pass_to_tell_it_from_probabilities():
    """Like SqueezeNet's, with outputs that happen to lie in 0..1."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    inner, images, calls = nn.Sequential(*layers), torch.rand(1, 3, 4, 4) / 10, []
    nn.init.constant_(inner[0].bias, 0.5)
    attack(lambda x: calls.append(x) or inner(x), images, torch.tensor([0]), eps=0.01)
    assert len(calls) == 1


def test_pooled_probabilities_behind_a_fixed_convolution_are_recognized():
    layer, merge = nn.Conv2d(3, 6, 1), torch.eye(3).repeat(1, 2)[:, :, None, None]
    images = torch.rand(2, 3, 4, 4)
    adapter = ModelAdapter(lambda x: torch.conv2d(layer(x).softmax(1), merge).mean((2, 3)), images)
    adapter(images.requires_grad_())
    assert adapter.spec.output.activation == "probability"
