"""Ten steps on one ResNet-18 image: TVM beside eager PyTorch, on the same threads.

TVM uses any stored tuning. Set XDG_CACHE_HOME to an empty directory for the untuned figure.
"""

import functools

import pytest

from bench import checks
from bench.timing import time_call, time_interleaved
from bench.workloads import load_workload
from thundernna_ext import Attack


def test_tvm(device, seconds, record):
    if device != "cpu":
        pytest.skip("engine='tvm' runs on the CPU")
    pytest.importorskip("tvm")
    workload, steps = load_workload("resnet18", 1, device), 10
    options = {"eps": workload.eps, "steps": steps, "precision": "full", **workload.normalization}
    functions = {}
    for engine in ("tvm", "eager"):
        attack = Attack(workload.model, engine=engine, **options)
        functions[engine] = functools.partial(attack.run, workload.images, workload.labels)
    first_seconds = time_call(functions["tvm"], device)[1]
    results, figures = time_interleaved(functions, device, seconds)
    figures["tvm"]["first_seconds"] = first_seconds
    record(workload.case | {"steps": steps}, figures)
    assert results["tvm"].engine == "tvm"
    ours, eager = (checks.measure_strength(workload, r.adversarial) for r in results.values())
    assert ours["loss"] == pytest.approx(eager["loss"], rel=0.05)
