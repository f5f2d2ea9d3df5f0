"""Square alone under L2 and L1, beside pyautoattack's as its suite runs it. Nothing is timed."""

import dataclasses
import statistics

import pytest

from bench import checks
from tests import assets
from thundernna_ext import Attack

QUERY_COUNT, SEEDS = 5000, range(3)


@pytest.mark.parametrize(
    ("network", "norm", "eps"),
    [
        ("cnn_a_adv", "l2", 0.5),
        ("cnn_a_adv", "l1", 6),
        ("mnist_cnn", "l2", 2),
        ("mnist_cnn", "l1", 10),
    ],
)
def test_square_strength(load_trained, device, record, network, norm, eps):
    square = pytest.importorskip("pyautoattack.square")
    workload = load_trained(network, 200)
    if network == "cnn_a_adv":
        images, labels = assets.load_cifar10("verified", len(workload.images))
        workload = dataclasses.replace(workload, images=images.to(device), labels=labels.to(device))
    images, labels = workload.images, workload.labels

    def run_ours(seed):
        options = {"eps": eps, "norm": norm, "steps": QUERY_COUNT, **workload.normalization}
        adversarial = Attack(workload.model, method="square", seed=seed, **options)(images, labels)
        checks.assert_within_budget(adversarial, images, eps, norm)
        return adversarial

    def run_peer(seed):
        settings = workload.peer_model, norm.upper(), QUERY_COUNT, eps
        attack = square.SquareAttack(*settings, seed=seed, resc_schedule=False, device=device)
        return attack.perturb(images, labels)

    def measure_accuracies(run):
        values = [checks.measure_accuracy(workload.peer_model, run(s), labels) for s in SEEDS]
        return {"accuracy": statistics.mean(values), "deviation": statistics.stdev(values)}

    ours, peer = measure_accuracies(run_ours), measure_accuracies(run_peer)
    record(workload.case | {"norm": norm, "eps": eps}, {"ours": ours, "pyautoattack": peer})
    checks.assert_accuracy_at_most(ours["accuracy"], peer["accuracy"], len(images), points=1)
