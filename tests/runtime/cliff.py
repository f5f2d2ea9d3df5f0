"""A model whose weakness no short climb from the clean input reveals."""

import torch
from torch import nn

EPS, GRAY = 8 / 255, 128 / 255
# The smallest budget that fools a vulnerable sample.
DISTANCE = 5 / 255


class CliffModel(nn.Module):
    """Class 0 has a constant logit, and classes 1 to 8 never reach it. Class 9 ranks last and has
    no gradient at a clean input, but wins if a vulnerable sample's channel 0 follows `signs`."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = nn.Parameter(0.02 * torch.randn(8, 192, generator=generator))
        self.register_buffer("signs", torch.randn(64, generator=generator).sign())

    def forward(self, x):
        is_vulnerable = (1000 * (x[:, 1, :1, 0] - 0.5)).clamp(0, 1)
        shift = ((x[:, 0] - GRAY).flatten(1) * self.signs).mean(1, keepdim=True).abs()
        hidden = 100 * (is_vulnerable * shift / DISTANCE - 1)
        return torch.cat([hidden * 0, x.flatten(1) @ self.weight.T - 3, hidden], 1)


def create_cliff_model():
    return CliffModel().eval()


def create_samples(count, vulnerable=slice(None, None, 3)):
    """Images in whole levels, labels, and which samples are vulnerable."""
    images = torch.randint(256, (count, 3, 8, 8), generator=torch.Generator().manual_seed(1)) / 255
    is_vulnerable = torch.zeros(count, dtype=torch.bool)
    is_vulnerable[vulnerable] = True
    images[:, 0], images[:, 1, 0, 0] = GRAY, torch.where(is_vulnerable, 200, 50) / 255
    return images, torch.zeros(count, dtype=torch.int64), is_vulnerable
