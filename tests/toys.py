"""Small models and batches with known behavior."""

import pytest
import torch
from torch import nn

from thundernna_ext.methods import METHODS

# The methods that climb the loss's own gradient, and so fool a toy model within a few steps.
GRADIENT_METHODS = [
    "thundernna",
    "fgsm",
    "pgd",
    "cosine_pgd",
    "second_order",
    "apgd",
    "apgd_targeted",
]
each_method = pytest.mark.parametrize("method", GRADIENT_METHODS)


def create_short_options(method, **options):
    """Options for a short, repeatable run of any method."""
    steps = 1 if METHODS[method].default_steps == 1 else 6
    return {"method": method, "steps": steps, "seed": 0, **options}


def create_batch(model, shape=(8, 3, 16, 16), device="cpu"):
    """Whole-level images, some pixels on the bounds, with the model's predictions as labels."""
    levels = torch.randint(-8, 264, shape, generator=torch.Generator().manual_seed(1))
    images = (levels.clamp(0, 255) / 255).to(device)
    with torch.no_grad():
        return images, model(images).argmax(1)


def create_linear_model(features, classes=10):
    model = nn.Sequential(nn.Flatten(), nn.Linear(features, classes, bias=False))
    weight = torch.randn(classes, features, generator=torch.Generator().manual_seed(2))
    model[1].weight.data = weight - weight.mean(1, keepdim=True)
    return model.eval()


class WrappedModel(nn.Module):
    """`after(model(before(x)))`."""

    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def compute_accuracy(model, images, labels):
    with torch.no_grad():
        return (model(images).argmax(1) == labels).float().mean().item()


def compute_distance(adversarial, images, norm="linf"):
    gap = (adversarial.double() - images.double()).flatten(1)
    return gap.norm(dim=1) if norm == "l2" else gap.abs().amax(1)
