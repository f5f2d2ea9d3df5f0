"""The budget of uint8 images under `eps_scale`."""

import pytest
import torch

from tests import toys
from thundernna_ext import Attack

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}


def run_attack(scale, eps, **options):
    levels = torch.randint(64, 192, (4, 3, 4, 4), generator=torch.Generator().manual_seed(0))
    scale = torch.as_tensor(scale, dtype=torch.float64).view(-1, 1, 1)
    attack = Attack(toys.create_linear_model(48), eps=eps, eps_scale=scale, seed=0, **options)
    result = attack.run(levels.byte())
    return result, result.adversarial.double() - levels, scale


@pytest.mark.parametrize("method", ["fgsm", "apgd", "square", "fab"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 8 / 255), ("l2", 0.2), ("l1", 1.0)])
def test_scaled_budget_is_exact(norm, eps, method):
    scale = [1 - 6e-6, 0.5 - 1e-9, 0.75 - 1e-7]
    result, delta, scale = run_attack(scale, eps, norm=norm, method=method, steps=5)
    distance = (delta / scale).flatten(1).norm(ORDERS[norm], dim=1) / 255
    assert (distance <= eps).all() and (result.distance <= eps).all()


def test_each_feature_moves_by_the_most_whole_levels_that_fit():
    _, delta, _ = run_attack([1 - 6e-6, 0.5, 0.3], 8 / 255, method="fgsm")
    assert delta.abs().amax((0, 2, 3)).tolist() == [7, 4, 2]
