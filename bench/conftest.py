"""Fixtures of the benchmarks. Figures are printed and appended to a JSON Lines file."""

import functools

import pytest

from bench.records import record_figures
from bench.workloads import load_workload


@pytest.fixture
def scale_count(request):
    """Return a function that applies --scale to a sample count."""
    scale = request.config.getoption("--scale")
    return lambda count: max(min(count, 2), round(count * scale))


@pytest.fixture
def seconds(request, device):
    """How long to repeat a short measurement."""
    return (0.3 if device == "cuda" else 1.0) * min(request.config.getoption("--scale"), 1)


@pytest.fixture
def record(request, device):
    """Return record(case, contenders), filed under the test's name without `test_`."""
    return functools.partial(record_figures, request.node.originalname[5:], device)


@pytest.fixture
def load_trained(data_dir, device, scale_count):
    """Return load(name, count), which applies --scale and skips without trained weights."""

    def load(name, count):
        workload = load_workload(name, scale_count(count), device)
        if workload.weights != "trained":
            pytest.skip(f"the weights of {name} are unavailable")
        return workload

    return load


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--benchmark"):
        for report in terminalreporter.getreports("passed"):
            terminalreporter.write(report.capstdout)
