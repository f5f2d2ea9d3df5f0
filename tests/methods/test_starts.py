"""The random starts of APGD and FAB are the published ones."""

import pytest
import torch

from thundernna_ext import MaskedGradientWarning, attack

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}


def find_starts(**options):
    """The first perturbations [4, 2000] that a constant model receives."""
    images, inputs = torch.zeros(4, 2000), []

    def model(x):
        if len(x) == len(images) and x.any():
            inputs.append(x.detach().clone())
        return torch.arange(4.0) + 0 * x[:, :4]

    with pytest.warns(MaskedGradientWarning):
        attack(model, images, [3] * 4, steps=2, seed=0, bounds=None, engine="eager", **options)
    return inputs[0]


def compute_kurtosis(values):
    standardized = values / values.std(1, keepdim=True)
    return standardized.pow(4).mean().item()


@pytest.mark.parametrize(
    ("method", "norm", "radius"),
    [("apgd", "linf", 1), ("apgd", "l2", 1), *(("fab", norm, 0.5) for norm in ORDERS)],
)
def test_the_start_is_noise_on_a_sphere(method, norm, radius):
    starts = find_starts(method=method, norm=norm, eps=1, random_start=True)
    assert starts.norm(ORDERS[norm], dim=1).tolist() == pytest.approx([radius] * 4, rel=1e-5)
    # Uniform noise has a kurtosis of 1.8, Gaussian noise of 3, and Laplace noise of 6.
    assert compute_kurtosis(starts) == pytest.approx(1.8 if norm == "linf" else 3, abs=0.2)


def test_apgd_l1_starts_from_standard_normal_noise():
    starts = find_starts(method="apgd", norm="l1", eps=1e4)  # The projection changes nothing.
    assert starts.std().item() == pytest.approx(1, abs=0.03)
    assert compute_kurtosis(starts) == pytest.approx(3, abs=0.2)
