"""`evaluate` on defended linear models, whose true robust accuracy is known."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.models.defenses import FLAT_STEPS, compress_jpeg, resize_and_pad_randomly
from tests.models.interfaces import evaluate_batch
from tests.toys import WrappedModel
from thundernna_ext import Attack, attack, straight_through


@pytest.fixture
def template_case():
    """Noisy copies of three smooth templates, and the linear model that matches them."""
    generator = torch.Generator().manual_seed(0)
    templates = functional.interpolate(
        torch.randn(3, 1, 3, 3, generator=generator), 14, mode="bilinear"
    )
    templates = functional.normalize((templates - templates.mean(0)).flatten(1))
    model = nn.Sequential(nn.Flatten(), nn.Linear(196, 3)).eval().requires_grad_(False)
    model[1].weight.copy_(4 * templates)
    model[1].bias.copy_(-2 * templates.sum(1))
    labels = torch.arange(24) % 3
    images = 0.5 + torch.linspace(0.2, 2, 24)[:, None] * templates[labels]
    images += 0.1 * torch.randn(images.shape, generator=generator)
    random.seed(0)
    torch.manual_seed(0)
    return model, (images.clamp(0, 1).view(24, 1, 14, 14) * 255).round() / 255, labels


def find_robust_samples(linear_model, step, images, labels, eps):
    """Exact for a linear model behind an elementwise, non-decreasing `step`."""
    low, high = (step((images + shift).clamp(0, 1)).flatten(1)[:, None] for shift in (-eps, eps))
    weight, bias = linear_model[1].weight, linear_model[1].bias
    gaps = weight - weight[labels][:, None]
    margins = torch.maximum(gaps * low, gaps * high).sum(2) + bias - bias[labels][:, None]
    return (margins <= 0).all(1)


def evaluate_and_confirm(model, images, labels, eps):
    """The evaluation, after checking each of its successes on the unmodified model."""
    evaluation = evaluate_batch(model, images, labels, eps, keep_samples=True)
    adversarial = evaluation.per_sample.adversarial
    assert (adversarial.double() - images.double()).abs().max() <= eps
    assert (model(adversarial).argmax(1) == labels).sum() == evaluation.robust[eps]
    assert evaluation.masked[eps] == 0
    return evaluation


def add_robust_branch(model, step):
    """The differentiable branch is weak, and its gradient points the wrong way."""
    return lambda x: model(step(x)) - 0.01 * model(x)


@pytest.mark.parametrize(
    ("name", "has_branch"),
    [
        ("round", False),
        ("round", True),
        ("floor_divide", True),
        ("cast", False),
        ("comparison", True),
    ],
)
def test_flat_step_gives_the_exact_robust_accuracy(template_case, name, has_branch):
    inner, images, labels = template_case
    step, eps = FLAT_STEPS[name], 0.06
    model = add_robust_branch(inner, step) if has_branch else WrappedModel(inner, step)
    expected = int(find_robust_samples(inner, step, images, labels, eps).sum())
    evaluation = evaluate_and_confirm(model, images, labels, eps)
    assert 0 < expected < evaluation.correct
    assert abs(evaluation.robust[eps] - expected) <= has_branch
    assert any("straight-through" in note for note in evaluation.notes)


@pytest.mark.parametrize("has_branch", [False, True])
def test_jpeg_is_attacked_as_strongly_as_by_straight_through_pgd(template_case, has_branch):
    inner, images, labels = template_case
    images, labels, eps = images[:15:3], labels[:15:3], 0.05
    wrap = add_robust_branch if has_branch else WrappedModel
    baseline = wrap(inner, straight_through(compress_jpeg))
    adversarial = attack(baseline, images, labels, eps=eps, method="pgd", steps=40, seed=0)
    evaluation = evaluate_and_confirm(wrap(inner, compress_jpeg), images, labels, eps)
    assert (
        evaluation.robust[eps]
        <= (baseline(adversarial).argmax(1) == labels).sum()
        < evaluation.correct
    )
    assert any("Square" in note for note in evaluation.notes)


def test_model_without_any_surrogate_gradient_is_attacked_by_square(template_case):
    inner, images, labels = template_case
    images, labels = images[::4], labels[::4]
    evaluation = evaluate_and_confirm(torch.no_grad()(inner), images, labels, 0.06)
    assert (
        evaluation.robust[0.06]
        == find_robust_samples(inner, torch.clone, images, labels, 0.06).sum()
    )


def compute_draw_accuracy(model, images, labels):
    return torch.stack([model(images).argmax(1) == labels for _ in range(200)]).float().mean(0)


@pytest.mark.parametrize("step", [resize_and_pad_randomly, lambda x: x + torch.randn_like(x)])
def test_unlucky_draw_is_no_success(template_case, step):
    inner, images, labels = template_case
    model = WrappedModel(inner, step)
    accuracy = compute_draw_accuracy(model, images, labels)
    evaluation = evaluate_batch(model, images, labels, 1e-4)
    assert (
        (accuracy > 0.7).sum()
        <= evaluation.robust[1e-4]
        <= evaluation.correct
        <= (accuracy > 0.3).sum()
    )
    assert any("randomized" in note for note in evaluation.notes)


def test_randomized_model_is_attacked_with_eot_and_judged_on_fresh_draws(template_case):
    inner, images, labels = template_case
    model, eps = WrappedModel(inner, lambda x: x + 0.3 * torch.randn_like(x)), 0.06
    evaluation = evaluate_batch(model, images, labels, eps, keep_samples=True)
    lower, upper = (
        find_robust_samples(inner, torch.clone, images, labels, eps + d).sum()
        for d in (0.015, -0.015)
    )
    assert 0 < lower <= evaluation.robust[eps] <= upper < evaluation.correct
    accuracy = compute_draw_accuracy(model, evaluation.per_sample.adversarial, labels)
    assert (accuracy < 0.7).sum() >= evaluation.fooled[eps]


def test_defense_is_found_in_a_model_that_fails_on_a_single_sample(template_case):
    inner, images, labels = template_case
    model = WrappedModel(
        add_robust_branch(inner, FLAT_STEPS["round"]), after=lambda z: z.squeeze().log_softmax(1)
    )
    result = Attack(model, eps=0.3, method="screen").run(images, labels)
    assert "straight-through" in " ".join(result.notes) and result.success.any()
