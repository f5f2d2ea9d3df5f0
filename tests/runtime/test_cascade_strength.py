"""The cascade on real models, against proven bounds and AutoAttack's figure."""

import pytest

from tests import assets
from thundernna_ext import Attack


@pytest.mark.parametrize(
    ("name", "low", "high"), [("cnn_a_adv", 48.5, 50), ("cnn_a_mix4", 56.5, 57.5)]
)
def test_the_cascade_lands_inside_the_proven_interval(data_dir, device, name, low, high):
    model, (images, labels) = assets.load_cnn_a(name).to(device), assets.load_cifar10("verified")
    options = {"eps": 2 / 255, "method": "cascade", "seed": 0, **assets.CNN_A_NORMALIZATION}
    result = Attack(model, **options).run(images, labels)
    assert low <= (~result.success).sum() / 2 <= high
    assert (result.gradient_passes + result.forward_passes)[~result.success].double().mean() <= 400


def test_the_cascade_leaves_no_more_digits_than_autoattack(robust_cnn, device):
    images, labels = assets.load_mnist(200)
    result = Attack(robust_cnn.to(device), eps=0.3, method="cascade", seed=0).run(images, labels)
    assert (~result.success).sum() / 2 <= 80.5
