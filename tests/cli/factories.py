"""Small models for `--model factories.py:NAME`."""

import os
import signal

import torch
from torch import nn


def create_linear(class_count=12, channel_count=3, seed=0):
    """A linear classifier of images of any size."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(class_count, channel_count * 16, generator=generator)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(*weight.shape[::-1]))
    model[2].load_state_dict({"weight": weight, "bias": -weight.sum(1) / 2})
    return model


def create_retrained():
    """`create_linear` with perturbed weights."""
    model, other = create_linear(), create_linear(seed=1)
    for parameter, noise in zip(model.parameters(), other.parameters(), strict=True):
        parameter.data += 0.6 * noise.data
    return model


def create_binary():
    return create_linear(class_count=2)


def create_gray():
    return create_linear(channel_count=1)


def create_fixed_size():
    """Accepts 4x4 images only."""
    return create_linear()[1:]


def create_killable():
    """Like `create_linear`, but with KILL_ON_WHITE set, a white image kills the process."""
    model = create_linear()

    def forward(images):
        if os.environ.get("KILL_ON_WHITE") and (images.flatten(1) == 1).all(1).any():
            os.kill(os.getpid(), signal.SIGKILL)
        return model(images)

    return forward


def create_constant():
    return nn.Sequential(nn.Hardtanh(2, 3), create_linear())


def create_centering():
    model = create_linear()
    return lambda images: model(images - images.mean(0) + 0.5)


def create_probability():
    return nn.Sequential(create_linear(class_count=1), nn.Sigmoid())


def create_indices():
    model = create_linear()
    return lambda images: model(images).argmax(1)


def create_exported():
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    example = (torch.rand(4, 3, 8, 8),)
    return torch.export.export(create_linear().eval(), example, dynamic_shapes=shapes).module()


def create_tuple():
    return create_linear(), "transform"


def raise_key_error():
    raise KeyError("state_dict")
