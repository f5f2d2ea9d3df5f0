"""A small model with its own `forward` runs on the sequential engine only if it is a chain."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from thundernna_ext import Attack


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


class Network(nn.Module):
    def __init__(self, middle, head):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.linear, self.middle, self.head = nn.Linear(64, 5), middle, head
        self.register_buffer("mean", torch.rand(1, 3, 1, 1))

    def forward(self, x):
        x = self.norm(self.conv((x - self.mean) / 0.25))
        x = functional.max_pool2d(self.middle(x), 2)
        return self.head(
            self.linear(functional.dropout(x.view(x.size(0), -1), training=self.training))
        )


def add_hook(x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


@pytest.mark.parametrize(
    ("middle", "head", "is_chain"),
    [
        (functional.relu, nn.Identity(), True),
        (lambda x: (2 * x + 0.1).relu_(), nn.LogSoftmax(1), True),
        (nn.ReLU(), lambda z: z.softmax(-1), True),
        (lambda x: x.relu() + x, nn.Identity(), False),
        (lambda x: (x.relu(), x)[1], nn.Identity(), False),
        (lambda x: x if x.mean() > 0 else -x, nn.Identity(), False),
        (lambda x: x * torch.arange(8.0), nn.Identity(), False),
        (lambda x: x.transpose(2, 3), nn.Identity(), False),
        (lambda x: x.view(-1, 8, 4, 8).view(-1, 4, 8, 8), nn.Identity(), False),
        (Reversal.apply, nn.Identity(), False),
        (add_hook, nn.Identity(), False),
        (nn.ReLU(), lambda z: z[:, :1], False),
    ],
)
def test_a_traced_chain_has_the_models_gradient(middle, head, is_chain):
    model, images = Network(middle, head).eval(), torch.rand(16, 3, 8, 8)
    options = {"eps": 0.02, "steps": 3, "mean": 0.1, "std": 0.9}
    for _ in range(2):
        actual, expected = (
            Attack(model, engine=name, **options).run(images) for name in ("auto", "eager")
        )
        assert (actual.engine == "sequential") == is_chain
        assert (actual.adversarial == expected.adversarial).float().mean() > 0.995
        model.mean.data.sub_(0.5)
