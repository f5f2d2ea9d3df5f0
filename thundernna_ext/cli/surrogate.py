"""Gives a `--surrogate` its own preprocessing, starting from the attacked model's inputs."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from .inputs.classifier import Classifier


class SurrogateNetwork(nn.Module):
    def __init__(self, surrogate: Classifier, target: Classifier) -> None:
        super().__init__()
        self.network, self.size, self.channel_count = (
            surrogate.network,
            surrogate.size,
            surrogate.channel_count,
        )
        self.own, self.target = (
            (each.mean or [0.0], each.std or [1.0]) for each in (surrogate, target)
        )

    def forward(self, x: Tensor) -> Any:
        target_mean, target_std, mean, std = (
            x.new_tensor(values)[:, None, None] for values in (*self.target, *self.own)
        )
        pixels = x * target_std + target_mean
        if self.size and self.size != pixels.shape[2:]:
            pixels = functional.interpolate(pixels, self.size, mode="bilinear", antialias=True)
        if self.channel_count != pixels.shape[1]:
            pixels = pixels.mean(1, keepdim=True).expand(-1, self.channel_count or -1, -1, -1)
        return self.network((pixels - mean) / std)
