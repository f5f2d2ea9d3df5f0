"""Input transformations that obstruct gradients."""

import io
import random

import numpy as np
import torch
from PIL import Image
from torch.nn import functional


def compress_jpeg(x):
    """A round trip through Pillow, for one-channel or three-channel images."""
    decoded = []
    for image in (x.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        stream = io.BytesIO()
        Image.fromarray(image.squeeze()).save(stream, "JPEG", quality=90, subsampling=0)
        decoded.append(np.asarray(Image.open(stream)).reshape(image.shape))
    return torch.from_numpy(np.stack(decoded)).permute(0, 3, 1, 2).to(x) / 255


def resize_and_pad_randomly(x):
    size = x.shape[-1]
    small = random.randint(size - size // 7, size)
    left, top = (random.randint(0, size - small) for _ in range(2))
    resized = functional.interpolate(x, small, mode="bilinear")
    return functional.pad(resized, (left, size - small - left, top, size - small - top))


def round_through_view(x):
    levels = x * 8
    levels.view(-1).round_()
    return levels / 8


@torch.no_grad()
def round_without_gradient(x):
    return (x * 8).round() / 8


def round_each_sample(x):
    output = torch.empty_like(x)
    for index, array in enumerate([sample.numpy() for sample in x]):
        output[index] = torch.from_numpy(np.round(array * 8) / 8)
    return output


# The surrogate gradient of each of these is a positive multiple of the identity.
FLAT_STEPS = {
    "round": lambda x: torch.round(x * 8) / 8,
    "decimals": lambda x: torch.round(input=x, decimals=1),
    "floor": lambda x: (x * 8).floor() / 8,
    "ceil_": lambda x: x.mul(8).ceil_().div_(8),
    "trunc": lambda x: torch.ops.aten.trunc.default(x * 8) / 8,
    "view": round_through_view,
    "sign": lambda x: (x - 0.5).sign(),
    "floor_divide": lambda x: x // 0.125 * 0.125,
    "rounding_mode": lambda x: x.div(0.125, rounding_mode="floor") / 8,
    "remainder": lambda x: x - x % 0.125,
    "cast": lambda x: (x * 8).long().float() / 8,
    "bit_mask": lambda x: ((x * 255).to(torch.uint8) & 0xE0) / 255,
    "comparison": lambda x: (x > 0.5).float(),
    "comparison_": lambda x: x.clone().ge_(0.5),
    "where": lambda x: torch.where(x < 0.5, 0.0, 1.0),
    "lookup": lambda x: torch.linspace(0, 1, 9)[torch.bucketize(x, torch.linspace(0, 1, 8))],
}

DETACHED_STEPS = {
    "jpeg": compress_jpeg,
    "detach": torch.detach,
    "data": lambda x: x.data * 1,
    "no_grad": round_without_gradient,
    "numpy": lambda x: torch.from_numpy(np.round(x.numpy() * 8) / 8),
    "list": lambda x: torch.tensor(x.tolist()),
    "each_sample": round_each_sample,
}
