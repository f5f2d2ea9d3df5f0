"""`find_min_perturbation` beside adv-lib's FMN and targeted FAB, and against exact distances."""

import dataclasses
import functools
import math

import pytest
import torch
from torch import nn

import thundernna_ext
from bench import checks, peers
from bench.timing import time_call
from tests import assets

each_norm = pytest.mark.parametrize("norm", checks.NORM_ORDERS)


def compare_distances(workload, norm, fmn_steps, with_fab, device, record):
    """Attack the samples that the model classifies correctly."""
    pytest.importorskip("adv_lib")
    attacks, model = peers.import_adv_lib_attacks(), workload.peer_model
    is_correct = model.compute_logits(workload.images).argmax(1) == workload.labels
    images, labels = workload.images[is_correct], workload.labels[is_correct]
    arguments = model, images, labels, checks.NORM_ORDERS[norm]
    attacks.fmn(model, images[:2], labels[:2], 2, steps=2)  # Initialises the device for all.
    # FMN's authors use a first step of 10 under L-infinity.
    fmn_options = {"steps": fmn_steps, "α_init": 10.0 if norm == "linf" else 1.0}  # noqa: RUF001
    functions = {
        "ours": lambda: (
            thundernna_ext.find_min_perturbation(
                workload.model, images, labels, norm=norm, **workload.normalization
            ).adversarial
        ),
        "fmn": functools.partial(attacks.fmn, *arguments, **fmn_options),
    }
    if with_fab:
        functions["fab"] = lambda: attacks.fab(*arguments, restarts=9, targeted_restarts=True)
    figures = {}
    for name, function in functions.items():
        adversarial, seconds = time_call(function, device)
        # Results lie on the boundary, where rounding depends on the batch: allow a tie.
        logits = model.compute_logits(adversarial)
        label_logits = logits.gather(1, labels[:, None])[:, 0]
        other_logits = logits.scatter(1, labels[:, None], -math.inf).amax(1)
        is_fooled = other_logits > label_logits - (1e-2 if device == "cuda" else 1e-4)
        distances = checks.compute_distances(adversarial, images, norm).where(is_fooled, math.inf)
        figures[name] = {"seconds": seconds, "median": distances.median().item()}
        figures[name]["fooled"] = 100 * is_fooled.double().mean().item()
    case = {"network": workload.name, "samples": len(images), "norm": norm, "fmn_steps": fmn_steps}
    record(case, figures)
    assert figures["ours"]["fooled"] == 100
    assert figures["ours"]["median"] <= 1.001 * min(peer["median"] for peer in figures.values())


@each_norm
def test_cifar_distances(load_trained, device, record, norm):
    workload = load_trained("cnn_a_adv", 200)
    images, labels = (t.to(device) for t in assets.load_cifar10("verified", len(workload.images)))
    workload = dataclasses.replace(workload, images=images, labels=labels)
    compare_distances(workload, norm, 1000, True, device, record)


@each_norm
def test_photo_distances(load_trained, device, record, norm):
    compare_distances(load_trained("resnet18", 50), norm, 100, False, device, record)


@each_norm
def test_exact_distances(device, scale_count, record, norm):
    """Without bounds, a linear model's distance is its margin over the weights' dual norm."""
    torch.manual_seed(0)
    model = nn.Linear(64, 10).to(device).requires_grad_(False)
    inputs = torch.randn(scale_count(200), 64, device=device)
    logits = model(inputs).double()
    top_logits, labels = logits.max(1)
    dual_order = {"linf": 1, "l2": 2, "l1": math.inf}[norm]
    slopes = (model.weight[labels, None] - model.weight).double().norm(dual_order, dim=2)
    exact = ((top_logits[:, None] - logits) / slopes).nan_to_num(math.inf).amin(1)
    result, seconds = time_call(
        lambda: thundernna_ext.find_min_perturbation(model, inputs, labels, norm=norm, bounds=None),
        device,
    )
    error = (result.distance.to(device) / exact - 1).abs().max().item()
    figures = {"seconds": seconds, "max_error_percent": 100 * error}
    record({"samples": len(inputs), "norm": norm}, {"ours": figures})
    # A confirmed success must clear float32's rounding of the logits, however small the margin.
    tolerance = 1e-3 * exact + 1e-4 / slopes.mean()
    assert ((result.distance.to(device) - exact).abs() <= tolerance).all()
