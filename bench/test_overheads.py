"""The first call in a process, and what a call costs apart from the model."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import thundernna_ext
from bench import checks
from bench.timing import time_call, time_interleaved
from bench.workloads import load_workload
from thundernna_ext.models import ModelProbe

FIRST_CALL_SCRIPT = """
import json, sys, torch, thundernna_ext, torchattacks
from bench import checks, timing, workloads
name, network, batch_size, device = sys.argv[1:]
work = workloads.load_workload(network, int(batch_size), device)
model, options = work.model, {"eps": work.eps, **work.normalization}
function = {
    "ours": lambda *batch: thundernna_ext.attack(model, *batch, **options),
    "torchattacks": lambda *batch: torchattacks.FGSM(work.peer_model, work.eps)(*batch),
}[name]
adversarial, seconds = timing.time_call(lambda: function(work.images, work.labels), device)
clean = checks.measure_strength(work.strength_workload, work.strength_workload.images)
print(json.dumps([seconds, work.measure_strength(function, adversarial), clean]))
"""


@pytest.mark.parametrize(
    ("network", "batch_size"), [("resnet18", 1), ("resnet18", 50), ("mnist_cnn", 50)]
)
def test_first_call(data_dir, device, scale_count, record, network, batch_size):
    pytest.importorskip("torchattacks")
    batch_size, runs = scale_count(batch_size), {"ours": [], "torchattacks": []}
    for name in list(runs) * scale_count(3):
        command = [sys.executable, "-c", FIRST_CALL_SCRIPT, name, network, str(batch_size), device]
        output = subprocess.check_output(command, cwd=Path(__file__).parents[1])
        seconds, strength, clean = json.loads(output)
        runs[name].append({"seconds": seconds, **strength})
    figures = {
        name: {key: statistics.median(run[key] for run in results) for key in results[0]}
        for name, results in runs.items()
    }
    record({"network": network, "batch": batch_size}, figures)
    sample_count = checks.get_strength_sample_count(batch_size)
    checks.assert_as_strong(figures["ours"], figures["torchattacks"], clean, sample_count)


class IdleModel(torch.nn.Module):
    """Holds a model's layers, so that the attack lists them, but does almost no arithmetic."""

    def __init__(self, model):
        super().__init__()
        self.unused = model

    def forward(self, x):
        return x.flatten(1)[:, :1000] * 9


def test_call_overhead(device, seconds, record):
    """Validation and conversions, as a share of one step on one ResNet-18 image."""
    workload, eps = load_workload("resnet18", 1, device), 4 / 255
    batch, idle_model = (workload.images, workload.labels), IdleModel(workload.model).eval()
    options = {"eps": eps, **workload.normalization}
    functions = {
        "whole": lambda: thundernna_ext.attack(workload.model, *batch, **options),
        "overhead": lambda: thundernna_ext.attack(idle_model, *batch, **options),
    }
    results, figures = time_interleaved(functions, device, 2 * seconds)
    figures["overhead"]["percent"] = (
        100 * figures["overhead"]["seconds"] / figures["whole"]["seconds"]
    )
    record(workload.case, figures)
    for adversarial in results.values():
        checks.assert_within_budget(adversarial, workload.images, eps)
        assert checks.compute_distances(adversarial, workload.images).item() > 0.99 * eps


@pytest.mark.parametrize("eps, max_fraction", [(0.25 / 255, 0.4), (1 / 255, 0.1), (4 / 255, 0.1)])
def test_probe_overhead(device, scale_count, record, monkeypatch, eps, max_fraction):
    """The probe, as a share of a first evaluation of ResNet-18."""
    workload, run = load_workload("resnet18", scale_count(100), device), ModelProbe.run
    probe_seconds = []

    def run_timed(*arguments):
        probe_seconds.append(time_call(lambda: run(*arguments), device)[1])

    monkeypatch.setattr(ModelProbe, "run", run_timed)
    loader, options = [(workload.images, workload.labels)], workload.normalization
    evaluation, seconds = time_call(
        lambda: thundernna_ext.evaluate(workload.model, loader, budgets=eps, **options), device
    )
    probe = {"seconds": sum(probe_seconds), "percent": 100 * sum(probe_seconds) / seconds}
    record({**workload.case, "eps": eps}, {"whole": {"seconds": seconds}, "probe": probe})
    assert len(probe_seconds) == 1 and evaluation.robust[eps] <= max_fraction * evaluation.correct
