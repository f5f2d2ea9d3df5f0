"""The cascade on real models, against proven bounds and AutoAttack's figure."""

import numpy as np
import pytest
import torch

from tests import assets
from thundernna_ext import Attack, evaluate
from thundernna_ext.runtime.audit import SAMPLE_COUNT, draw_survivors
from thundernna_ext.runtime.suites import Cascade


@pytest.mark.parametrize(
    ("name", "low", "high"), [("cnn_a_adv", 48.5, 50), ("cnn_a_mix4", 56.5, 57.5)]
)
def test_the_cascade_lands_inside_the_proven_interval(data_dir, device, name, low, high):
    model, (images, labels) = assets.load_cnn_a(name).to(device), assets.load_cifar10("verified")
    options = {"eps": 2 / 255, "method": "cascade", "seed": 0, **assets.CNN_A_NORMALIZATION}
    result = Attack(model, **options).run(images, labels)
    assert low <= (~result.success).sum() / 2 <= high
    survivors = (~result.success).nonzero().flatten().numpy()
    unaudited = np.setdiff1d(survivors, draw_survivors(survivors, 0, SAMPLE_COUNT))
    assert (result.gradient_passes + result.forward_passes)[unaudited].double().mean() <= 400


def test_a_survivor_costs_at_most_400_passes_with_the_audit(data_dir, device):
    model, loader = assets.load_cnn_a().to(device), [assets.load_cifar10()]
    result = evaluate(model, loader, budgets=[2 / 255], **assets.CNN_A_NORMALIZATION)
    assert result.gradient_passes + result.forward_passes <= 400 * result.robust[2 / 255]


def test_the_cascade_leaves_no_more_digits_than_autoattack(robust_cnn, device):
    images, labels = assets.load_mnist(200)
    result = Attack(robust_cnn.to(device), eps=0.3, method="cascade", seed=0).run(images, labels)
    assert (~result.success).sum() / 2 <= 80.5


def test_a_low_gain_of_the_first_square_run_is_measured_again(data_dir, monkeypatch):
    """AutoAttack's Square fools these digits, and the first 100 queries gain little on them."""
    monkeypatch.setattr(Cascade, "is_audited", False)
    indices = torch.tensor([239, 765, 792])
    images, labels = (each[indices] for each in assets.load_mnist(800))
    attack = Attack(assets.load_trades_cnn(), method="cascade", eps=0.3, seed=0)
    assert attack.run(images, labels, indices=indices).success.all()
