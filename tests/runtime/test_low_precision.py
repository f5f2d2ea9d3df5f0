"""16-bit arithmetic never costs a success. bfloat16 is forced, so that any CPU can show it."""

from unittest import mock

import pytest
import torch
from torch import nn

from tests import assets
from thundernna_ext import Attack, attack, find_min_perturbation
from thundernna_ext.engines import policy
from thundernna_ext.runtime.stage import Stage


@pytest.fixture(autouse=True)
def force_bfloat16(monkeypatch):
    monkeypatch.setattr(policy, "get_low_precisions", lambda *_: {"bfloat16"})


def create_perceptron_case(device):
    """Logits of about 10, beside which bfloat16 cannot resolve the smaller margins."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        images = torch.rand(60, 1, 8, 8)
    model[3].weight.data *= 40
    model, images = model.eval().to(device), images.to(device)
    labels = model(images).argmax(1)
    return model, images, labels, find_min_perturbation(model, images, labels).distance


def run_both(model, images, labels, **options):
    options |= {"engine": "fused", "seed": 0}
    low, full = (
        Attack(model, precision=precision, **options).run(images, labels)
        for precision in ("auto", "full")
    )
    assert full.success.any() and (low.success >= full.success).all()
    return low, full


@pytest.mark.parametrize(
    "options",
    [
        *({"method": name} for name in ("fgsm", "pgd", "screen", "cascade")),
        {"method": "apgd", "steps": 10, "early_stop": True},
    ],
    ids=lambda options: options["method"],
)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_no_success_is_lost_just_beyond_the_boundary(device, options, precision, monkeypatch):
    monkeypatch.setattr(policy, "get_low_precisions", lambda *_: {precision})
    model, images, labels, distance = create_perceptron_case(device)
    low, full = run_both(model, images, labels, eps=1.02 * distance, **options)
    assert precision in low.precision.split(", ")
    assert low.forward_passes.sum() < 4 * full.forward_passes.sum()


def test_samples_far_from_the_boundary_stay_in_16_bits(device):
    model, images, labels, distance = create_perceptron_case(device)
    eps = torch.where(torch.arange(60, device=device) < 5, 2, 0.1) * distance
    low, full = run_both(model, images, labels, eps=eps, method="pgd")
    assert (low.gradient_passes == full.gradient_passes).sum() > 40


@pytest.mark.parametrize(("offset", "is_repeated"), [(0, False), (3, True)])
def test_without_a_verdict_float16_is_repeated_only_if_its_error_matters(
    device, monkeypatch, offset, is_repeated
):
    """An offset in the hidden layer, which the last one removes, costs float16 its precision.
    Every run ends just short of the boundary."""
    monkeypatch.setattr(policy, "get_low_precisions", lambda *_: {"float16"})
    model, images, *_ = create_perceptron_case(device)
    model[1].bias.data += offset
    model[3].bias.data -= model[3].weight.data.sum(1) * offset
    distance = find_min_perturbation(model, images).distance
    with mock.patch.object(Stage, "_repeat_", autospec=True, side_effect=Stage._repeat_) as repeat:
        attack(model, images, eps=0.995 * distance, method="cosine_pgd", engine="fused")
    assert (sum(call.args[2].sum() for call in repeat.call_args_list) > 30) == is_repeated


@pytest.mark.parametrize("method", ["square", "fab"])
def test_methods_that_compare_logits_run_in_full_precision(device, method):
    model, images, labels, distance = create_perceptron_case(device)
    low, full = run_both(model, images, labels, eps=1.5 * distance, method=method, steps=30)
    assert low.precision == "float32" and torch.equal(low.adversarial, full.adversarial)


def test_resnet_loses_no_success(data_dir):
    model, (images, _, _) = assets.load_resnet18(), assets.load_photos(2)
    images = nn.functional.interpolate(images, 32, mode="area")
    distance = find_min_perturbation(model, images, **assets.IMAGENET).distance
    run_both(model, images, None, eps=1.02 * distance, method="screen", **assets.IMAGENET)
