"""`evaluate`, with default options, on models with masked gradients, beside adaptive attacks."""

import functools
import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import thundernna_ext
from bench import checks
from bench.comparisons import run_evaluation
from bench.timing import time_call
from bench.workloads import Workload
from tests import assets


def compress_jpeg(x):
    decoded = []
    for pixels in (x.detach().cpu()[:, 0] * 255).round().byte().numpy():
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=75)
        decoded.append(np.asarray(Image.open(buffer)))
    return (torch.from_numpy(np.stack(decoded))[:, None] / 255).to(x)


def resize_and_pad(x):
    side = int(torch.randint(20, 29, ()))
    left, top = torch.randint(0, 29 - side, (2,)).tolist()
    resized = F.interpolate(x, side, mode="bilinear")
    return F.pad(resized, (left, 28 - side - left, top, 28 - side - top))


class DefendedModel(nn.Module):
    """An undefended CNN behind `preprocess`, optionally averaged with a robust CNN."""

    def __init__(self, preprocess, is_ensemble):
        super().__init__()
        self.preprocess, self.plain = preprocess, assets.train_plain_mnist_cnn()
        self.robust = assets.load_robust_mnist_cnn() if is_ensemble else None

    def forward(self, x):
        logits = self.plain(self.preprocess(x))
        return logits if self.robust is None else (logits + self.robust(x)) / 2


# name -> (preprocess, is_ensemble, eps)
DEFENSES = {
    "rounding_branch": (lambda x: (x * 255).round() / 255, True, 0.2),
    "jpeg_branch": (compress_jpeg, True, 0.2),
    "four_levels": (lambda x: (x * 3).round() / 3, False, 0.1),
    "jpeg_input": (compress_jpeg, False, 0.1),
    "random_resize": (resize_and_pad, False, 0.1),
}


@pytest.mark.parametrize("name", DEFENSES)
def test_defenses(data_dir, device, scale_count, record, name):
    torchattacks = pytest.importorskip("torchattacks")
    square = pytest.importorskip("pyautoattack.square")
    preprocess, is_ensemble, eps = DEFENSES[name]
    images, labels = (tensor.to(device) for tensor in assets.load_mnist(scale_count(100)))
    is_randomized = preprocess is resize_and_pad

    def create_workload(preprocess):
        model = DefendedModel(preprocess, is_ensemble).to(device).eval()
        return Workload(name, "trained", model, {}, eps, images, labels, is_randomized)

    torch.manual_seed(0)
    workload = create_workload(preprocess)
    figures = {"ours": run_evaluation(workload, eps, device)}
    if is_randomized:
        peers = {"eot_pgd": torchattacks.EOTPGD(workload.model, eps, eps / 10, 40, eot_iter=20)}
    else:
        surrogate = create_workload(lambda x: x + (preprocess(x) - x).detach()).model
        query_count = 1000 if preprocess is compress_jpeg else 5000
        peers = {
            "square": square.SquareAttack(
                workload.model, eps=eps, n_queries=query_count, resc_schedule=False, device=device
            ).perturb,
            "straight_through_pgd": torchattacks.PGD(surrogate, eps, eps / 10, 40),
        }
    if preprocess is compress_jpeg:  # Like the peer's PGD, this is told which step to bypass.
        wrapped = create_workload(thundernna_ext.straight_through(preprocess))
        figures["ours_straight_through"] = run_evaluation(wrapped, eps, device)
    for peer, attack in peers.items():
        adversarial, seconds = time_call(functools.partial(attack, images, labels), device)
        accuracy = checks.measure_accuracy(workload.peer_model, adversarial, labels)
        figures[peer] = {"seconds": seconds, "accuracy": accuracy}
    best = min(figures[peer]["accuracy"] for peer in peers)
    figures["best_peer"] = {"accuracy": best}
    record({"defense": name, "samples": len(images), "eps": eps}, figures)

    ours = figures.get("ours_straight_through", figures["ours"])
    checks.assert_accuracy_at_most(ours["accuracy"], best, len(images), points=2)
    if is_randomized:  # Two votes differ on samples near 50%.
        checks.assert_accuracy_at_most(ours["confirmed_accuracy"], ours["accuracy"], len(images), 5)
    else:
        limit = figures["square"]["accuracy"]
        checks.assert_accuracy_at_most(figures["ours"]["accuracy"], limit, len(images), points=2)
