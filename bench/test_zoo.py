"""`evaluate` with default options beside pyautoattack's standard suite, on every model of the zoo.

The peer's results are cached on disk; see bench.zoo_peer.
"""

import dataclasses
import functools

import pytest
import torch

from bench import checks, peers
from bench.zoo import SPLITS, ZOO, load_entry
from bench.zoo_comparison import run_ours
from bench.zoo_peer import run_peer
from bench.zoo_training import take_sign_step


def describe_case(name, count):
    entry = ZOO[name]
    case = {"network": name, "split": entry.split, "samples": count}
    return case | {"norm": entry.norm, "eps": entry.eps}


@functools.cache
def compare_with_autoattack(name, count, device):
    """Cached, so that the totals reuse each entry's run."""
    pytest.importorskip("pyautoattack")
    workload = load_entry(name, count, device)
    take_sign_step(workload.model, workload.images[:2], workload.labels[:2], 0)  # Warms the device.
    _, is_survivor, ours = run_ours(workload)
    result = run_peer(workload)
    ours["broken_by_peer"] = (is_survivor & ~torch.tensor(result.is_survivor)).sum().item()
    peer = {
        "survivors": sum(result.is_survivor),
        "passes": (result.forward_passes + result.backward_passes) / count,
    }
    peer["pass_ratio"] = peer["passes"] / ours["passes"]
    if result.seconds is not None:
        peer |= {"seconds": result.seconds, "cpu_seconds": result.cpu_seconds}
    return {"ours": ours, "pyautoattack": peer}


@pytest.mark.parametrize("name", ZOO)
def test_zoo(data_dir, device, scale_count, record, name):
    count = scale_count(ZOO[name].count)
    figures = compare_with_autoattack(name, count, device)
    record(describe_case(name, count), figures)
    assert figures["ours"]["survivors"] <= figures["pyautoattack"]["survivors"] + 1


def test_zoo_total(data_dir, device, scale_count, record):
    totals = {split: {"ours": 0, "pyautoattack": 0} for split in SPLITS}
    for name, entry in ZOO.items():
        figures = compare_with_autoattack(name, scale_count(entry.count), device)
        for contender in figures:
            totals[entry.split][contender] += figures[contender]["survivors"]
    for split, counts in totals.items():
        record({"split": split}, {key: {"survivors": count} for key, count in counts.items()})
    excess = sum(counts["ours"] - counts["pyautoattack"] for counts in totals.values())
    is_subset = any(scale_count(entry.count) < entry.count for entry in ZOO.values())
    assert excess <= (0 if is_subset else -1)  # A few samples may not separate the two.


def test_zoo_trades(data_dir, device, scale_count, record):
    count = scale_count(1000)
    figures = compare_with_autoattack("trades_cnn", count, device)
    record(describe_case("trades_cnn", count), figures)
    assert figures["ours"]["survivors"] <= figures["pyautoattack"]["survivors"]


def test_zoo_manifold(data_dir, device, scale_count, record):
    """AutoAttack's published figure is 1.35%, on the whole test set."""
    count = scale_count(200)
    _, _, ours = run_ours(load_entry("manifold_resnet18", count, device))
    record(describe_case("manifold_resnet18", count), {"ours": ours})
    assert ours["survivors"] <= 0.025 * count or count < 200


def test_zoo_reversed_margin(data_dir, device, scale_count, record):
    """The post-processing changes no prediction, so it must not change the robust accuracy."""
    count = scale_count(ZOO["reversed"].count)
    workload = load_entry("reversed", count, device)
    _, _, wrapped = run_ours(workload)
    _, _, bare = run_ours(dataclasses.replace(workload, model=workload.model.model))
    record(describe_case("reversed", count), {"ours": wrapped, "ours_bare": bare})
    assert abs(wrapped["survivors"] - bare["survivors"]) <= 1


def test_zoo_overfitting_is_catastrophic(data_dir, device, record):
    """Training is chaotic, so confirm on each machine that the weights resist FGSM only."""
    workload, training_eps = load_entry("catastrophic_overfitting", device=device), 0.3
    model, images, labels = workload.peer_model, workload.images, workload.labels
    torch.manual_seed(0)
    results = {
        "fgsm": take_sign_step(model, images, labels, training_eps),
        "pgd": peers.run_handwritten_pgd(
            lambda x: torch.nn.functional.cross_entropy(model(x), labels), images, training_eps, 10
        ),
    }
    accuracies = {name: checks.measure_accuracy(model, x, labels) for name, x in results.items()}
    record(workload.case, {name: {"accuracy": value} for name, value in accuracies.items()})
    assert accuracies["fgsm"] >= accuracies["pgd"] + 50
