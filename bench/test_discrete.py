"""L0 and patches, beside sigma-zero, Sparse-RS and a patch at every position."""

import dataclasses
import functools
import math

import pytest
import torch

import thundernna_ext
from bench import checks, peers, sparse_peers, trained_models
from bench.comparisons import run_evaluation
from bench.timing import time_call
from bench.workloads import Workload, load_workload
from tests import assets

L0_BUDGETS = [3, 5, 10, 20]


def select_correct(workload, count=None):
    is_correct = workload.peer_model.compute_logits(workload.images).argmax(1) == workload.labels
    images, labels = (each[is_correct][:count] for each in (workload.images, workload.labels))
    return dataclasses.replace(workload, images=images, labels=labels)


def load_correct_cifar(count, device):
    images, labels = (tensor.to(device) for tensor in assets.load_cifar10("verified"))
    workload = load_workload("cnn_a_adv", 2, device)
    return select_correct(dataclasses.replace(workload, images=images, labels=labels), count)


def measure_distances(workload, adversarial, norm):
    """Infinite where the model is not fooled."""
    is_fooled = workload.peer_model.compute_logits(adversarial).argmax(1) != workload.labels
    return checks.compute_distances(adversarial, workload.images, norm).where(is_fooled, math.inf)


def count_survivors(workload, adversarial, eps, norm):
    checks.assert_within_budget(adversarial, workload.images, eps, norm)
    return measure_distances(workload, adversarial, norm).isinf().sum().item()


def evaluate_budget(workload, eps, norm, device):
    figures = run_evaluation(workload, eps, device, norm)
    return figures | {
        "survivors": round(figures["confirmed_accuracy"] * len(workload.images) / 100)
    }


@functools.cache
def run_sigma_zero(count, device):
    pytest.importorskip("adv_lib")
    workload = load_correct_cifar(count, device)
    attack = functools.partial(peers.import_adv_lib_attacks().sigma_zero, workload.peer_model)
    attack(workload.images[:2], workload.labels[:2], num_steps=2)  # Initializes the device for all.
    adversarial, seconds = time_call(lambda: attack(workload.images, workload.labels), device)
    return measure_distances(workload, adversarial, "l0"), seconds


def test_l0_distances(data_dir, scale_count, device, record):
    count = scale_count(140)
    workload, results = load_correct_cifar(count, device), {}
    peer = run_sigma_zero(count, device)
    result, seconds = time_call(
        lambda: thundernna_ext.find_min_perturbation(
            workload.model, workload.images, workload.labels, norm="l0", seed=0,
            **workload.normalization,
        ),
        device,
    )  # fmt: skip
    results["ours"] = measure_distances(workload, result.adversarial, "l0"), seconds
    results["sigma_zero"] = peer
    figures = {
        name: {"seconds": seconds, "mean": values.mean().item(), "median": values.median().item()}
        for name, (values, seconds) in results.items()
    }
    record({"network": workload.name, "samples": count}, figures)
    assert math.isfinite(figures["ours"]["mean"])
    assert figures["ours"]["mean"] <= figures["sigma_zero"]["mean"]


@pytest.mark.parametrize("eps", L0_BUDGETS)
def test_l0_evaluation(data_dir, scale_count, device, record, eps):
    count = scale_count(140)
    distances, seconds = run_sigma_zero(count, device)
    ours = evaluate_budget(load_correct_cifar(count, device), eps, "l0", device)
    peer = {"seconds": seconds, "survivors": (distances > eps).sum().item()}
    record(
        {"network": "cnn_a_adv", "samples": count, "eps": eps}, {"ours": ours, "sigma_zero": peer}
    )
    assert ours["survivors"] <= peer["survivors"]


@pytest.mark.parametrize("training_steps", [1, 5])
def test_l0_trained_model(data_dir, scale_count, device, record, training_steps):
    """Training against L0 flattens the gradient, so `apgd` shows what gradients alone report."""
    eps, norm, count = 12, "l0_pixel", scale_count(200)
    with torch.device(device):
        model = trained_models.train_model(assets.create_mnist_cnn, eps, training_steps, norm)
    images, labels = (tensor.to(device) for tensor in assets.load_mnist(count))
    workload = Workload("mnist_l0", "trained", model, {}, eps, images, labels)
    torch.manual_seed(0)
    functions = {
        "sparse_rs": lambda: sparse_peers.run_sparse_rs(model, images, labels, eps, 10_000),
        "apgd": lambda: thundernna_ext.attack(
            model, images, labels, eps=eps, norm=norm, method="apgd"
        ),
    }
    figures = {"ours": evaluate_budget(workload, eps, norm, device)}
    for name, function in functions.items():
        adversarial, seconds = time_call(function, device)
        survivor_count = count_survivors(workload, adversarial, eps, norm)
        figures[name] = {"seconds": seconds, "survivors": survivor_count}
    record({"training_steps": training_steps, "samples": count, "eps": eps}, figures)
    assert figures["ours"]["survivors"] <= figures["sparse_rs"]["survivors"]


@pytest.mark.parametrize("side", [2, 3])
def test_small_patches(data_dir, scale_count, device, record, side):
    workload = load_correct_cifar(count := scale_count(50), device)
    ours = evaluate_budget(workload, side, "patch", device)
    arguments = workload.peer_model, workload.images, workload.labels, side
    (adversarial, gradient_count), seconds = time_call(
        lambda: sparse_peers.run_patch_everywhere(*arguments), device
    )
    peer = {"seconds": seconds, "gradients": gradient_count / count}
    peer["survivors"] = count_survivors(workload, adversarial, side, "patch")
    case = {"network": workload.name, "samples": count, "side": side}
    record(case, {"ours": ours, "every_position": peer})
    assert ours["survivors"] <= peer["survivors"] and 10 * ours["gradients"] <= peer["gradients"]


def test_photo_patches(load_trained, device, record):
    workload = select_correct(load_trained("resnet18", 50))
    ours = evaluate_budget(workload, 20, "patch", device)
    record({"network": workload.name, "correct": len(workload.images), "side": 20}, {"ours": ours})
    assert ours["confirmed_accuracy"] <= 10
