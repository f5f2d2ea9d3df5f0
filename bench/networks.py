"""Architectures that no installed library provides."""

from torch import nn

from tests.assets import PreActivationBlock


def create_wide_resnet(depth=28, width=10, activation=nn.SiLU):
    """Return a pre-activation WideResNet for 32x32 images."""
    layers, in_channels = [nn.Conv2d(3, 16, 3, padding=1, bias=False)], 16
    for out_channels, stride in [(16 * width, 1), (32 * width, 2), (64 * width, 2)]:
        for index in range((depth - 4) // 6):
            block_stride = stride if index == 0 else 1
            layers.append(PreActivationBlock(in_channels, out_channels, block_stride, activation()))
            in_channels = out_channels
    layers += [nn.BatchNorm2d(in_channels), activation(), nn.AvgPool2d(8), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(in_channels, 10))


def create_signal_network():
    layers = []
    for in_channels, out_channels, size, stride in [
        (1, 32, 80, 4),
        (32, 64, 3, 1),
        (64, 128, 3, 1),
    ]:
        layers.append(nn.Conv1d(in_channels, out_channels, size, stride))
        layers += [nn.BatchNorm1d(out_channels), nn.ReLU(), nn.MaxPool1d(4)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10))


def create_perceptron():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
