"""Probabilities are recognised however they are computed, and converted to logits."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torchvision.transforms.functional import gaussian_blur

from tests import toys
from tests.models.heads import BINARY_HEADS, MULTICLASS_HEADS, UNBOUNDED_BINARY_HEADS, attach_head
from tests.toys import WrappedModel
from thundernna_ext import Attack
from thundernna_ext.models import ModelAdapter


@pytest.fixture
def binary_case(device):
    model = toys.create_linear_model(20, classes=1).to(device)
    return model, toys.create_batch(model, (9, 20), device)[0]


def compute_margin_gradient(model, x, **options):
    """The adapter's logits, and the input gradient of the last class's margin over class 0."""
    x = x.clone().requires_grad_()
    logits = ModelAdapter(model, x, **options)(x)
    return logits, torch.autograd.grad((logits[:, -1] - logits[:, 0]).sum(), x)[0]


@pytest.mark.parametrize("name", BINARY_HEADS)
@pytest.mark.parametrize("gain", [1, 1000])
def test_binary_head_keeps_its_decision_and_gradient(binary_case, name, gain):
    model, x = binary_case
    logits, gradient = compute_margin_gradient(attach_head(model, BINARY_HEADS[name], gain), x)
    assert torch.equal(logits.argmax(1), (model(x)[:, 0] > 0).long())
    rows = model(x)[:, 0] * gain < 80 if name == "ratio" else slice(None)
    assert (gradient[rows].sign() == model[1].weight.sign()).all()


@pytest.mark.parametrize("name", UNBOUNDED_BINARY_HEADS)
def test_probing_identifies_other_binary_heads(binary_case, name):
    model, x = binary_case
    logits, gradient = compute_margin_gradient(attach_head(model, UNBOUNDED_BINARY_HEADS[name]), x)
    assert torch.equal(logits.argmax(1), (model(x)[:, 0] > 0).long())
    assert (gradient.sign() == model[1].weight.sign()).all()


@pytest.mark.parametrize("name", ["mean", "reciprocal", "column", "clamp"])
def test_exported_probability(binary_case, name):
    model, x = binary_case
    exported = torch.export.export(attach_head(model, BINARY_HEADS[name], 1000), (x,)).module()
    logits, gradient = compute_margin_gradient(exported, x)
    assert torch.equal(logits.argmax(1), (model(x)[:, 0] > 0).long())
    assert (gradient.sign() == model[1].weight.sign()).all()


@pytest.mark.parametrize("head", [functional.logsigmoid, lambda z: z.sigmoid().log()])
def test_one_log_probability(binary_case, head):
    model, x = binary_case
    torch.testing.assert_close(ModelAdapter(attach_head(model, head), x)(x)[:, 1:], model(x))


def test_probability_from_numpy():
    model = toys.create_linear_model(20, classes=1)
    x = toys.create_batch(model, (9, 20))[0]
    head = attach_head(model, lambda z: torch.from_numpy(0.5 + np.tanh(z.numpy(force=True)) / 2))
    assert torch.equal(ModelAdapter(head, x)(x).argmax(1), (model(x)[:, 0] > 0).long())


@pytest.mark.parametrize("name", MULTICLASS_HEADS)
def test_saturated_multiclass_head_keeps_its_decision_and_gradient(device, name):
    model = toys.create_linear_model(20).to(device)
    x, labels = toys.create_batch(model, (9, 20), device)
    logits, gradient = compute_margin_gradient(attach_head(model, MULTICLASS_HEADS[name], 1000), x)
    assert torch.equal(logits.argmax(1), labels) and logits.isfinite().all()
    assert (gradient.abs().amax(1) > 1).all()


def test_two_columns_from_one_sigmoid_give_log_probabilities(binary_case):
    model, x = binary_case
    head = attach_head(model, lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1))
    torch.testing.assert_close(ModelAdapter(head, x)(x).exp(), head(x))


@pytest.mark.parametrize("task", ["multilabel", "segmentation"])
@pytest.mark.parametrize("label_count", [1, 3])
def test_blurred_probabilities_stay_probabilities(task, label_count):
    torch.manual_seed(0)
    kernel = torch.full((label_count, 1, 3, 3), 1 / 9)

    def blur(logits):
        maps = functional.conv2d(logits.sigmoid(), kernel, groups=label_count)
        return maps.mean((2, 3)) if task == "multilabel" else maps

    model, x = WrappedModel(nn.Conv2d(3, label_count, 3), after=blur), torch.rand(8, 3, 6, 6)
    result = Attack(model, eps=0.5, method="pgd", task=task, seed=0).run(x)
    scores = model(result.adversarial)
    is_multiclass = task == "segmentation" and label_count > 1
    expected = scores.argmax(1) if is_multiclass else (scores > 0.5).squeeze(1)
    assert torch.equal(result.predictions.flatten().long(), expected.flatten().long())
    assert result.success.all()


def average_with_linear_layer(maps):
    return functional.linear(maps.flatten(1), torch.full((1, 16), 1 / 16), torch.zeros(1))


def blur_after_another_layer(maps):
    functional.conv2d(maps, -torch.ones(1, 1, 1, 1))  # As an auxiliary head does.
    return functional.conv_transpose2d(maps, torch.full((1, 1, 2, 2), 1 / 4))[..., 2, 2]


@pytest.mark.parametrize(
    "average",
    [
        lambda maps: gaussian_blur(maps, [3, 3]).mean((2, 3)),
        average_with_linear_layer,
        blur_after_another_layer,
        lambda maps: average_with_linear_layer(maps * 255) / 255,
        lambda maps: average_with_linear_layer((maps - maps.min()) / (maps.max() - maps.min())),
    ],
)
def test_averaged_probabilities_keep_their_decision(average):
    torch.manual_seed(0)
    model = WrappedModel(nn.Conv2d(3, 1, 3), after=lambda logits: average(logits.sigmoid()))
    x = torch.randn(16, 3, 6, 6).mul(5).requires_grad_()
    expected = (model(x)[:, 0] > 0.5).long()
    assert 0 < expected.sum() < 16
    assert torch.equal(ModelAdapter(model, x)(x).argmax(1), expected)


def test_averaged_log_probabilities_keep_their_decision():
    model = WrappedModel(nn.Flatten(), after=lambda z: average_with_linear_layer(z.sigmoid().log()))
    x = torch.tensor([[-1.0], [1.0]]).repeat(1, 16).requires_grad_()
    assert ModelAdapter(model, x)(x).argmax(1).tolist() == [0, 1]


def average_two_logits(features):
    logits = functional.linear(features, torch.tensor([[0.1, -0.1]] * 2), torch.full((2,), -0.5))
    return functional.linear(logits, torch.full((1, 2), 0.5), torch.zeros(1))


LOGIT_HEADS = {
    "zero_weight": lambda h: functional.linear(h, torch.zeros(1, 2), torch.zeros(1)),
    "mean_of_logits": average_two_logits,
    "mean_over_frames": lambda h: functional.linear(h[..., None], -torch.ones(1, 1)).mean(1),
    "difference_of_heads": lambda h: (
        functional.linear(h, torch.tensor([[0.1, -0.3]]))
        - functional.linear(h, torch.tensor([[0.3, -0.1]]))
    ),
    "keywords": lambda h: functional.linear(weight=torch.tensor([[0.9, -0.1]]), input=h),
}


@pytest.mark.parametrize("name", LOGIT_HEADS)
def test_head_after_a_hidden_activation_gives_logits(name):
    def model(x):
        return LOGIT_HEADS[name](x.sigmoid())

    x = torch.zeros(3, 2, requires_grad=True)
    assert torch.equal(ModelAdapter(model, x)(x)[:, 1:], model(x))


def test_ensemble_under_vmap_gives_probabilities():
    torch.manual_seed(0)
    weights, x = torch.randn(3, 1, 5), torch.randn(16, 5)

    def model(x):
        return (
            torch.vmap(lambda weight: functional.linear(x.relu(), weight))(weights)
            .sigmoid()
            .mean(0)
        )

    assert torch.equal(ModelAdapter(model, x)(x).argmax(1), (model(x)[:, 0] > 0.5).long())


@pytest.mark.parametrize("head_type", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_negative_binary_logits_are_not_log_probabilities(head_type, needs_gradient):
    torch.manual_seed(4)
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), head_type(8, 1, 2, 2)
    layers[3].bias.data.fill_(-9)
    model = WrappedModel(nn.Sequential(*layers), after=lambda maps: maps.mean((2, 3)))
    x = torch.rand(4, 3, 6, 6, requires_grad=needs_gradient)
    assert torch.equal(ModelAdapter(model, x)(x)[:, 1:], model(x))


def test_ties_are_broken_as_the_model_breaks_them():
    x = torch.tensor([[3.0, 5.0, -1.0], [0.2, 0.7, -4.0]])
    assert ModelAdapter(nn.Hardtanh(0, 1), x)(x).argmax(1).tolist() == [0, 1]


def test_nan_probability_stays_nan():
    x = torch.tensor([[1.0], [100.0]])
    logits = ModelAdapter(lambda z: z.exp() / (1 + z.exp()), x)(x)
    assert logits[:, 1].isnan().tolist() == [False, True]


@pytest.mark.parametrize("hidden", [nn.ReLU(), nn.Sigmoid(), nn.LayerNorm(4)])
@pytest.mark.parametrize(
    "tail", [lambda z: z, lambda z: (z[:, 0] + z.mean(1)) / 2, functional.silu]
)
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_logit_within_unit_range_stays_a_logit(hidden, tail, needs_gradient):
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(20, 4), hidden, nn.Linear(4, 1))
    inner[2].weight.data *= 0.1
    inner[2].bias.data.fill_(0.4)
    model, x = WrappedModel(inner, after=tail), torch.rand(5, 20, requires_grad=needs_gradient)
    assert 0 < model(x).min() < model(x).max() < 0.5
    assert torch.equal(ModelAdapter(model, x)(x)[:, 1], model(x).flatten())


@pytest.mark.parametrize("head", [lambda z: z - 100, nn.LogSoftmax(1)])
def test_negative_logits_are_plain(head):
    model = attach_head(toys.create_linear_model(20), head)
    x = torch.rand(4, 20)
    adapter = ModelAdapter(model, x)
    assert torch.equal(adapter(x), model(x)) and adapter.is_plain


def test_ambiguous_output_requires_the_option():
    def model(x):
        return torch.from_numpy(0.4 + 0.05 * np.sin(x.numpy().sum(1)))

    x = torch.rand(3, 5)
    with pytest.raises(ValueError, match='output="probabilities"'):
        ModelAdapter(model, x)(x)
    assert ModelAdapter(model, x, "probabilities")(x).argmax(1).tolist() == [0, 0, 0]
    assert ModelAdapter(model, x, "logits")(x).argmax(1).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match=r"values in 0\.\.1"):
        ModelAdapter(lambda x: x + 2, x, "probabilities")(x)
    with pytest.raises(ValueError, match="output='softmax' is unknown"):
        Attack(model, output="softmax")


@pytest.mark.parametrize("head", [nn.Identity(), functional.leaky_relu, BINARY_HEADS["mean"]])
def test_logits_do_not_depend_on_the_batch(head):
    x = torch.tensor([[0.3], [-2.0], [0.9], [4.0]])
    together = ModelAdapter(head, x)(x)
    for row, expected in zip(x.split(1), together.split(1), strict=True):
        torch.testing.assert_close(ModelAdapter(head, row)(row), expected)


COMBINATIONS = {
    "mean": lambda p, q: (p + q) / 2,
    "product": lambda p, q: p * q,
    "noisy_or": lambda p, q: 1 - (1 - p) * (1 - q),
    "difference": lambda p, q: (p - q + 1) * 0.5,
    "ratio": lambda p, q: (p + 0.1) / (q + 1.2),
    "square": lambda p, q: torch.add(p.square(), q, alpha=3) / 4,
}


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from(sorted(BINARY_HEADS.keys() - {"tensor_weights"})), min_size=3, max_size=3
    ),
    st.lists(st.sampled_from(sorted(COMBINATIONS)), min_size=2, max_size=2),
)
def test_logits_reproduce_any_combination_of_probabilities(head_names, combination_names):
    def model(z):
        p, q, r = (BINARY_HEADS[name](z + i / 7).reshape(-1) for i, name in enumerate(head_names))
        return COMBINATIONS[combination_names[1]](COMBINATIONS[combination_names[0]](p, q), r)

    x = torch.linspace(-0.45, 0.2, 30, dtype=torch.float64)[:, None]
    logits, expected = ModelAdapter(model, x)(x)[:, 1], model(x)
    assert torch.equal(logits > 0, expected > 0.5)
    assert torch.equal(logits.argsort(), expected.argsort())


def test_normalized_features_and_a_positive_head_are_not_a_probability():
    def model(x):
        features = functional.instance_norm(functional.conv1d(x, -torch.ones(2, 1, 1))).tanh()
        return functional.linear(features.mean(2), torch.full((1, 2), 0.01))

    x = torch.tensor([[[0.0, 1.0, 1.0]]])
    with pytest.raises(ValueError, match="a logit or a probability"):
        ModelAdapter(model, x)(x)


UNMOVED_LOGITS = {
    "pair": lambda x: functional.linear(x[..., None], -torch.ones(1, 1)).squeeze(2).diff(),
    "frames": lambda x: (
        functional.linear(x[..., None] - 0.5, torch.tensor([[1.0], [-1.0]])).mean(1).diff()
    ),
    "seven_layer_towers": lambda x: torch.sub(*map(run_seven_layers, x.split(1, 1))),
    "positive_weights": lambda x: functional.linear(x - 0.5, torch.ones(1, 2)),
}


def run_seven_layers(x):
    for _ in range(7):
        x = functional.linear(x, -torch.ones(1, 1))
    return x


@pytest.mark.parametrize("name", UNMOVED_LOGITS)
@pytest.mark.parametrize("interval", [(-4, -0.01), (0.01, 0.99)])
def test_logits_that_no_extreme_layer_moves_stay_logits(name, interval):
    torch.manual_seed(0)
    model, x = UNMOVED_LOGITS[name], torch.randn(400, 2) * 2
    x = x[(model(x)[:, 0] > interval[0]) & (model(x)[:, 0] < interval[1])]
    assert torch.equal(ModelAdapter(model, x)(x)[:, 1:], model(x))
