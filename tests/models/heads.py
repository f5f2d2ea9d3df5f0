"""Ways to compute probabilities from logits."""

import math

import torch
from torch import nn
from torch.nn import functional

from tests.toys import WrappedModel


def pair(z):
    return torch.cat([-z / 2, z / 2], 1)


def compute_manual_softmax(z):
    powers = (z - z.amax(1, keepdim=True).detach()).exp()
    return powers / powers.sum(1, keepdim=True)


def accumulate_in_place(z):
    total = z.clone().sigmoid_().clone()
    total += torch.sigmoid(3 * z)
    total /= 2
    return total


# Each maps z [N, 1] to a value that exceeds 0.5 exactly where z > 0.
BINARY_HEADS = {
    "sigmoid": torch.sigmoid,
    "mean": lambda z: (z.sigmoid() + (2 * z).sigmoid()) / 2,
    "weighted": lambda z: 0.3 * z.sigmoid() + 0.7 * torch.special.expit(2 * z),
    "stacked": lambda z: torch.stack([z.sigmoid(), (2 * z).sigmoid()]).mean(0),
    "tensor_weights": lambda z: (torch.cat([z, 2 * z], 1).sigmoid() * z.new_full((2,), 0.5)).sum(1),
    "in_place": accumulate_in_place,
    "reciprocal": lambda z: 1 / (1 + torch.exp(-z)),
    "power": lambda z: (1 + (-z).exp()) ** -1,
    "ratio": lambda z: z.clamp_max(80).exp() / (1 + z.clamp_max(80).exp()),
    "column": lambda z: pair(z).softmax(1)[:, 1],
    "complement": lambda z: 1 - functional.softmax(pair(z), dim=-1)[:, :1],
    "exp_log_softmax": lambda z: pair(z).log_softmax(1)[:, 1].exp(),
    "manual_softmax": lambda z: compute_manual_softmax(pair(z))[:, 1],
    "clamp": lambda z: (z + 0.5).clamp(0, 1),
    "nested_clamp": lambda z: (z + 0.5).relu().clamp(max=1),
    "clamped_sigmoid": lambda z: z.sigmoid().clip(1e-7, 1 - 1e-7),
    "smoothed": lambda z: 0.05 + 0.9 * z.sigmoid(),
    "hardsigmoid": functional.hardsigmoid,
    "relu6": lambda z: functional.relu6(z + 3) / 6,
    "tanh": lambda z: (z.tanh() + 1) / 2,
    "probit": lambda z: 0.5 * (1 + torch.erf(z / math.sqrt(2))),
    "product": lambda z: (z.sigmoid() * z.sigmoid()).sqrt(),
    "maximum": lambda z: torch.cat([z.sigmoid(), (z - 1).sigmoid()], 1).max(1).values,
}

# Interval arithmetic does not bound these, so probe inputs identify them.
UNBOUNDED_BINARY_HEADS = {
    "softsign": lambda z: 0.5 + 0.5 * z / (1 + z.abs()),
    "where": lambda z: torch.where(z > 0, z.sigmoid(), (2 * z).sigmoid()),
}

# Each keeps the order of the classes in z [N, C].
MULTICLASS_HEADS = {
    "softmax": nn.Softmax(1),
    "log_of_softmax": lambda z: z.softmax(-1).log().double(),
    "manual_softmax": compute_manual_softmax,
    "exp_log_softmax": lambda z: z.log_softmax(1).exp(),
    "ensemble": lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2,
    "tensor_weights": lambda z: sum(w * z.softmax(1) for w in z.new_tensor([0.25, 0.75])),
    "log_of_ensemble": lambda z: torch.stack([z.softmax(1), (2 * z).softmax(1)]).mean(0).log(),
    "smoothed": lambda z: (z.softmax(1) + 1e-8).log(),
    "slice": lambda z: functional.pad(z, (0, 3), value=-1e4).softmax(1)[:, :10],
    "transposed": lambda z: z.flip(1).T.softmax(0).T.flip(1),
}


def attach_head(model, head, gain=1.0):
    """A large `gain` saturates the head."""
    return WrappedModel(model, after=lambda z: head(z * gain))
