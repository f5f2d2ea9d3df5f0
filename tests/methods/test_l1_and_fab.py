"""The gradient methods under L1, and FAB in every norm."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests import assets
from thundernna_ext import Attack, attack, ops, reference

ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}
BUDGETS = {"linf": 0.05, "l2": 0.3, "l1": 1.0}
L1_METHODS = ["thundernna", "fgsm", "pgd", "cosine_pgd", "second_order", "apgd", "apgd_targeted"]


def create_case(device="cpu", dtype=torch.float32, hidden_count=32):
    """A small smooth network, whole-level inputs that touch the bounds, and their predictions."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = nn.Flatten(), nn.Linear(48, hidden_count), nn.Tanh(), nn.Linear(hidden_count, 4)
        model, levels = nn.Sequential(*layers), torch.randint(-20, 276, (12, 3, 4, 4))
    model = model.to(device, dtype).requires_grad_(False)
    model[1].weight.mul_(4)
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    x = levels.clamp(0, 255).to(device, dtype) / 255
    return model, x, model(x).argmax(1)


def compute_distance(adversarial, images, norm):
    distance = (adversarial.double() - images.double()).flatten(1).norm(ORDERS[norm], dim=1)
    return distance / 255 if images.dtype == torch.uint8 else distance


@settings(max_examples=40)
@given(
    method_and_norm=st.sampled_from(
        [(method, "l1") for method in L1_METHODS] + [("fab", norm) for norm in ORDERS]
    ),
    dtype=st.sampled_from([torch.float32, torch.uint8, torch.float16]),
    steps=st.sampled_from([1, 3, 11]),
    early_stop=st.booleans(),
    has_mask=st.booleans(),
)
def test_budget_bounds_and_mask_hold(device, method_and_norm, dtype, steps, early_stop, has_mask):
    (method, norm), (model, x, labels) = method_and_norm, create_case(device)
    images = (x * 255).round().to(dtype) if dtype == torch.uint8 else x.to(dtype)
    eps = BUDGETS[norm] * torch.linspace(0.2, 2, len(x), dtype=torch.float64, device=device)
    mask = (torch.arange(4, device=device) > 0) | (not has_mask)
    options = {"steps": steps, "early_stop": early_stop, "mask": mask if has_mask else None}
    adversarial = attack(
        model, images, labels, eps=eps, method=method, norm=norm, seed=0, **options
    )
    assert (compute_distance(adversarial, images, norm) <= eps).all()
    assert adversarial.min() >= 0 and adversarial.max() <= (255 if dtype == torch.uint8 else 1)
    assert torch.equal(adversarial[..., ~mask], images[..., ~mask])


@pytest.mark.parametrize(
    ("method", "norm"),
    [(method, "l1") for method in L1_METHODS] + [("fab", norm) for norm in ORDERS],
)
@pytest.mark.parametrize(
    "options", [{"steps": 12}, {"steps": 4, "restarts": 2, "mask": torch.arange(4) > 0}]
)
def test_attack_equals_the_reference(device, method, norm, options):
    model, x, labels = create_case(device, torch.float64)
    options = {"eps": BUDGETS[norm], "method": method, "norm": norm, "seed": 0, **options}
    if method == "second_order":  # Once it has converged, rounding decides whether a step is kept.
        options["steps"] = 3
    result = Attack(model, engine="eager", **options).run(x, labels)
    assert result.success.any() and not result.success.all()
    expected = reference.attack(model, x, labels, **options)
    torch.testing.assert_close(result.adversarial, expected, rtol=0, atol=1e-8)


@settings(max_examples=25)
@given(seed=st.integers(0, 1000), dtype=st.sampled_from([torch.float16, torch.float32]))
def test_l1_step_equals_the_reference(device, seed, dtype):
    generator = torch.Generator().manual_seed(seed)
    x, origin = torch.rand(2, 3, 2, 20, generator=generator).to(device, dtype)
    grad = torch.randn(x.shape, generator=generator).to(device)
    options = {"eps": torch.tensor([0, 1.5, 30], device=device), "step_size": 2.0, "norm": "l1"}
    actual, expected = (module.step(x, grad, origin, **options) for module in (ops, reference))
    torch.testing.assert_close(actual, expected, rtol=0, atol=4 * torch.finfo(dtype).eps)
    for result in (actual, expected):
        assert (compute_distance(result, origin, "l1") <= options["eps"]).all()


def test_fab_stops_at_the_first_success_within_the_budget():
    model, x, labels = create_case()
    result = Attack(model, eps=0.3, method="fab").run(x, labels)
    assert result.success.all() and result.gradient_passes.max() < 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "dlr"}, "has its own loss"),
        ({"step_size": 0.1}, "leave out step_size"),
        ({"targets": [0] * 12}, "picks its own targets"),
        ({"is_adversarial": lambda z, y: z.amax(1) > 4}, "cannot aim at is_adversarial"),
    ],
)
def test_fab_rejects_contradictory_options(options, message):
    model, x, labels = create_case()
    with pytest.raises(ValueError, match=message):
        attack(model, x, labels, eps=0.1, method="fab", **options)


def test_l1_cascade_is_as_strong_as_autoattack(data_dir, device):
    """pyautoattack's standard suite leaves 49 of these 200 images, on 532 gradients each."""
    model, (x, labels) = assets.load_cnn_a().to(device), assets.load_cifar10("verified")
    options = {"eps": 6, "norm": "l1", "method": "cascade", "seed": 0, **assets.CNN_A_NORMALIZATION}
    result = Attack(model, **options).run(x.to(device), labels)
    assert (~result.success).sum() <= 49 and result.distance.max() <= 6
    assert result.gradient_passes.float().mean() < 150
