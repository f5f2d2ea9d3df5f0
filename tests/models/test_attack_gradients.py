"""Attacks on models whose outputs or gradients are non-finite, zero or missing."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import toys
from tests.models.interfaces import (
    count_successes,
    each_gradient_method,
    each_interface,
    each_method,
    evaluate_batch,
    get_brief_options,
    run_attack,
)
from tests.toys import WrappedModel
from thundernna_ext import MaskedGradientWarning, attack


def round_to_levels(x):
    return (x * 255).round() / 255


@each_method
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nonfinite_clean_output_is_an_error_for_every_method(case, method, value):
    case[0][-1].bias.data[2] = value
    with pytest.raises(ValueError, match="NaN"):
        run_attack(*case, method, eps=0.01)


@each_interface
@pytest.mark.parametrize("form", ["weight", "one_sample", "probability", "sequential"])
@pytest.mark.parametrize("eps", [0, 0.01])
def test_nonfinite_clean_output_is_an_error_for_every_interface(call, form, eps):
    model = toys.create_linear_model(20)
    images, labels = toys.create_batch(model, (6, 20))
    images = images.clamp_min(0.1)
    if form == "one_sample":
        images[4, 0] = 0
        model = WrappedModel(model, lambda x: x + 0 * (x - 0.05).sqrt())
    else:
        model[1].weight.data[2, 0] = math.nan
        model = {
            "weight": WrappedModel(model),
            "probability": WrappedModel(model, after=nn.Softmax(1)),
        }.get(form, model)
    with pytest.raises(ValueError, match="NaN"):
        call(model, images, labels, eps=eps)


def create_fragile_model(images, value):
    """It is robust, but one logit is `value` anywhere off the 8-bit levels of `images`."""
    model = toys.create_linear_model(20)

    def compute_logits(x):
        is_perturbed = (x - round_to_levels(x)).abs().amax(1, keepdim=True) > 1e-6
        return model(x) + torch.where(is_perturbed & (torch.arange(10) == 0), value, 0.0)

    return compute_logits


@each_method
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nonfinite_perturbed_output_is_neither_a_success_nor_robust(method, value):
    images, labels = toys.create_batch(toys.create_linear_model(20), (6, 20))
    model = create_fragile_model(images, value)
    with pytest.warns(MaskedGradientWarning, match="NaN"):
        result = run_attack(model, images, labels, method, eps=1e-4)
    assert not result.success.any()
    assert result.masked.all() or method == "fab"  # It may find no boundary point to test.
    with pytest.warns(MaskedGradientWarning):
        evaluation = evaluate_batch(model, images, labels, 1e-4, **get_brief_options(method))
    assert evaluation.fooled[1e-4] == 0 and evaluation.masked[1e-4] == result.masked.sum()


def test_excluded_class_is_no_error(case):
    model, images, labels = case
    unused = next(index for index in range(10) if index not in labels)
    model[-1].bias.data[unused] = -math.inf
    assert count_successes(model, images, labels, eps=0.05) == 8


@each_gradient_method
def test_nan_gradient_element_does_not_move(case, method):
    model, images, labels = case
    images = images.clamp(0.1, 0.9)
    images[2, 0, 0, 0] = 0.0
    options = {"eps": 0.004, "random_start": False, "precision": "full"}
    with pytest.warns(MaskedGradientWarning, match="1 sample.*NaN") as caught:
        result = run_attack(
            WrappedModel(model, lambda x: x + 0 * x.sqrt()), images, labels, method, **options
        )
    assert len(caught) == 1 and not result.masked.any()
    assert result.adversarial[2, 0, 0, 0] == 0 and result.adversarial.isfinite().all()
    others = torch.arange(8) != 2
    expected = attack(model, images, labels, **get_brief_options(method, **options))
    assert (result.adversarial[others] != expected[others]).float().mean() < 1e-3


@pytest.mark.parametrize(("method", "engine"), [("thundernna", "auto"), ("apgd", "fused")])
def test_zero_gradient_is_reported(case, method, engine):
    model, images, labels = case
    with pytest.warns(MaskedGradientWarning, match="masked.* 8 sample"):
        result = run_attack(
            WrappedModel(model, round_to_levels), images, labels, method, eps=0.001, engine=engine
        )
    assert result.masked.all()


@each_gradient_method
@pytest.mark.parametrize(("norm", "option"), [("linf", "mask"), ("l2", "eps_scale")])
def test_only_movable_elements_count_as_gradient(case, device, method, norm, option):
    model, images, labels = case
    region = torch.arange(16, device=device) < 8
    partly_rounded = WrappedModel(model, lambda x: torch.where(region, round_to_levels(x), x))
    with pytest.warns(MaskedGradientWarning, match="8 sample"):
        result = run_attack(
            partly_rounded, images, labels, method, eps=0.001, norm=norm, **{option: region.float()}
        )
    assert result.masked.all()


def test_evaluate_attacks_a_rounded_region_under_a_mask(case, device):
    model, images, labels = case
    region = torch.arange(16, device=device) < 8
    partly_rounded = WrappedModel(model, lambda x: torch.where(region, round_to_levels(x), x))
    assert evaluate_batch(partly_rounded, images, labels, 0.05, mask=region).fooled[0.05] == 8


@each_gradient_method
def test_detached_output_is_an_error(case, method):
    model, images, labels = case
    for detached in (
        WrappedModel(model, before=torch.detach),
        WrappedModel(model, after=torch.detach),
    ):
        with pytest.raises(RuntimeError, match=r"detached.*straight_through"):
            attack(detached, images, labels, **get_brief_options(method, eps=0.01))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_model_is_attacked_without_gradients():
    model = torch.ao.quantization.quantize_dynamic(toys.create_linear_model(20))
    images, labels = toys.create_batch(model, (6, 20))
    with pytest.raises(RuntimeError, match=r'quantized.*"square"'):
        attack(model, images, labels, eps=0.3)
    assert count_successes(model, images, labels, "square", eps=0.3) == 6
    assert evaluate_batch(model, images, labels, 0.3).fooled[0.3] == 6


@each_method
@pytest.mark.parametrize("form", ["checkpoint", "export"])
def test_checkpointed_and_exported_models(method, form):
    inner = toys.create_linear_model(20)
    images, labels = toys.create_batch(inner, (7, 20))
    if form == "export":
        model = torch.export.export(inner, (images[:3],)).module()
    else:
        model = WrappedModel(lambda x: checkpoint(inner, x, use_reentrant=True))
    with warnings.catch_warnings(action="error"):
        actual = run_attack(model, images, labels, method, eps=0.03)
    expected = run_attack(inner, images, labels, method, eps=0.03, engine="eager")
    assert torch.equal(actual.success, expected.success) and actual.success.any()
    assert inner[1].weight.grad is None
