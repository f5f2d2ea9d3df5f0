"""`find_min_perturbation`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests import assets
from thundernna_ext import MaskedGradientWarning, find_min_perturbation

ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}
DUAL_ORDERS = {"linf": 1, "l2": 2, "l1": math.inf}
each_norm = pytest.mark.parametrize("norm", ORDERS)


def create_linear_case(feature_count=24, class_count=10, seed=0, device="cpu"):
    """A linear model whose classes have different slopes, with inputs and their predictions."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Linear(feature_count, class_count)
    weight = torch.randn(class_count, feature_count, generator=generator)
    model.weight.data = weight * (0.5 + torch.rand(class_count, 1, generator=generator))
    model.bias.data = -model.weight.data.sum(1) / 2
    x = torch.randint(256, (6, feature_count), generator=generator) / 255
    model, x = model.to(device).requires_grad_(False), x.to(device)
    return model, x, model(x).argmax(1)


def compute_unbounded_distance(model, x, labels, norm, scale=1):
    weight, logits = model.weight.double(), model(x).double()
    slopes = ((weight - weight[labels, None]) * scale).norm(DUAL_ORDERS[norm], dim=2)
    return ((logits.gather(1, labels[:, None]) - logits) / slopes).nan_to_num(math.inf).amin(1)


def compute_bounded_distance(model, x, labels, norm):
    """Bisects for each class on the multiplier of the move that is optimal within 0..1."""
    weight, logits = model.weight.double(), model(x).double()
    normal, gap = weight - weight[labels, None], logits.gather(1, labels[:, None]) - logits
    slack, magnitude = torch.where(normal > 0, 1 - x[:, None], x[:, None]).double(), normal.abs()

    def compute_sizes(multiplier):
        if norm == "l1":  # The multiplier counts the elements that move to their bounds.
            rank = magnitude.argsort(dim=2, descending=True).argsort(2)
            return slack * (multiplier[..., None] - rank).clamp(0, 1)
        return slack.minimum(multiplier[..., None] * (magnitude if norm == "l2" else 1))

    low, high = torch.zeros_like(gap), torch.full_like(gap, 1e4)
    for _ in range(60):
        middle = (low + high) / 2
        is_enough = (compute_sizes(middle) * magnitude).sum(2) >= gap
        low, high = low.where(is_enough, middle), middle.where(is_enough, high)
    distances = compute_sizes(high).norm(ORDERS[norm], dim=2)
    return distances.where((gap > 0) & (high < 1e4), math.inf).amin(1)


def assert_confirmed(result, model, x, labels, norm):
    assert result.success.all()
    assert torch.equal(model(result.adversarial).argmax(1), result.predictions)
    assert (result.predictions != labels).all()
    distance = (result.adversarial.double() - x.double()).flatten(1).norm(ORDERS[norm], dim=1)
    torch.testing.assert_close(result.distance, distance)


@each_norm
@settings(max_examples=5)
@given(seed=st.integers(0, 1000), shape=st.sampled_from([(24, 10), (5, 2), (300, 40)]))
def test_linear_distance_is_within_a_thousandth_of_exact(device, norm, seed, shape):
    model, x, labels = create_linear_case(*shape, seed, device)
    result = find_min_perturbation(model, x, labels, norm=norm)
    assert_confirmed(result, model, x, labels, norm)
    assert result.adversarial.min() >= 0 and result.adversarial.max() <= 1
    expected = compute_bounded_distance(model, x, labels, norm)
    torch.testing.assert_close(result.distance, expected, rtol=1e-3, atol=0)


@each_norm
def test_mask_and_eps_scale_apply_without_bounds(device, norm):
    model, x, labels = create_linear_case(device=device)
    mask, scale = torch.arange(24, device=device) % 3 > 0, torch.linspace(0.5, 2, 24, device=device)
    result = find_min_perturbation(
        model.double(), x.double(), norm=norm, bounds=None, mask=mask, eps_scale=scale
    )
    assert torch.equal(result.adversarial[:, ~mask], x.double()[:, ~mask])
    expected = compute_unbounded_distance(model, x.double(), labels, norm, scale * mask)
    torch.testing.assert_close(result.distance, expected, rtol=1e-3, atol=0)


@each_norm
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16])
def test_result_is_confirmed_in_the_stored_dtype(device, norm, dtype):
    model, x, labels = create_linear_case(300, device=device)
    divisor = 255 if dtype == torch.uint8 else 1
    images = (x * divisor + 0.5 * (divisor > 1)).to(dtype)
    result = find_min_perturbation(model, images, labels, norm=norm)
    assert result.adversarial.dtype == dtype
    assert (model(result.adversarial.float() / divisor).argmax(1) != labels).all()
    exact = compute_bounded_distance(model, images.float() / divisor, labels, norm)
    if norm == "linf" and dtype == torch.uint8:
        torch.testing.assert_close(result.distance, (exact * 255).ceil() / 255)
    # Under L2, rounding 300 elements to levels adds an error of squared length 300 / 12 levels.
    limit = exact.hypot(exact.new_tensor(5 / 255)) if norm == "l2" else exact + 1 / 255
    assert ((exact <= result.distance) & (result.distance <= 1.05 * limit)).all()


def test_normalized_inputs_have_distances_in_pixel_units():
    model, x, _ = create_linear_case()
    statistics = {"mean": [0.1], "std": [0.8]}
    expected = find_min_perturbation(model, x, **statistics)
    actual = find_min_perturbation(model, (x - 0.1) / 0.8, normalized=True, **statistics)
    torch.testing.assert_close(actual.distance, expected.distance, rtol=1e-3, atol=0)


def test_misclassified_samples_have_distance_zero():
    model, x, labels = create_linear_case()
    labels[::2] = (labels[::2] + 1) % 10
    result = find_min_perturbation(model, x, labels)
    assert result.success.all() and not result.masked.any()
    assert torch.equal(result.adversarial[::2], x[::2])
    assert not result.distance[::2].any() and not result.gradient_passes[::2].any()
    assert (result.distance[1::2] > 0).all()


@each_norm
def test_samples_beyond_max_eps_are_unchanged_with_infinite_distance(norm):
    model, x, labels = create_linear_case()
    exact = compute_bounded_distance(model, x, labels, norm)
    max_eps = exact * torch.tensor([1.01, 0.99, 3, 0.1, 1.01, 0])
    result = find_min_perturbation(model, x, labels, norm=norm, max_eps=max_eps)
    assert torch.equal(result.success, max_eps > exact)
    assert torch.equal(result.adversarial[~result.success], x[~result.success])
    expected = exact.where(max_eps > exact, math.inf)
    torch.testing.assert_close(result.distance, expected, rtol=1e-3, atol=0)


def test_unreachable_boundary_gives_infinite_distance():
    model, x, _ = create_linear_case()
    model.bias[3] += 1000
    result = find_min_perturbation(model, x)
    assert result.distance.isinf().all() and not result.success.any() and not result.masked.any()
    assert torch.equal(result.adversarial, x) and (result.predictions == 3).all()


def test_constant_model_is_masked_unless_a_search_on_labels_supports_the_norm(monkeypatch):
    monkeypatch.setattr("thundernna_ext.runtime.suites.queries.FULL_QUERY_COUNT", 100)
    model, x, _ = create_linear_case(class_count=2)
    model.weight.zero_()
    result = find_min_perturbation(model, x[:1])
    assert result.distance.isinf().all() and not result.masked.any()
    with pytest.warns(MaskedGradientWarning):
        result = find_min_perturbation(model, x[:1], norm="l1")
    assert result.distance.isinf().all() and result.masked.all()


@each_norm
def test_targets_are_reached(norm):
    model, x, labels = create_linear_case(300)
    targets = (labels + 1) % 10
    result = find_min_perturbation(model, x, labels, norm=norm, targets=targets)
    assert torch.equal(model(result.adversarial).argmax(1), targets) and result.success.all()
    nearer = x + 0.99 * (result.adversarial - x)
    assert (model(nearer).argmax(1) != targets).all()


@pytest.mark.parametrize(
    "preprocess",
    [lambda x: (x * 255).round() / 255, lambda x: x.detach()],
    ids=["flat", "detached"],
)
def test_cascade_bounds_the_distance_without_a_gradient(preprocess):
    model, x, labels = create_linear_case(8, 2)
    x, labels = x[:1], labels[:1]
    result = find_min_perturbation(lambda x: model(preprocess(x)), x, labels, seed=0)
    assert_confirmed(result, lambda x: model(preprocess(x)), x, labels, "linf")
    assert (
        result.distance <= 1.04 * compute_bounded_distance(model, x, labels, "linf") + 0.004
    ).all()
    assert result.notes


def test_result_does_not_depend_on_the_batch(device):
    model = assets.create_small_cnn().double().to(device)
    x = torch.rand(5, 3, 16, 16, generator=torch.Generator().manual_seed(0)).double().to(device)
    whole = find_min_perturbation(model, x, norm="l2", seed=0, batch_size=2)
    part = find_min_perturbation(model, x[3:], norm="l2", seed=0, indices=[3, 4])
    assert_confirmed(whole, model, x, model(x).argmax(1), "l2")
    torch.testing.assert_close(part.adversarial, whole.adversarial[3:])
    assert torch.equal(part.gradient_passes, whole.gradient_passes[3:])


def test_empty_batch_gives_an_empty_result():
    model, x, _ = create_linear_case()
    result = find_min_perturbation(model, x[:0])
    assert result.distance.shape == (0,) and result.adversarial.shape == (0, 24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 0.1}, "pass max_eps instead"),
        ({"method": "pgd"}, "does not take method='pgd'"),
        ({"loss": "margin"}, "does not take loss="),
        ({"norm": "l3"}, "norm"),
        ({"max_eps": 8}, "did you mean 8/255"),
        ({"max_eps": -1}, "max_eps"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    model, x, labels = create_linear_case()
    with pytest.raises(ValueError, match=message):
        find_min_perturbation(model, x, labels, **options)


@pytest.mark.parametrize(
    ("norm", "peer_median"), [("linf", 0.01536), ("l2", 0.4814), ("l1", 4.194)]
)
def test_median_is_no_larger_than_that_of_targeted_fab(data_dir, device, norm, peer_median):
    """The peer's figures are adversarial-library's FAB with 9 targets of 100 steps."""
    model, (x, labels) = assets.load_cnn_a().to(device), assets.load_cifar10("verified")
    result = find_min_perturbation(
        model, x.to(device), labels, norm=norm, **assets.CNN_A_NORMALIZATION
    )
    is_attacked = result.distance > 0
    assert result.success.all() and is_attacked.sum() == 140
    assert result.distance[is_attacked].quantile(0.5) <= peer_median
    assert result.gradient_passes[is_attacked].float().mean() <= 125
