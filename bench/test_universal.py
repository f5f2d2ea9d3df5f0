"""A universal perturbation and a targeted patch beside ART's, on the same number of gradients.

pytest --benchmark bench/test_universal.py
"""

import copy
import random

import numpy as np
import pytest
import torch

import thundernna_ext
from bench import peers
from bench.timing import time_call

PHOTO_COUNT, FITTED_FRACTION = 500, 0.8
EPS = 10 / 255
PATCH_SIDE, PATCH_EPOCHS = 64, 4
TOASTER = 859  # The target class of Brown et al. (2017).
MAX_ROTATION, SCALE_RANGE = 22.5, (0.8, 1.2)  # Our defaults, which ART is given too.
PLACEMENT_COUNT = 2  # For each held-out photo.
# The strongest settings of a search on photos of 96x96; docs/universal.md lists it.
ART_PERTURBATION = {"attacker": "fgsm", "attacker_params": {"eps": EPS}, "max_iter": 4}
ART_PATCH = {"optimizer": "Adam", "learning_rate": 0.03, "batch_size": 4}


@pytest.fixture
def workload(load_trained):
    pytest.importorskip("art")
    return load_trained("resnet18", PHOTO_COUNT)


def split_photos(workload):
    """Return the fitted and the held-out (images, labels)."""
    count = int(FITTED_FRACTION * len(workload.images))
    return [
        (workload.images[rows], workload.labels[rows])
        for rows in (slice(count), slice(count, None))
    ]


def create_art_classifier(model, input_shape, device):
    """Return it with its pass counter. Frozen channels-last weights spare ART the weight gradients
    and the reordering that it would otherwise pay for."""
    from art.estimators.classification import PyTorchClassifier

    network = copy.deepcopy(model).requires_grad_(False).to(memory_format=torch.channels_last)
    counter = peers.PassCounter(network)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    classifier = PyTorchClassifier(
        counter,
        torch.nn.CrossEntropyLoss(),
        input_shape,
        nb_classes=1000,
        clip_values=(0.0, 1.0),
        device_type="gpu" if device == "cuda" else "cpu",
    )
    return classifier, counter


def fit_ours(workload, fitted, device, **options):
    """Return the perturbation and its figures. The time includes the probe and all set-up."""
    loader = torch.utils.data.TensorDataset(*fitted)
    perturbation, seconds = time_call(
        lambda: thundernna_ext.fit_universal(
            workload.model, loader, seed=0, progress=False, **workload.normalization, **options
        ),
        device,
    )
    return perturbation, {"seconds": seconds, "gradients": options["epochs"] * len(loader)}


def compute_percent(is_success):
    return 100 * is_success.double().mean().item()


def test_universal_perturbation(workload, device, record):
    """ART takes gradients only of the photos that it has not fooled yet, so it runs first, and we
    get the whole epochs that fit in its count. Success is an error on a correct held-out photo."""
    from art.attacks.evasion import UniversalPerturbation

    model, (fitted, (images, labels)) = workload.peer_model, split_photos(workload)
    classifier, counter = create_art_classifier(model, images.shape[1:], device)
    attack = UniversalPerturbation(classifier, delta=0, eps=EPS, verbose=False, **ART_PERTURBATION)
    arrays = [tensor.cpu().numpy() for tensor in fitted]
    _, art_seconds = time_call(lambda: attack.generate(*arrays), device)
    epochs = max(counter.backward_count // len(fitted[0]), 1)
    ours, our_figures = fit_ours(workload, fitted, device, eps=EPS, epochs=epochs)
    figures = {
        "ours": our_figures,
        "art": {"seconds": art_seconds, "gradients": counter.backward_count},
        "random": {},
    }
    is_correct = model.compute_logits(images).argmax(1) == labels
    all_values = ours.values, torch.from_numpy(attack.noise[0]), ours.randomize(0).values
    for name, values in zip(figures, all_values, strict=True):
        assert values.abs().max() <= EPS * (1 + 1e-6)
        predictions = model.compute_logits((images + values.to(device)).clamp(0, 1)).argmax(1)
        figures[name]["success"] = compute_percent((predictions != labels)[is_correct])
    record({"network": workload.name, "samples": len(fitted[0]), "eps": EPS}, figures)
    if len(workload.images) == PHOTO_COUNT:
        assert figures["ours"]["gradients"] <= figures["art"]["gradients"]
        assert figures["ours"]["success"] > figures["art"]["success"]


def test_universal_patch(workload, device, record):
    """Success is the target class on a held-out photo of another class. Every patch is placed by
    the same code at the same positions: upright, and with ART's own rotation and scaling."""
    from art.attacks.evasion import AdversarialPatchPyTorch

    model, (fitted, (images, labels)) = workload.peer_model, split_photos(workload)
    classifier, counter = create_art_classifier(model, images.shape[1:], device)
    scale_min, scale_max = (scale * PATCH_SIDE / images.shape[-1] for scale in SCALE_RANGE)
    attack = AdversarialPatchPyTorch(
        classifier,
        rotation_max=MAX_ROTATION,
        scale_min=scale_min,
        scale_max=scale_max,
        max_iter=PATCH_EPOCHS,
        patch_shape=(3, PATCH_SIDE, PATCH_SIDE),
        patch_type="square",
        verbose=False,
        **ART_PATCH,
    )
    arrays = fitted[0].cpu().numpy(), np.full(len(fitted[0]), TOASTER)
    (art_patch, _), art_seconds = time_call(lambda: attack.generate(*arrays), device)
    options = {"eps": PATCH_SIDE, "norm": "patch", "targets": TOASTER}
    ours, our_figures = fit_ours(workload, fitted, device, epochs=PATCH_EPOCHS, **options)
    half, half_figures = fit_ours(workload, fitted, device, epochs=PATCH_EPOCHS // 2, **options)
    figures = {
        "ours": our_figures,
        "ours_half": half_figures,
        "art": {"seconds": art_seconds, "gradients": counter.backward_count},
        "random": {},
    }
    images = images[(labels != TOASTER) & (model.compute_logits(images).argmax(1) != TOASTER)]

    def paste_upright(patch):
        patched, corners = images.clone(), images.shape[-1] - PATCH_SIDE + 1
        for image, (row, column) in zip(
            patched, np.random.randint(corners, size=(len(images), 2)), strict=True
        ):
            image[:, row : row + PATCH_SIDE, column : column + PATCH_SIDE] = patch
        return patched

    def paste_transformed(patch):
        patched = attack.apply_patch(images.cpu().numpy(), None, patch.cpu().numpy())
        return torch.from_numpy(patched).to(device).clamp(0, 1)

    art_values = torch.from_numpy(art_patch).float()
    patches = ours.values, half.values, art_values, ours.randomize(0).values
    for name, patch in zip(figures, patches, strict=True):
        for metric, paste in ("success", paste_upright), ("transformed", paste_transformed):
            np.random.seed(0)
            logits = [model.compute_logits(paste(patch.to(device))) for _ in range(PLACEMENT_COUNT)]
            figures[name][metric] = compute_percent(torch.cat(logits).argmax(1) == TOASTER)
    record({"network": workload.name, "samples": len(fitted[0]), "side": PATCH_SIDE}, figures)
    assert figures["ours"]["gradients"] == figures["art"]["gradients"]
    if len(workload.images) == PHOTO_COUNT:
        assert figures["ours"]["success"] > figures["art"]["success"]
        assert figures["ours"]["transformed"] > figures["art"]["transformed"]
