"""Sound and gradient-masking models on which `evaluate` is compared with AutoAttack.

Thresholds of the cascade may be chosen on the split "tuning" only; "held_out" tests them.
"""

import dataclasses
import functools
from collections.abc import Callable

from bench.peers import PeerModel
from bench.workloads import Workload
from bench.zoo_training import join_digit_pairs, load_trained_model
from tests import assets

SPLITS = TUNING, HELD_OUT = "tuning", "held_out"


@dataclasses.dataclass(frozen=True)
class Entry:
    load_model: Callable  # Returns a module for inputs in 0..1.
    load_samples: Callable  # Takes a count, and returns images and labels.
    eps: float
    split: str
    norm: str = "linf"
    count: int = 200
    chunk_size: int = 200  # The samples in one cached run of the peer on a CPU.


def _load_cnn_a(name="cnn_a_adv"):
    return PeerModel(assets.load_cnn_a(name), **assets.CNN_A_NORMALIZATION)


def _load_digit_pairs(count):
    return join_digit_pairs(*assets.load_mnist(2 * count))


def _describe_trained(name, eps, split, norm="linf", load_samples=assets.load_mnist):
    return Entry(functools.partial(load_trained_model, name), load_samples, eps, split, norm)


_load_cifar10 = functools.partial(assets.load_cifar10, "test")
_load_verified = functools.partial(assets.load_cifar10, "verified")

ZOO = {
    "cnn_a_adv": Entry(_load_cnn_a, _load_verified, 2 / 255, TUNING),
    "cnn_a_adv_l2": Entry(_load_cnn_a, _load_verified, 0.5, TUNING, "l2"),
    "cnn_a_mix4": Entry(lambda: _load_cnn_a("cnn_a_mix4"), _load_verified, 2 / 255, TUNING),
    "mnist_cnn": Entry(assets.load_robust_mnist_cnn, assets.load_mnist, 0.3, TUNING),
    "reversed": Entry(lambda: assets.ReversedMargin(_load_cnn_a()), _load_cifar10, 8 / 255, TUNING),
    "k_winners": _describe_trained("k_winners", 0.15, TUNING),
    "majority_vote": _describe_trained("majority_vote", 0.1, TUNING),
    "high_frequency": _describe_trained("high_frequency", 0.1, TUNING),
    "manifold_resnet18": Entry(
        assets.load_manifold_resnet18, _load_cifar10, 8 / 255, TUNING, count=40, chunk_size=40
    ),
    "logit_squeezing": _describe_trained("logit_squeezing", 0.2, TUNING),
    "trades_cnn": Entry(assets.load_trades_cnn, assets.load_mnist, 0.3, TUNING, chunk_size=100),
    "catastrophic_overfitting": _describe_trained("catastrophic_overfitting", 0.1, HELD_OUT),
    "steep_activations": _describe_trained("steep_activations", 0.1, HELD_OUT),
    "distillation": _describe_trained("distillation", 0.1, HELD_OUT),
    "thermometer": _describe_trained("thermometer", 0.2, HELD_OUT),
    "hundred_classes": _describe_trained(
        "hundred_classes", 0.05, HELD_OUT, load_samples=_load_digit_pairs
    ),
    "perceptron_l2": _describe_trained("perceptron", 1.5, HELD_OUT, "l2"),
    "robust_preact18": Entry(
        assets.load_robust_preact18, _load_cifar10, 8 / 255, HELD_OUT, count=8, chunk_size=8
    ),
}


def load_entry(name, count=None, device="cpu"):
    """Return the model and the first `count` samples of ZOO[name]; by default its own count."""
    entry = ZOO[name]
    images, labels = (tensor.to(device) for tensor in entry.load_samples(count or entry.count))
    return Workload(name, "trained", entry.load_model().to(device), {}, entry.eps, images, labels)
