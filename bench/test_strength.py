"""Accuracy under attack on the photos, beside the peers. Nothing is timed."""

import pytest
import torch

from bench import checks, peers
from tests import assets
from thundernna_ext import Attack

ONE_STEP = {"ours": {}, "ours_full": {"precision": "full"}}
TEN_STEPS = {"ours": {"steps": 10}, "ours_early_stop": {"steps": 10, "early_stop": True}}
PGD = {"method": "pgd", "steps": 10}


def compare_strength(workload, record, case, eps, ours, peer_settings, norm="linf", targets=None):
    """Assert that each of `ours` (name -> options) is within a point of the best peer.

    `peer_settings` lists (peer, steps, step size over eps). With `targets`, accuracy is the share
    of samples that miss their target.
    """
    images, labels = workload.images, workload.labels
    peer_labels = labels if targets is None else targets

    def measure(adversarial):
        accuracy = checks.measure_accuracy(workload.peer_model, adversarial, peer_labels)
        return accuracy if targets is None else 100 - accuracy

    figures, peer_figures = {}, {}
    for name, options in ours.items():
        attack = Attack(
            workload.model, eps=eps, norm=norm, seed=0, **workload.normalization, **options
        )
        result = attack.run(images, labels, targets=targets)
        checks.assert_within_budget(result.adversarial, images, eps, norm)
        gradients = result.gradient_passes.double().mean().item()
        figures[name] = {"accuracy": measure(result.adversarial), "gradients": gradients}
    for peer, steps, ratio in peer_settings:
        pytest.importorskip(peer)
        torch.manual_seed(0)
        settings = eps, steps, ratio and ratio * eps, norm, targets is not None
        attack = peers.PGD_PEERS[peer](workload.peer_model, *settings)
        batches = (tensor.split(100 if images.is_cuda else 4) for tensor in (images, peer_labels))
        accuracy = measure(torch.cat(list(map(attack, *batches))))
        peer_figures[f"{peer} step {ratio or 1} eps"] = {"accuracy": accuracy}
    best = min(peer["accuracy"] for peer in peer_figures.values())
    record(workload.case | case, figures | {"best_peer": {"accuracy": best}} | peer_figures)
    for our_figures in figures.values():
        checks.assert_accuracy_at_most(our_figures["accuracy"], best, len(images), points=1)
    return figures


@pytest.mark.parametrize("levels", [0.25, 1, 4])
@pytest.mark.parametrize("network", ["resnet18", "resnet50", "convnext_t", "vit_s"])
def test_one_step_strength(load_trained, record, network, levels):
    workload, case = load_trained(network, 500), {"eps": f"{levels}/255"}
    settings = [("torchattacks", 1, None)]
    figures = compare_strength(workload, record, case, levels / 255, ONE_STEP, settings)
    if network == "resnet18" and len(workload.images) == 500:
        assert figures["ours"]["accuracy"] <= {0.25: 30.5, 1: 4.3, 4: 1.7}[levels]


@pytest.mark.parametrize("levels", [0.25, 0.5])
def test_ten_step_strength(load_trained, record, levels):
    settings = [("torchattacks", 10, ratio) for ratio in (0.5, 0.25, 0.125)]
    workload, case = load_trained("resnet18", 500), {"eps": f"{levels}/255"}
    compare_strength(workload, record, case, levels / 255, TEN_STEPS, settings)


@pytest.mark.parametrize(("variant", "levels"), [("targeted", 1), ("l2", 48)])
def test_pgd_strength(load_trained, device, record, variant, levels):
    workload = load_trained("resnet18", 200)
    targets = assets.load_photos(len(workload.images))[2].to(device)
    options = {"norm": "l2"} if variant == "l2" else {"targets": targets}
    settings = [(peer, 10, 0.25) for peer in filter(peers.is_installed, peers.PGD_PEERS)]
    case = {"variant": variant, "eps": f"{levels}/255"}
    compare_strength(workload, record, case, levels / 255, {"ours": PGD}, settings, **options)


def test_second_order_strength(load_trained, record):
    """Three second-order steps cost six passes, so they must beat one step."""
    ours = {
        "second_order": {"method": "second_order", "early_stop": True},
        "pgd_6": {"method": "pgd", "steps": 6, "early_stop": True},
        "thundernna_6": {"steps": 6, "early_stop": True},
    }
    workload, case = load_trained("resnet18", 500), {"eps": "0.25/255"}
    compare_strength(workload, record, case, 0.25 / 255, ours, [("torchattacks", 1, None)])
