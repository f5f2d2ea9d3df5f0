"""Modules that mask gradients.

Piecewise constant ones are written with `sign`, whose gradient is zero. A comparison or `argmax`
would detach the output, and pyautoattack raises an error on such a model.
"""

import torch
from torch import nn


class KWinnersTakeAll(nn.Module):
    """Zeroes all but the largest `fraction` of each sample's activations (Xiao et al., 2020)."""

    def __init__(self, fraction):
        super().__init__()
        self.fraction = fraction

    def extra_repr(self):
        return f"fraction={self.fraction}"

    def forward(self, x):
        values = x.flatten(1)
        winners = values.detach().topk(round(self.fraction * values.shape[1]), sorted=False).values
        return (values * (values >= winners.amin(1, keepdim=True))).view_as(x)


class SteepTanh(nn.Module):
    """Approaches the sign function as `slope` grows, so that most units have no gradient."""

    def __init__(self, slope=1.0):
        super().__init__()
        self.register_buffer("slope", torch.tensor(slope))

    def forward(self, x):
        return torch.tanh(self.slope * x)


class ThermometerEncoding(nn.Module):
    """Encodes one channel as `threshold_count` binary channels (Buckman et al., 2018)."""

    def __init__(self, threshold_count):
        super().__init__()
        thresholds = (torch.arange(threshold_count) + 0.5) / threshold_count
        self.register_buffer("thresholds", thresholds.view(-1, 1, 1))

    def forward(self, x):
        return (x - self.thresholds).sign().relu()


class HighFrequencyTerm(nn.Module):
    """Adds a sine that changes values by `amplitude` and slopes by `amplitude * frequency`."""

    def __init__(self, amplitude, frequency):
        super().__init__()
        self.amplitude, self.frequency = amplitude, frequency

    def extra_repr(self):
        return f"amplitude={self.amplitude}, frequency={self.frequency}"

    def forward(self, x):
        return x + self.amplitude * torch.sin(self.frequency * x)


class MajorityVote(nn.Module):
    """Returns the number of `members` that predict each class."""

    def __init__(self, members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x):
        logits = torch.stack([member(x) for member in self.members])
        return (1 + (logits - logits.amax(2, keepdim=True)).sign()).sum(0)
