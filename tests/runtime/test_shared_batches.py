"""Runs that share a batch give what they would give one after another."""

import pytest
import torch
from torch import nn

from thundernna_ext import Attack, attack
from thundernna_ext.core.oracle import LossOracle
from thundernna_ext.runtime.suites import base


@pytest.mark.parametrize(
    "options",
    [{"eps": 0.03}, {"eps": 0.3, "norm": "l2"}, {"eps": 0.01, "task": "multilabel"}],
    ids=["linf", "l2", "multilabel"],
)
def test_targets_and_losses_that_share_a_batch_give_the_same_result(monkeypatch, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 16), nn.Tanh(), nn.Linear(16, 6)).double().eval()
    images, loss_counts, score = torch.rand(40, 200).double(), [], LossOracle._score
    monkeypatch.setattr(
        LossOracle,
        "_score",
        lambda self, *arguments: loss_counts.append(len(self.variants)) or score(self, *arguments),
    )
    eps = options["eps"] * (torch.arange(40) < 10)
    run = Attack(model, method="screen", seed=0, **options | {"eps": eps}).run
    shared = run(images)
    assert max(loss_counts) == 2 and 0 < shared.success.sum() < 10
    monkeypatch.setattr(base, "_MAX_SHARED_ROW_COUNT", 0)
    sequential = run(images)
    assert torch.equal(shared.success, sequential.success)
    assert torch.equal(shared.gradient_passes, sequential.gradient_passes)
    torch.testing.assert_close(shared.adversarial, sequential.adversarial)


@pytest.mark.filterwarnings("error")
def test_a_run_that_a_success_would_skip_leaves_no_trace():
    """The second target succeeds. The third leads to where the gradient is NaN."""

    def model(x):
        first, second, third = (x - 0.5).T
        root = torch.where(third < 0.03, (0.03 - third).sqrt(), 0)
        logits = 0 * first, 0.01 * first - 0.1, 10 * second - 0.2, 0.1 * third - 0.3 + 0 * root
        return torch.stack(logits, 1)

    images, labels = torch.full((8, 3), 0.5), torch.tensor([0] + [1] * 7)
    result = Attack(model, eps=0.05, method="cascade", seed=0).run(images, labels)
    assert result.success.all() and result.gradient_passes[0] == 11
    assert not [note for note in result.notes if "NaN" in note]


def test_chunks_have_even_sizes():
    layer, sizes = nn.Linear(4, 3), []
    options = {"eps": 0.1, "batch_size": 8, "engine": "eager"}
    labels = torch.zeros(18, dtype=torch.int64)
    attack(lambda x: sizes.append(len(x)) or layer(x), torch.rand(18, 4), labels, **options)
    assert sizes[-3:] == [6, 6, 6]
