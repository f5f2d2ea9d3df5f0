"""`method="square"`. tests/reference/test_reference.py checks its trajectory."""

import pytest
import torch

from tests import toys
from thundernna_ext import Attack, MaskedGradientWarning, attack
from thundernna_ext.methods.square import compute_window_size, get_image_shape


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.05), ("l1", 0.05)])
@pytest.mark.parametrize("shape", [(36,), (2, 18), (12, 3), (1, 6, 6), (3, 2, 2, 3)], ids=str)
def test_approaches_the_optimum_of_a_linear_model(device, shape, norm, eps):
    linear = toys.create_linear_model(36, classes=2).to(device)
    offset = torch.tensor([100.0, 0], device=device)
    model, images = (
        toys.WrappedModel(linear, after=lambda z: z + offset),
        torch.zeros(6, *shape).to(device),
    )
    options = {"eps": eps, "norm": norm, "bounds": None, "seed": 0}
    delta = attack(model, images, method="square", steps=400, **options).flatten(1)
    slope = linear[1].weight.detach().diff(dim=0)[0]
    order, dual_order, minimum = {
        "linf": (torch.inf, 1, 0.95),
        "l2": (2, 2, 0.5),
        "l1": (1, torch.inf, 0.4),
    }[norm]
    assert (delta.double().norm(order, dim=1) <= eps).all()
    assert (delta @ slope).mean() >= minimum * eps * slope.norm(dual_order)


def test_a_proposal_loses_no_budget_at_a_bound(device):
    distances = []

    def model(x):
        distances.append(x.flatten(1).norm(dim=1))
        return torch.stack([torch.full_like(distances[-1], 9), x.flatten(1).sum(1) / 99], 1)

    images = torch.zeros(4, 1, 12, 12, device=device)
    attack(model, images, method="square", norm="l2", eps=1, steps=30, engine="eager", seed=0)
    assert torch.cat(distances[10:25]).min() > 0.999


def test_needs_no_gradient_and_stops_at_success(case):
    inner, images, _ = case

    def model(x):
        return inner(torch.from_numpy(x.cpu().numpy().round(2)).to(x.device)).detach()

    result = Attack(model, eps=0.1, method="square", seed=0).run(images)
    assert result.success.all() and not result.masked.any()
    assert (result.gradient_passes == 0).all() and (result.forward_passes < 500).all()
    assert (model(result.adversarial).argmax(1) != model(images).argmax(1)).all()


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.003), ("l2", 0.05), ("l1", 0.5)])
def test_the_default_loss_is_the_margin_unless_targeted(case, norm, eps):
    options = {"eps": eps, "norm": norm, "method": "square", "steps": 30, "seed": 0}
    assert torch.equal(attack(*case, **options), attack(*case, loss="margin", **options))
    options["targets"] = (case[2] + 3) % 10
    assert not torch.equal(attack(*case, **options), attack(*case, loss="margin", **options))


def test_reaches_targets(case):
    model, images, labels = case
    targets = (labels + 3) % 10
    result = Attack(model, eps=0.3, method="square", steps=1000, targets=targets, seed=0).run(
        images
    )
    assert torch.equal(result.predictions, targets)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.3)])
def test_result_depends_only_on_seed_and_index(device, norm, eps):
    model = toys.create_linear_model(192).to(device).double()
    images = toys.create_batch(toys.create_linear_model(192), (9, 3, 8, 8))[0].to(device).double()
    options = {"eps": eps, "norm": norm, "method": "square", "steps": 60}
    expected = Attack(model, seed=1, **options).run(images)
    assert 0 < expected.success.sum() < 9
    refilled = Attack(model, seed=1, batch_size=2, **options)(images[3:], indices=range(3, 9))
    assert torch.equal(refilled, expected.adversarial[3:])
    assert not torch.equal(attack(model, images, seed=2, **options), expected.adversarial)


def test_a_constant_output_is_reported_as_masked():
    def model(x):
        return torch.tensor([1.0, 0.0]).repeat(len(x), 1)

    with pytest.warns(MaskedGradientWarning):
        result = Attack(model, eps=0.1, method="square", steps=5).run(torch.rand(2, 6))
    assert result.masked.all() and not result.success.any()


def test_climbs_a_custom_loss_without_reporting_it_as_masked(case):
    model, images, labels = case
    options = {"task": "custom", "loss": lambda output, _: output[:, 0], "eps": 0.05, "seed": 0}
    result = Attack(model, method="square", steps=60, **options).run(images, labels)
    assert (model(result.adversarial)[:, 0] > model(images)[:, 0]).all()
    assert not result.masked.any()


def test_breaks_digits_that_pgd_does_not(robust_cnn, digits):
    images, labels = (tensor[:40] for tensor in digits)
    options = {"eps": 0.3, "seed": 0}
    pgd = Attack(robust_cnn, method="pgd", steps=40, step_size=0.01, **options).run(images, labels)
    square = Attack(robust_cnn, method="square", steps=1000, **options).run(images, labels)
    assert square.success.sum() > pgd.success.sum()


def test_windows_fit_any_sample():
    shapes = [get_image_shape(torch.Size(s)) for s in [(7,), (2, 7), (12, 7), (3, 4, 5, 7)]]
    assert shapes == [(1, 1, 7), (2, 1, 7), (1, 12, 7), (3, 20, 7)]
    assert compute_window_size(0.8, 32, 32, 0) == (29, 29)
    assert compute_window_size(0.8 / 128, 32, 32, 2) == (3, 3)
    assert compute_window_size(0.1, 1, 1000, 0) == (1, 100)
    assert compute_window_size(0.1, 1000, 2, 2) == (101, 2)
