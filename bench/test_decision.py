"""The search on labels beside foolbox's HopSkipJump."""

import math

import pytest
import torch

import thundernna_ext
from bench import checks, peers
from bench.timing import time_call
from tests import assets

QUERY_COUNT = 2500
# HopSkipJump takes rounds instead of a query count. These are the fewest that exceed QUERY_COUNT.
PEER_ROUND_COUNT = 9
MAX_MEDIANS = {"linf": 0.025, "l2": 0.85}


@pytest.mark.parametrize("norm", MAX_MEDIANS)
def test_label_only_distances(load_trained, scale_count, device, record, norm):
    """A query is one sample in one forward pass, for whatever purpose."""
    foolbox = pytest.importorskip("foolbox")
    workload = load_trained("cnn_a_adv", 200)
    model = workload.peer_model
    images, labels = (tensor.to(device) for tensor in assets.load_cifar10("verified"))
    rows = (model.compute_logits(images).argmax(1) == labels).nonzero()[: scale_count(50), 0]
    images, labels, counter = images[rows], labels[rows], peers.PassCounter(model)

    def search(network, steps=QUERY_COUNT, **options):
        result = thundernna_ext.find_min_perturbation(
            network, images, labels, norm=norm, steps=steps, output="labels", seed=0, **options
        )
        return result.adversarial, int(result.forward_passes.sum())

    def search_indices():
        adversarial, query_count = search(lambda x: counter(x).argmax(1))
        assert query_count == counter.forward_count  # So `forward_passes` follows the same rule.
        return adversarial, query_count

    def run_peer():
        torch.manual_seed(0)
        attack = foolbox.attacks.HopSkipJumpAttack(steps=PEER_ROUND_COUNT, constraint=norm)
        wrapped = foolbox.PyTorchModel(counter, bounds=(0, 1), device=device)
        return attack.run(wrapped, images, labels), counter.forward_count

    functions = {
        "ours": lambda: search(workload.model, **workload.normalization),
        "ours_on_indices": search_indices,
        "hop_skip_jump": run_peer,
    }
    search(workload.model, steps=10, **workload.normalization)  # Initializes the device for all.
    figures = {}
    for name, function in functions.items():
        counter.forward_count = 0
        (adversarial, query_count), seconds = time_call(function, device)
        # The peer's results lie on the boundary, where rounding depends on the batch: allow a tie.
        logits = model.compute_logits(adversarial)
        margins = logits.scatter(1, labels[:, None], -math.inf).amax(1)
        margins -= logits.gather(1, labels[:, None])[:, 0]
        is_fooled = margins > -(1e-2 if device == "cuda" else 1e-4)
        distances = checks.compute_distances(adversarial, images, norm).where(is_fooled, math.inf)
        figures[name] = {
            "seconds": seconds,
            "median": distances.median().item(),
            "queries": query_count / len(images),
            "queries_per_second": query_count / seconds,
        }
    record({"network": workload.name, "samples": len(images), "norm": norm}, figures)
    assert figures["ours"]["median"] < figures["hop_skip_jump"]["median"]
    if len(images) == 50:
        assert figures["ours"]["median"] <= MAX_MEDIANS[norm]
