"""`evaluate` beside pyautoattack's standard suite, and the cost of a curve."""

import dataclasses
import functools

import pytest
import torch

from bench import checks
from bench.comparisons import run_evaluation, time_autoattack
from bench.timing import time_call
from bench.workloads import load_workload
from tests import assets
from thundernna_ext import evaluate


@dataclasses.dataclass(frozen=True)
class Case:
    network: str
    count: int
    eps: float
    norm: str = "linf"
    proven_interval: tuple | None = None  # In percent, on the whole "verified" split.
    verified: bool = False


CASES = {
    "verified_adv": Case("cnn_a_adv", 200, 2 / 255, "linf", (48.5, 50.0), verified=True),
    "verified_mix4": Case("cnn_a_mix4", 200, 2 / 255, "linf", (56.5, 57.5), verified=True),
    "verified_l1": Case("cnn_a_adv", 200, 6.0, "l1", verified=True),
    "cifar_linf": Case("cnn_a_adv", 1000, 2 / 255),
    "cifar_l2": Case("cnn_a_adv", 1000, 0.5, "l2"),
    "mnist": Case("mnist_cnn", 1000, 0.3),
    "trained_perceptron": Case("trained_perceptron", 200, 0.1),
    "trained_pooling_cnn": Case("trained_pooling_cnn", 200, 0.3),
    "robust_preact18": Case("robust_preact18", 1000, 8 / 255),
}
CURVE_BUDGETS = {
    "mnist_cnn": [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4],
    "cnn_a_adv": [levels / 255 for levels in (0.25, 0.5, 1, 2, 3, 4, 8, 16)],
}


def load_case(case, count, device):
    workload = load_workload(case.network, count, device)
    if case.verified:
        images, labels = (tensor.to(device) for tensor in assets.load_cifar10("verified", count))
        workload = dataclasses.replace(workload, images=images, labels=labels)
    with torch.enable_grad():  # Initialises the device's libraries for every contender.
        x = workload.images[:2].clone().requires_grad_()
        torch.autograd.grad(workload.peer_model(x).sum(), x)
    return workload


@functools.cache
def run_autoattack(case, count, device):
    """Cached, so that the cascade and method="autoattack" share one run of the peer."""
    return time_autoattack(load_case(case, count, device), case.eps, case.norm, device)


def compare_with_autoattack(name, count, device, record, points=0.0, **options):
    pytest.importorskip("pyautoattack")
    case = CASES[name]
    workload = load_case(case, count, device)
    ours = run_evaluation(workload, case.eps, device, norm=case.norm, **options)
    peer = dict(run_autoattack(case, count, device))
    peer["pass_ratio"] = peer["passes"] / ours["passes"]
    description = {"network": case.network, "split": "verified" if case.verified else "test"}
    description |= {"samples": count, "norm": case.norm, "eps": case.eps}
    record(description, {"ours": ours, "pyautoattack": peer})
    checks.assert_accuracy_at_most(ours["accuracy"], peer["accuracy"], count, points)
    return ours


@pytest.mark.parametrize("name", CASES)
def test_cascade(data_dir, device, scale_count, record, name):
    case, count = CASES[name], scale_count(CASES[name].count)
    ours = compare_with_autoattack(name, count, device, record)
    if case.proven_interval and count == case.count:
        assert case.proven_interval[0] <= round(ours["accuracy"], 6) <= case.proven_interval[1]


@pytest.mark.parametrize("name", CASES)
def test_full_suite(data_dir, device, scale_count, record, name):
    count = scale_count(CASES[name].count)
    compare_with_autoattack(name, count, device, record, points=0.5, method="autoattack")


@pytest.mark.parametrize(
    "case", [CASES["cifar_linf"], Case("trades_cnn", 1000, 0.3)], ids=["cifar", "trades"]
)
def test_many_survivors(data_dir, device, scale_count, record, case):
    """With 500 survivors every tier of the audit runs. The peer's time on a fifth is scaled up."""
    pytest.importorskip("pyautoattack")
    part_count = scale_count(case.count // 5)
    ours = run_evaluation(load_case(case, 5 * part_count, device), case.eps, device)
    peer = {"seconds": 5 * run_autoattack(case, part_count, device)["seconds"]}
    description = {"network": case.network, "samples": 5 * part_count, "eps": case.eps}
    record(description, {"ours": ours, "pyautoattack": peer})
    if case.network == "cnn_a_adv" and 5 * part_count == case.count:
        assert ours["passes_per_survivor"] <= 400


def test_without_peer(load_trained, device, record):
    """The robust ResNet-18 on 200 images, on which the peer takes hours without a GPU."""
    workload = load_trained("robust_preact18", 200)
    ours = run_evaluation(workload, workload.eps, device)
    record(workload.case, {"ours": ours})
    if len(workload.images) == 200:
        assert round(ours["accuracy"], 6) <= 43.5  # What APGD-CE and APGD-T leave.


@pytest.mark.parametrize("network", CURVE_BUDGETS)
def test_curve(load_trained, device, record, network):
    workload, budgets = load_trained(network, 200), CURVE_BUDGETS[network]
    loader, options = [(workload.images, workload.labels)], workload.normalization

    def run(budgets):
        return evaluate(workload.model, loader, budgets=budgets, progress=False, **options)

    run(budgets[-1:])
    singles = {eps: time_call(functools.partial(run, [eps]), device) for eps in budgets}
    curve, seconds = time_call(functools.partial(run, budgets), device)
    costliest = max(seconds for _, seconds in singles.values())
    figures = {
        "curve": {"seconds": seconds, "cost_ratio": seconds / costliest},
        "costliest_budget": {"seconds": costliest},
    }
    record(workload.case | {"budgets": len(budgets)}, figures)
    assert list(curve.robust.values()) == sorted(curve.robust.values(), reverse=True)
    for eps, (single, _) in singles.items():
        assert curve.robust[eps] <= single.robust[eps] + max(1, 0.003 * curve.samples)
