"""Accuracy under attack on real data, against a plain FGSM and against the peers' results."""

import pytest
import torch
from torch.nn import functional as F

from bench.peers import PeerModel
from tests import assets
from thundernna_ext import Attack

PHOTO_COUNT = 36


def measure_accuracy(model, images, labels, **options):
    return 100 * (1 - Attack(model, seed=0, **options).run(images, labels).success.double().mean())


@pytest.fixture(scope="module")
def photo_case(data_dir, device):
    images, labels, _ = assets.load_photos(PHOTO_COUNT)
    return assets.load_resnet18().to(device), images.to(device), labels.to(device)


def test_one_step_on_photos_matches_fgsm(photo_case):
    model, images, labels = photo_case
    eps = torch.tensor([0.25, 1, 4], device=images.device).repeat(PHOTO_COUNT // 3) / 255
    result = Attack(model, **assets.IMAGENET).run(images, labels, eps=eps)

    normalized, fooled = PeerModel(model, **assets.IMAGENET), []
    for x, y, budget in zip(images.split(3), labels.split(3), eps.split(3), strict=True):
        x = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(normalized(x), y), x)
        adversarial = (x.detach() + budget.view(-1, 1, 1, 1) * grad.sign()).clamp(0, 1)
        fooled.append(normalized.compute_logits(adversarial).argmax(1) != y)
    expected = torch.cat(fooled)
    assert 0.7 * PHOTO_COUNT < expected.sum() < PHOTO_COUNT
    assert (expected & ~result.success).sum() <= 1


def test_early_stop_on_photos(photo_case):
    model, images, labels = photo_case
    attack = Attack(model, eps=1 / 255, steps=10, early_stop=True, **assets.IMAGENET)
    result = attack.run(images[:20], labels[:20])
    assert result.success.all() and result.gradient_passes.double().mean() <= 1.2


def test_pgd_on_digits(robust_cnn, digits, device):
    options = {"method": "pgd", "steps": 40, "step_size": 0.01, "random_start": False}
    accuracy = measure_accuracy(robust_cnn.to(device), *digits, eps=0.3, **options)
    assert accuracy == pytest.approx(89.7, abs=0.5)


def test_apgd_on_digits(robust_cnn, digits, device):
    assert measure_accuracy(robust_cnn.to(device), *digits, eps=0.3, method="apgd") <= 85.0
