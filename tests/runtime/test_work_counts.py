"""What a call would cost on a GPU apart from arithmetic. The limits are 10% above the counts."""

import pytest
import torch
from torch import nn

from tests.runtime.work_counts import count_work, use_gpu_policies
from thundernna_ext import attack, evaluate
from thundernna_ext.runtime.suites import base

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


def count_evaluation(monkeypatch, case):
    model, *batch = case
    options = {"budgets": EPS, "engine": "fused", "progress": False}
    return count_work(monkeypatch, lambda: evaluate(model, [batch], **options))


def test_a_whole_evaluation(case, captures, monkeypatch):
    evaluation, counts = count_evaluation(monkeypatch, case)
    print(evaluation.robust, counts, len(captures), counts.row_count / counts.iteration_count)
    monkeypatch.setattr(base, "_MAX_SHARED_ROW_COUNT", 0)
    evaluation, counts = count_evaluation(monkeypatch, case)
    print(evaluation.robust, counts, len(captures), counts.row_count / counts.iteration_count)


def test_warm_pgd(case, captures, monkeypatch):
    def run():
        return attack(*case, eps=EPS, method="pgd", engine="fused", seed=0)

    run()
    print(count_work(monkeypatch, run)[1], captures)
