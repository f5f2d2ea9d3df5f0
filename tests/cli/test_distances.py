"""`evaluate` without --eps."""

import numpy as np
import pytest
import torch

from . import factories
from .conftest import get_model_spec, load_directory


def compute_exact_distances(model, images):
    """Bisect the L-infinity budget of the optimal attack on a linear model of two classes."""
    images = images.clone().requires_grad_()
    logits = model(images)
    (gradient,) = torch.autograd.grad((logits[:, 0] - logits[:, 1]).abs().sum(), images)
    low, high = torch.zeros(len(images), 1, 1, 1), torch.ones(len(images), 1, 1, 1)
    for _ in range(24):
        eps = (low + high) / 2
        predictions = model((images - eps * gradient.sign()).clamp(0, 1)).argmax(1)
        is_fooled = (predictions != logits.argmax(1)).view_as(eps)
        low, high = torch.where(is_fooled, low, eps), torch.where(is_fooled, eps, high)
    return high.flatten().numpy()


def test_curve_of_a_linear_model_is_exact(run_cli, image_directory):
    model, images = factories.create_binary(), load_directory(image_directory) / 255
    options = ["--model", get_model_spec("create_binary"), "--save-images"]
    run = run_cli("evaluate", image_directory, *options, eps=None)
    expected = compute_exact_distances(model, images)
    assert [float(row["distance"]) for row in run.rows] == pytest.approx(expected, 1e-3, 1e-6)
    assert run.results["median_distance"] == pytest.approx(np.median(expected), 1e-3)
    for budget in run.results["budgets"]:
        assert budget["robust"] == (expected > budget["eps"]).sum()
    for row, image in zip(run.rows, images, strict=True):
        saved = torch.from_numpy(np.load(run.out / row["adversarial_file"]))
        assert (saved.double() - image).abs().max() == pytest.approx(float(row["distance"]))
        assert (
            model(saved[None]).argmax() == int(row["adversarial_prediction"]) != int(row["label"])
        )
    assert 'class="curve"' in run.report and "The model breaks at" in run.report

    diff = run_cli("diff", run.out, run.out, out="diff")
    assert [(each["eps"], each["after"]) for each in diff.results["budgets"]] == [
        (each["eps"], each["accuracy"]) for each in run.results["budgets"]
    ]


def test_method_requires_budgets(run_cli, image_directory):
    run = run_cli("evaluate", image_directory, "--method", "pgd", eps=None)
    assert run.status == 2 and "requires --eps" in run.text
