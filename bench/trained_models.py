"""MNIST models trained with `adversarial_loss`. No threshold of the cascade was chosen on them."""

import functools

import torch
from torch import nn

from tests import assets
from thundernna_ext import adversarial_loss
from thundernna_ext.core.threat_models import THREAT_MODELS

SAMPLE_COUNT, BATCH_SIZE, EPOCH_COUNT = 30_000, 100, 3


def create_perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 10))


def create_pooling_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 16, 5), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


@functools.cache
def train_model(create_model, eps, steps, norm="linf"):
    """The budget rises from zero over the first epoch."""
    torch.manual_seed(0)
    model, device = create_model(), torch.get_default_device()
    images, labels = (tensor.to(device) for tensor in assets.load_mnist(SAMPLE_COUNT, "train"))
    batches = list(zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for step, batch in enumerate(batches * EPOCH_COUNT):
        optimizer.zero_grad()
        budget = eps * min((step + 1) / len(batches), 1)
        budget = round(budget) if THREAT_MODELS[norm].is_discrete else budget
        options = {"eps": budget, "norm": norm, "steps": steps, "random_start": True}
        adversarial_loss(model, *batch, **options).backward()
        optimizer.step()
    return model.eval()
