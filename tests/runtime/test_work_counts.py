"""What a call would cost on a GPU apart from arithmetic. The limits are 10% above the counts."""

import pytest
import torch
from torch import nn

from tests.runtime.work_counts import count_work, use_gpu_policies
from thundernna_ext import attack, evaluate

SAMPLE_COUNT, EPS = 100, 0.005


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def case(captures, monkeypatch):
    """A perceptron that is scheduled as ResNet-18 is. About half of the samples survive."""
    use_gpu_policies(monkeypatch, work_factor=20_000)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(1728, 16), nn.ReLU(), nn.Linear(16, 10)).eval()
    images = torch.rand(SAMPLE_COUNT, 3, 24, 24)
    return model, images, model(images).argmax(1)


def test_a_whole_evaluation(case, captures, monkeypatch):
    model, *batch = case
    options = {"budgets": EPS, "engine": "fused", "progress": False}
    evaluation, counts = count_work(monkeypatch, lambda: evaluate(model, [batch], **options))
    assert 50 <= evaluation.robust[EPS] <= 65
    assert counts.iteration_count <= 1060 and counts.unreplayed_count <= 6
    assert counts.launch_count <= 7500 and counts.host_read_count <= 670
    assert len(captures) <= 24
    assert counts.float32_gradient_count <= 310 and counts.float32_query_count <= 340
    assert len(counts.model_batch_sizes) <= 24
    assert counts.row_count / counts.iteration_count >= 0.2 * SAMPLE_COUNT  # The mean fill.


def test_warm_pgd_only_replays(case, captures, monkeypatch):
    def run():
        return attack(*case, eps=EPS, method="pgd", engine="fused", seed=0)

    run()
    _, counts = count_work(monkeypatch, run)
    assert captures == [SAMPLE_COUNT]
    assert counts.model_batch_sizes == [1]  # A CPU compares one output in each 16-bit call.
    assert (counts.iteration_count, counts.row_count) == (11, 11 * SAMPLE_COUNT)
    assert counts.unreplayed_count == counts.float32_gradient_count == 0
    assert counts.launch_count <= 56 and counts.host_read_count <= 5
