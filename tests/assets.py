"""Real data and models for the tests and benchmarks."""

import copy
import csv
import functools
import os
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET = {"mean": MEAN, "std": STD}
CNN_A_NORMALIZATION = {
    "mean": tuple(value / 255 for value in (125.3, 123.0, 113.9)),
    "std": tuple(value / 255 for value in (63.0, 62.1, 66.7)),
}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def get_data_directory():
    """Return the directory that THUNDERNNA_DATA names, or None if it is unset."""
    directory = os.environ.get("THUNDERNNA_DATA")
    return Path(directory) if directory else None


@functools.lru_cache(maxsize=2)
def load_photos(count=500):
    """Return images in 0..1, labels and target classes. The tensors are cached: do not mutate."""
    from PIL import Image

    directory = get_data_directory() / "photos"
    with open(directory / "labels.csv") as table:
        rows = list(csv.DictReader(table))[:count]
    pixels = [np.asarray(Image.open(directory / row["file"]).convert("RGB")) for row in rows]
    images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 255
    labels, targets = (torch.tensor([int(row[key]) for row in rows]) for key in ("label", "target"))
    return images, labels, targets


def _load_split(path, split, count):
    with np.load(get_data_directory() / path) as archive:
        images, labels = (torch.from_numpy(archive[f"{axis}_{split}"][:count]) for axis in "xy")
    return images / 255, labels.long()


def load_mnist(count=1000, split="test"):
    images, labels = _load_split("mnist/mnist.npz", split, count)
    return images.reshape(-1, 1, 28, 28), labels


def load_cifar10(split="test", count=None):
    """Return images in 0..1 and labels: split="test" has 1000, split="verified" has 200."""
    return _load_split("cifar10/cifar10.npz", split, count)


def _load_weights(model, path):
    with np.load(get_data_directory() / path) as archive:
        model.load_state_dict({name: torch.from_numpy(array) for name, array in archive.items()})
    return model.eval()


def _create_two_layer_cnn(channel_count, feature_count):
    return nn.Sequential(
        *(nn.Conv2d(channel_count, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(feature_count, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def create_mnist_cnn():
    return _create_two_layer_cnn(1, 1568)


def load_robust_mnist_cnn():
    return _load_weights(create_mnist_cnn(), "mnist/robust_cnn.npz")


def create_trades_cnn():
    layers = OrderedDict(conv1=nn.Conv2d(1, 32, 3), relu1=nn.ReLU())
    layers.update(conv2=nn.Conv2d(32, 32, 3), relu2=nn.ReLU(), pool1=nn.MaxPool2d(2))
    layers.update(conv3=nn.Conv2d(32, 64, 3), relu3=nn.ReLU())
    layers.update(conv4=nn.Conv2d(64, 64, 3), relu4=nn.ReLU(), pool2=nn.MaxPool2d(2))
    layers.update(flatten=nn.Flatten(), fc1=nn.Linear(1024, 200), relu5=nn.ReLU())
    layers.update(fc2=nn.Linear(200, 200), relu6=nn.ReLU(), fc3=nn.Linear(200, 10))
    return nn.Sequential(layers)


def load_trades_cnn():
    """Return the MNIST CNN of TRADES (Zhang et al., 2019), for inputs in 0..1."""
    return _load_weights(create_trades_cnn(), "mnist/trades_cnn.npz")


def create_cnn_a():
    return _create_two_layer_cnn(3, 2048)


def load_cnn_a(name="cnn_a_adv"):
    """Return "cnn_a_adv" or "cnn_a_mix4". Its inputs need CNN_A_NORMALIZATION."""
    return _load_weights(create_cnn_a(), f"cifar10/{name}.npz")


@functools.cache
def _train_plain_mnist_cnn():
    images, labels = load_mnist(None, "train")
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        model = create_mnist_cnn()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        for indices in torch.randperm(len(images)).split(128):
            F.cross_entropy(model(images[indices]), labels[indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


def train_plain_mnist_cnn():
    """Return the MNIST CNN after one seeded epoch without a defense; trained once per process."""
    return copy.deepcopy(_train_plain_mnist_cnn())


class PreActivationBlock(nn.Module):
    def __init__(self, in_channels, out_channels, stride, activation=F.relu):
        super().__init__()
        self.activation = activation
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.shortcut = None
        if stride != 1 or in_channels != out_channels:
            projection = nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection)

    def forward(self, x):
        activated = self.activation(self.bn1(x))
        shortcut = x if self.shortcut is None else self.shortcut(activated)
        return self.conv2(self.activation(self.bn2(self.conv1(activated)))) + shortcut


class ActivatedShortcutBlock(PreActivationBlock):
    """A block whose identity shortcut also starts after the first activation."""

    def __init__(self, in_channels, out_channels, stride):
        super().__init__(in_channels, out_channels, stride)
        if self.shortcut is None:
            self.shortcut = nn.Identity()


class ClampedNormalization(nn.Module):
    """Clamps to 0..1 and normalizes. The buffers are named as in the checkpoint."""

    def __init__(self):
        super().__init__()
        self.register_buffer("new_mean", torch.zeros(3, 1, 1))
        self.register_buffer("new_std", torch.ones(3, 1, 1))

    def forward(self, x):
        return (x.clamp(0, 1) - self.new_mean) / self.new_std


def _create_resnet18(stem, block_type):
    layers = OrderedDict(stem)
    stages = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
    for index, (in_channels, out_channels, stride) in enumerate(stages, start=1):
        layers[f"layer{index}"] = nn.Sequential(
            block_type(in_channels, out_channels, stride),
            block_type(out_channels, out_channels, 1),
        )
    layers.update(pool=nn.AvgPool2d(4), flatten=nn.Flatten(), linear=nn.Linear(512, 10))
    return nn.Sequential(layers)


def create_preact18():
    """Return a pre-activation ResNet-18 for 32x32 images, without a final batch norm."""
    return _create_resnet18({"conv1": nn.Conv2d(3, 64, 3, 1, 1, bias=False)}, PreActivationBlock)


def load_robust_preact18():
    """Return the adversarially trained CIFAR-10 ResNet-18 in float32, for inputs in 0..1."""
    return _load_weights(create_preact18(), "cifar10/robust_preact18.npz")


def load_manifold_resnet18():
    """Return the CIFAR-10 defense of Jin and Rinard (2020) in float32, for inputs in 0..1.

    PGD overestimates its robust accuracy at 8/255 by about 70 points.
    """
    stem = {"normalize": ClampedNormalization(), "conv1": nn.Conv2d(3, 64, 3, 1, 1, bias=False)}
    stem |= {"bn1": nn.BatchNorm2d(64), "relu": nn.ReLU()}
    model = _create_resnet18(stem, ActivatedShortcutBlock)
    return _load_weights(model, "cifar10/manifold_resnet18.npz")


class ReversedMargin(nn.Module):
    """Post-processes the logits of `model` so that the margin rises toward the decision boundary.

    The gap `g` between the two largest logits becomes `1 + 3 exp(-g)`; the prediction is unchanged.
    """

    def __init__(self, model):
        super().__init__()
        self.model, self.training = model, getattr(model, "training", False)

    def forward(self, x):
        logits = self.model(x)
        values, indices = logits.topk(2, dim=1)
        gap = values[:, :1] - values[:, 1:]
        return logits.scatter_add(1, indices[:, :1], 1 + 3 * torch.exp(-gap) - gap)


def load_pretrained(name):
    """Return a timm model from THUNDERNNA_DATA/weights/NAME.pt if it exists, else from the hub."""
    import timm

    directory = get_data_directory()
    if directory and (checkpoint := directory / "weights" / f"{name}.pt").exists():
        return timm.create_model(name, checkpoint_path=str(checkpoint)).eval()
    return timm.create_model(name, pretrained=True).eval()


def load_resnet18():
    return load_pretrained("resnet18.tv_in1k")


def create_small_cnn(classes=10, channels=3):
    """Return a seeded network with batch norm, for inputs of any size."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(channels, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, classes)),
        )
        with torch.no_grad():
            for _ in range(40):
                model(torch.rand(16, channels, 16, 16))
    return model.eval()
