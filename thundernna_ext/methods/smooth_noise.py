"""Random directions for a search on labels: smooth at first, and finer as the queries add up.

A label gives one bit, so n queries can resolve about n dimensions, and an image model's gradient is
weak at the highest frequencies. Filtering each draw would cost a fifth of a small model's pass. A
draw is instead a window, at a random offset, of a long sequence that has been filtered once.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from ..ops.decision import OFFSET_COUNT
from ..ops.random import random_uniform
from .square import get_image_shape

MAX_AREA = 64 * 64  # A larger channel is searched on a grid of about this area, and upsampled.
# Level k passes about FIRST_BANDWIDTH * 2**k frequencies of a channel.
FIRST_BANDWIDTH = 24
# No level passes less than this fraction of a channel's frequencies. At 224x224, a ResNet-18's
# gradient is weak below it, and it gives distances several times smaller than level 0 would.
MIN_BANDWIDTH_FRACTION = 3 / 128
# Each RGB channel is the sum of this many fields, of which it shares all but one with the next.
COLOR_FIELD_COUNT = 4


class SmoothNoise:
    """A window of `size` elements of one of `sequences` has a variance of 1. A feature vector has
    no neighboring elements, so its noise is white."""

    def __init__(self, sample_shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.sample_shape, self.image_shape = sample_shape, get_image_shape(sample_shape)
        is_image = len(sample_shape) > 1
        self.grid_shape = _reduce_shape(*self.image_shape) if is_image else self.image_shape
        self.size = math.prod(self.grid_shape)
        min_bandwidth = min(MIN_BANDWIDTH_FRACTION * math.prod(self.image_shape[1:]), MAX_AREA / 2)
        self.sequences = _create_sequences(self.grid_shape, is_image, min_bandwidth, dtype, device)

    def upsample(self, rows: Tensor) -> Tensor:
        """[N, size] in the shape of the samples. The result may be a view of `rows`."""
        if self.grid_shape != self.image_shape:
            grids = rows.view(-1, *self.grid_shape)
            rows = functional.interpolate(grids, self.image_shape[1:], mode="bilinear")
        return rows.reshape(-1, *self.sample_shape).contiguous()


def _reduce_shape(channels: int, height: int, width: int) -> tuple[int, int, int]:
    if height * width > MAX_AREA:
        height = min(max(round(math.sqrt(MAX_AREA * height / width)), 1), MAX_AREA)
        width = min(width, MAX_AREA // height)
    return channels, height, width


@lru_cache(maxsize=4)
def _create_sequences(
    shape: tuple[int, int, int],
    is_image: bool,
    min_bandwidth: float,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """One sequence for each level. In a window, vertical neighbors are `width` elements apart."""
    channels, height, width = shape
    length = OFFSET_COUNT + (1 << (math.prod(shape) - 1).bit_length())
    sequences = random_uniform(torch.ones(1, dtype=torch.int64, device="cpu"), length).double()
    if is_image:
        area = height * width
        if channels == 3:
            fields = [sequences.roll(index * area) for index in range(COLOR_FIELD_COUNT)]
            sequences = torch.stack(fields).sum(0)
        horizontal = torch.fft.rfftfreq(length, dtype=torch.float64, device="cpu")
        vertical = (horizontal * width + 0.5) % 1 - 0.5
        # The fraction of a channel's frequencies that are lower than this one.
        rank = math.pi * (horizontal**2 + vertical**2) if min(height, width) > 1 else 2 * horizontal
        level_count = (2 * area // FIRST_BANDWIDTH).bit_length() + 1
        bandwidths = FIRST_BANDWIDTH * 2 ** torch.arange(level_count, device="cpu")[:, None]
        gains = (1 + (rank * area / bandwidths.double().clamp_min(min_bandwidth)) ** 4).rsqrt()
        sequences = torch.fft.irfft(torch.fft.rfft(sequences) * gains, length)
    return (sequences / sequences.std(1, keepdim=True)).to(device, dtype).contiguous()
