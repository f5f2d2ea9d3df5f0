"""Models with their inputs and budgets. Trained weights and real data are used where available."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import nn

from bench import checks, networks, trained_models
from bench.peers import PeerModel
from tests import assets

PHOTO_SHAPE, CIFAR_SHAPE, MNIST_SHAPE = (3, 224, 224), (3, 32, 32), (1, 28, 28)
DATASETS = {
    PHOTO_SHAPE: lambda count: assets.load_photos(count)[:2],
    CIFAR_SHAPE: lambda count: assets.load_cifar10("test", count),
    MNIST_SHAPE: lambda count: assets.load_mnist(count),
}


@dataclasses.dataclass(frozen=True)
class Network:
    create: Callable  # With random weights.
    shape: tuple
    eps: float
    load: Callable | None = None  # With trained weights.
    normalization: dict = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    weights: str  # "trained" or "random"
    model: nn.Module
    normalization: dict
    eps: float
    images: torch.Tensor
    labels: torch.Tensor
    is_randomized: bool = False

    @functools.cached_property
    def peer_model(self):
        vote_count = 1001 if self.is_randomized else 1
        return PeerModel(self.model, **self.normalization, vote_count=vote_count)

    @property
    def case(self):
        return {"network": self.name, "weights": self.weights, "batch": len(self.images)}

    def take(self, count):
        return dataclasses.replace(self, images=self.images[:count], labels=self.labels[:count])

    def split(self, batch_size):
        pairs = zip(self.images.split(batch_size), self.labels.split(batch_size), strict=True)
        return [dataclasses.replace(self, images=x, labels=y) for x, y in pairs]

    @functools.cached_property
    def strength_workload(self):
        """The same model, with enough batches of this size to compare attacks."""
        count = checks.get_strength_sample_count(len(self.images))
        if count == len(self.images):
            return self
        return _load_samples(self.name, self.weights, self.model, count, self.images.device)

    def measure_strength(self, attack, timed_result=None):
        """Return the strength of `attack(images, labels)` on `strength_workload`, called at this
        batch size. `timed_result` is its result for this batch, which serves if that suffices."""
        workload = self.strength_workload
        if workload is self and timed_result is not None:
            return checks.measure_strength(self, timed_result)
        results = [attack(part.images, part.labels) for part in workload.split(len(self.images))]
        return checks.measure_strength(workload, torch.cat(results))

    def assert_as_strong(self, ours, peer):
        """Compare results of `measure_strength`."""
        workload = self.strength_workload
        clean = checks.measure_strength(workload, workload.images)
        checks.assert_as_strong(ours, peer, clean, len(workload.images))


def _create_timm_model(name):
    import timm

    return timm.create_model(name)


def _create_squeezenet():
    import torchvision

    return torchvision.models.squeezenet1_1()


def _create_hugging_face_resnet():
    import transformers

    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


def _describe_timm_network(name, normalization=assets.IMAGENET, trained=True):
    load = (lambda: assets.load_pretrained(name)) if trained else None
    return Network(lambda: _create_timm_model(name), PHOTO_SHAPE, 1 / 255, load, normalization)


def _describe_cnn_a(name):
    load = functools.partial(assets.load_cnn_a, name)
    return Network(assets.create_cnn_a, CIFAR_SHAPE, 2 / 255, load, assets.CNN_A_NORMALIZATION)


def _describe_trained_network(create, eps, steps):
    load = functools.partial(trained_models.train_model, create, eps, steps)
    return Network(create, MNIST_SHAPE, eps, load)


# No engine or threshold may be chosen on these.
HELD_OUT_NETWORKS = (
    *("resnext50_32x4d", "efficientnet_b0", "regnety_016", "dla34"),
    *("inception_v3", "swin_tiny_patch4_window7_224", "mobilevit_s", "poolformer_s12"),
)
NETWORKS = {
    "squeezenet": Network(_create_squeezenet, PHOTO_SHAPE, 1 / 255),
    "resnet18": _describe_timm_network("resnet18.tv_in1k"),
    "resnet50": _describe_timm_network("resnet50.a1_in1k"),
    "convnext_t": _describe_timm_network("convnext_tiny.fb_in1k"),
    "vit_s": _describe_timm_network(
        "vit_small_patch16_224.augreg_in21k_ft_in1k", {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    ),
    "mobilenet_v3": _describe_timm_network("mobilenetv3_large_100", trained=False),
    "densenet121": _describe_timm_network("densenet121", trained=False),
    "hf_resnet50": Network(_create_hugging_face_resnet, PHOTO_SHAPE, 1 / 255),
    "robust_preact18": Network(
        assets.create_preact18, CIFAR_SHAPE, 8 / 255, assets.load_robust_preact18
    ),
    "wrn28_10": Network(networks.create_wide_resnet, CIFAR_SHAPE, 2 / 255),
    "wrn10_1": Network(lambda: networks.create_wide_resnet(10, 1), CIFAR_SHAPE, 2 / 255),
    "cnn_a_adv": _describe_cnn_a("cnn_a_adv"),
    "cnn_a_mix4": _describe_cnn_a("cnn_a_mix4"),
    "mnist_cnn": Network(assets.create_mnist_cnn, MNIST_SHAPE, 0.3, assets.load_robust_mnist_cnn),
    "trades_cnn": Network(assets.create_trades_cnn, MNIST_SHAPE, 0.3, assets.load_trades_cnn),
    "trained_perceptron": _describe_trained_network(trained_models.create_perceptron, 0.1, 1),
    "trained_pooling_cnn": _describe_trained_network(trained_models.create_pooling_cnn, 0.3, 3),
    "signal": Network(networks.create_signal_network, (1, 8000), 2 / 255),
    "perceptron": Network(networks.create_perceptron, (64,), 8 / 255),
}


def get_network(name):
    """Any name outside NETWORKS is a timm architecture, with random weights."""
    return NETWORKS.get(name) or _describe_timm_network(name, trained=False)


@torch.no_grad()
def _create_random_model(network, device):
    """Initialise on `device`, with active residual branches and real batch-norm statistics."""
    torch.manual_seed(0)
    with torch.device(device):
        model = network.create()
        images = torch.rand(4, *network.shape)
    for name, parameter in model.named_parameters():
        if name.endswith(("weight", "gamma")) and parameter.abs().max() < 1e-4:
            parameter.normal_(*((0, 0.02) if parameter.dim() == 2 else (0.2, 0)))
    norms = [layer for layer in model.modules() if hasattr(layer, "running_mean")]
    for layer in norms:
        layer.momentum = 1.0
    if norms:
        PeerModel(model, **network.normalization).train()(images)
    for layer in norms:
        layer.momentum = 0.1
    return model.eval()


def _load_trained_model(network, device):
    """Return None if the weights are neither on disk nor reachable."""
    if network.load is None or assets.get_data_directory() is None:
        return None
    try:
        with torch.device(device):
            return network.load()
    except OSError:
        return None


def load_workload(name, count, device):
    """Return `count` samples; a shorter data set repeats. A random model labels its own inputs."""
    network = get_network(name)
    model = _load_trained_model(network, device)
    weights = "random" if model is None else "trained"
    if model is None:
        model = _create_random_model(network, device)
    return _load_samples(name, weights, model, count, device)


def _load_samples(name, weights, model, count, device):
    network = get_network(name)
    if weights == "random":
        images = torch.rand(count, *network.shape, device=device)
        labels = PeerModel(model, **network.normalization).compute_logits(images).argmax(1)
    else:
        images, labels = (tensor.to(device) for tensor in DATASETS[network.shape](count))
        indices = torch.arange(count, device=device) % len(images)
        images, labels = images[indices], labels[indices]
    return Workload(name, weights, model, network.normalization, network.eps, images, labels)
