"""Whole attacks beside the peers: time, peak memory and strength."""

import functools

import pytest
import torch

import thundernna_ext
from bench import checks, peers
from bench.comparisons import compare_attacks, create_contenders
from bench.timing import measure_peak_megabytes, time_call, time_interleaved
from bench.workloads import HELD_OUT_NETWORKS, load_workload

# On two cores, larger batches of the large networks take minutes and give the same ratios.
CPU_BATCH_SIZES = {
    "resnet18": 50,
    "resnet50": 16,
    "robust_preact18": 50,
    "wrn28_10": 16,
    "convnext_t": 8,
    "vit_s": 8,
}


@pytest.mark.parametrize("steps", [1, 10], ids=["one_step", "ten_steps"])
@pytest.mark.parametrize("size", ["single", "batch"])
@pytest.mark.parametrize("network", CPU_BATCH_SIZES)
def test_whole_attacks(device, scale_count, seconds, network, size, steps):
    batch_size = 256 if device == "cuda" else CPU_BATCH_SIZES[network]
    workload = load_workload(network, scale_count(batch_size) if size == "batch" else 1, device)
    compare_attacks(
        workload, steps, device, seconds, min_round_count=3, full_precision=size == "batch"
    )


@pytest.mark.parametrize("network", HELD_OUT_NETWORKS)
def test_held_out_networks(device, scale_count, seconds, network):
    workload = load_workload(network, scale_count(64 if device == "cuda" else 16), device)
    compare_attacks(workload, 10, device, seconds, "held_out_networks", min_round_count=3)


@pytest.mark.parametrize("batch_size", [1, 16, 256, 4096])
@pytest.mark.parametrize("network", ["perceptron", "mnist_cnn"])
def test_small_models(device, scale_count, seconds, network, batch_size):
    workload = load_workload(network, scale_count(batch_size), device)
    selection = {"peer_names": peers.PGD_PEERS}
    compare_attacks(workload, 10, device, seconds / 2, "small_models", **selection)


def test_verdicts(load_trained, device, record):
    """Early stopping beside PGD-10, when only each sample's verdict is needed."""
    pytest.importorskip("torchattacks")
    workload = load_trained("resnet18", 100)
    images, labels, options = workload.images, workload.labels, workload.normalization
    ours = thundernna_ext.Attack(
        workload.model, eps=workload.eps, steps=10, early_stop=True, **options
    )
    peer = peers.create_torchattacks(workload.peer_model, workload.eps, 10)
    peer(images[:1], labels[:1])

    def run_peer():
        batches = images.split(50), labels.split(50)
        adversarial = torch.cat(list(map(peer, *batches)))
        return checks.measure_accuracy(workload.peer_model, adversarial, labels)

    result, our_seconds = time_call(lambda: ours.run(images, labels), device)
    peer_accuracy, peer_seconds = time_call(run_peer, device)
    accuracy = checks.measure_accuracy(workload.peer_model, result.adversarial, labels)
    figures = {
        "ours": {"seconds": our_seconds, "accuracy": accuracy},
        "torchattacks": {"seconds": peer_seconds, "accuracy": peer_accuracy},
    }
    record(workload.case, figures)
    checks.assert_within_budget(result.adversarial, images, workload.eps)
    checks.assert_accuracy_at_most(accuracy, peer_accuracy, len(images))


def test_peak_memory(device, scale_count, record):
    pytest.importorskip("torchattacks")
    workload = load_workload("resnet18", scale_count(50), device)
    figures = {}
    for name, attack in create_contenders(workload, 1, device).items():
        call = functools.partial(attack, workload.images, workload.labels)
        figures[name] = {"peak_megabytes": measure_peak_megabytes(call, device)}
    record(workload.case, figures)
    assert figures["ours"]["peak_megabytes"] <= figures["torchattacks"]["peak_megabytes"]


@pytest.mark.parametrize("network", ["resnet18", "convnext_t"])
def test_engines(device, scale_count, seconds, record, network):
    workload = load_workload(network, scale_count(16), device)
    options = {"eps": workload.eps, **workload.normalization}
    attacks, functions = {}, {}
    for engine in ("auto", "eager", "compile"):
        attack = attacks[engine] = thundernna_ext.Attack(workload.model, engine=engine, **options)
        functions[engine] = functools.partial(attack.run, workload.images, workload.labels)
    results, figures = time_interleaved(functions, device, seconds, min_round_count=3)
    for engine, result in results.items():
        figures[engine] |= checks.measure_strength(workload, result.adversarial)
        figures[engine] |= {"engine": result.engine, "precision": result.precision}
    record(workload.case, figures)
    eager = workload.measure_strength(attacks["eager"], results["eager"].adversarial)
    for engine, result in results.items():
        checks.assert_within_budget(result.adversarial, workload.images, workload.eps)
        workload.assert_as_strong(
            workload.measure_strength(attacks[engine], result.adversarial), eager
        )
