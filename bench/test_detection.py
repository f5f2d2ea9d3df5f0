"""Detectors on 23 COCO photos: ten steps beside ART's PGD, and a universal patch.

pytest --benchmark bench/test_detection.py
"""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn

import thundernna_ext
from bench import checks
from bench.timing import time_call
from tests import assets, detectors

PHOTO_COUNT, FITTED_COUNT = 23, 15
EPS, STEP_COUNT = 4 / 255, 10
ART_STEP_SIZE = 1 / 255
PATCH_SIDE, PATCH_EPOCHS, PLACEMENT_COUNT = 100, 300, 8
FASTESTDET = {"task": "detection", "output": detectors.decode_fastestdet}
DETR = {"task": "detection", **assets.IMAGENET}


def load_photos(device, count, side=None):
    images, labels = detectors.load_coco(side)
    return [image.to(device) for image in images[:count]], labels[:count]


def score_images(model, images, labels, options):
    """The same rule for every contender: the model's detections in the images that it made."""
    result = thundernna_ext.evaluate(model, [(images, labels)], budgets=0, **options)
    return {name: 100 * getattr(result, f"clean_{name}") for name in ("ap", "ap50", "recall")}


class OriginalDetrOutput(nn.Module):
    """The keys of the original DETR, which ART's loss reads."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        output = self.model.eval()(images)
        return {"pred_logits": output.logits, "pred_boxes": output.pred_boxes}


def run_art(model, images, labels, device, step_size=ART_STEP_SIZE):
    """One image at a time, since ART's estimator has one input shape."""
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.object_detection import PyTorchDetectionTransformer

    wrapper, results = OriginalDetrOutput(model), []
    for image, objects in zip(images, labels, strict=True):
        estimator = PyTorchDetectionTransformer(
            wrapper,
            tuple(image.shape),
            clip_values=(0, 1),
            preprocessing=tuple(
                np.float32(each)[:, None, None] for each in assets.IMAGENET.values()
            ),
            device_type="gpu" if device == "cuda" else "cpu",
        )
        del wrapper.forward  # ART has replaced it with one that reads the original DETR's layers.
        is_object = torch.tensor(objects["iscrowd"]) == 0
        target = {
            "boxes": objects["boxes"].float()[is_object],
            "labels": objects["labels"][is_object],
        }
        attack = ProjectedGradientDescent(
            estimator, eps=EPS, eps_step=step_size, max_iter=STEP_COUNT, verbose=False
        )
        adversarial = attack.generate(image[None].cpu().numpy(), np.array([target]))
        results.append(torch.from_numpy(adversarial[0]).to(device))
    return results


def run_ours(model, images, labels, options, indices=None):
    attack = thundernna_ext.Attack(
        model, eps=EPS, method="cosine_pgd", steps=STEP_COUNT, random_start=True, seed=0, **options
    )
    return attack(images, labels, indices=indices)


def score_attack(model, images, labels, options, adversarial, max_distance=EPS):
    for perturbed, image in zip(adversarial, images, strict=True):
        checks.assert_within_budget(perturbed[None], image[None], max_distance)
    return score_images(model, adversarial, labels, options)


def test_detr(data_dir, scale_count, device, record):
    """ART gets frozen channels-last weights. The two take turns, image by image."""
    pytest.importorskip("art.attacks.evasion")  # Its import is not timed.
    pytest.importorskip("art.estimators.object_detection")
    model = detectors.load_detr().to(device)
    images, labels = load_photos(device, scale_count(PHOTO_COUNT))
    tuned = copy.deepcopy(model).requires_grad_(False).to(memory_format=torch.channels_last)
    calls = {"ours": [], "art": []}
    for index, (image, objects) in enumerate(zip(images, labels, strict=True)):
        ours = functools.partial(run_ours, model, [image], [objects], DETR, [index])
        art = functools.partial(run_art, tuned, [image], [objects], device)
        calls["ours"].append(time_call(ours, device))
        calls["art"].append(time_call(art, device))
    figures = {}
    # ART rounds the sum of an image and its perturbation to the nearest float32.
    for name, max_distance in ("ours", EPS), ("art", EPS + 1e-7):
        adversarial = [results[0] for results, _ in calls[name]]
        figures[name] = score_attack(model, images, labels, DETR, adversarial, max_distance)
        figures[name]["seconds"] = sum(seconds for _, seconds in calls[name])
    figures["clean"] = score_images(model, images, labels, DETR)
    record({"network": "detr", "samples": len(images)}, figures)
    if len(images) == PHOTO_COUNT:
        assert figures["ours"]["ap"] <= min(4.5, figures["art"]["ap"])


def test_fastestdet(data_dir, scale_count, device, record):
    model = detectors.load_fastestdet().to(device)
    images, labels = load_photos(device, scale_count(PHOTO_COUNT), detectors.FASTESTDET_SIDE)
    adversarial, seconds = time_call(lambda: run_ours(model, images, labels, FASTESTDET), device)
    figures = {
        "ours": score_attack(model, images, labels, FASTESTDET, adversarial) | {"seconds": seconds},
        "clean": score_images(model, images, labels, FASTESTDET),
    }
    record({"network": "fastestdet", "samples": len(images)}, figures)
    assert figures["ours"]["ap"] <= 0.1


@pytest.mark.parametrize("held_out", ["last", "first"])
def test_detection_patch(data_dir, scale_count, device, record, held_out):
    """Both patches lie at the same random positions in the held-out photos."""
    model, epochs = detectors.load_fastestdet().to(device), scale_count(PATCH_EPOCHS)
    images, labels = load_photos(device, PHOTO_COUNT, detectors.FASTESTDET_SIDE)
    if held_out == "first":
        images, labels = images[::-1], labels[::-1]
    loader = [(images[:FITTED_COUNT], labels[:FITTED_COUNT])]
    options = {"eps": PATCH_SIDE, "norm": "patch", "epochs": epochs, "seed": 0, **FASTESTDET}
    fitted, seconds = time_call(
        lambda: thundernna_ext.fit_universal(model, loader, **options), device
    )
    images = torch.stack(images[FITTED_COUNT:] * PLACEMENT_COUNT)
    labels = labels[FITTED_COUNT:] * PLACEMENT_COUNT
    variants = {"ours": fitted.apply(images, 0), "random": fitted.randomize(0).apply(images, 0)}
    figures = {
        name: score_images(model, list(each), labels, FASTESTDET)
        for name, each in (variants | {"clean": images}).items()
    }
    figures["ours"]["seconds"] = seconds
    record({"network": "fastestdet", "side": PATCH_SIDE, "held_out": held_out}, figures)
    ours, random = (figures["clean"]["recall"] - figures[name]["recall"] for name in variants)
    if epochs == PATCH_EPOCHS:
        assert ours >= 2 * random > 0 if held_out == "last" else ours > 0
