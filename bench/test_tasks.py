"""Embeddings and segmentation, beside a hand-written PGD with equal steps."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import thundernna_ext
from bench import checks
from bench.peers import PeerModel, run_handwritten_pgd
from bench.timing import time_interleaved
from tests import assets

STEPS = 10


def test_embedding(data_dir, device, scale_count, seconds, record):
    transformers = pytest.importorskip("transformers")
    try:
        encoder = transformers.AutoModel.from_pretrained("facebook/dinov2-small").to(device).eval()
    except OSError:
        pytest.skip("the weights of facebook/dinov2-small are unavailable")
    images, eps = assets.load_photos(scale_count(8))[0].to(device), 4 / 255
    model = PeerModel(encoder, **assets.IMAGENET, output=lambda output: output.pooler_output)
    clean = model.compute_logits(images)

    def run_ours(steps=STEPS):
        options = {"task": "embedding", "loss": "cosine", "method": "pgd", "steps": steps}
        return thundernna_ext.attack(model, images, eps=eps, **options)

    def run_peer(steps=STEPS):
        reference = model.compute_logits(images)
        return run_handwritten_pgd(
            lambda x: -F.cosine_similarity(model(x), reference).sum(), images, eps, steps
        )

    warmups = {"ours": lambda: run_ours(1), "pgd": lambda: run_peer(1)}
    torch.manual_seed(0)
    functions = {"ours": run_ours, "pgd": run_peer}
    results, figures = time_interleaved(functions, device, seconds, warmups)
    for name, adversarial in results.items():
        similarity = F.cosine_similarity(model.compute_logits(adversarial), clean)
        figures[name]["cosine_similarity"] = similarity.mean().item()
    record({"network": "dinov2_small", "batch": len(images), "steps": STEPS}, figures)
    checks.assert_within_budget(results["ours"], images, eps)
    tolerance = 0.2 / len(images) ** 0.5  # A random start moves one sample's result by about 0.1.
    assert figures["ours"]["cosine_similarity"] <= figures["pgd"]["cosine_similarity"] + tolerance


def create_segmentation_data(count, device):
    """Noisy digits, whose classes are background, stroke and the stroke's outline."""
    digits = assets.load_mnist(count)[0].to(device)
    is_stroke = (digits > 0.5).float()
    masks = (F.max_pool2d(is_stroke, 3, 1, 1) + is_stroke)[:, 0].long()
    return (0.3 + 0.4 * digits + 0.1 * torch.randn_like(digits)).clamp(0, 1), masks


def train_segmenter(images, masks):
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 3, 1)),
    ).to(images.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for image_batch, mask_batch in zip(images.split(16), masks.split(16), strict=True):
        F.cross_entropy(model(image_batch), mask_batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def test_segmentation(data_dir, device, scale_count, seconds, record):
    torch.manual_seed(0)
    images, masks = create_segmentation_data(1000 + scale_count(64), device)
    model, eps = train_segmenter(images[:1000], masks[:1000]), 0.05
    images, masks = images[1000:], masks[1000:]
    options = {"eps": eps, "task": "segmentation", "method": "pgd", "steps": STEPS}
    functions = {
        "ours": lambda: thundernna_ext.attack(model, images, masks, **options),
        "pgd": lambda: run_handwritten_pgd(
            lambda x: F.cross_entropy(model(x), masks), images, eps, STEPS
        ),
    }
    results, figures = time_interleaved(functions, device, seconds)
    for name, adversarial in (results | {"clean": images}).items():
        accuracy = checks.measure_accuracy(PeerModel(model), adversarial, masks)
        figures.setdefault(name, {})["accuracy"] = accuracy
    record({"batch": len(images), "steps": STEPS}, figures)
    checks.assert_within_budget(results["ours"], images, eps)
    assert figures["ours"]["accuracy"] <= figures["pgd"]["accuracy"] + 0.2
    assert figures["pgd"]["accuracy"] < figures["clean"]["accuracy"] - 1
