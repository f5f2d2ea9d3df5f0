"""Loads a model by name from timm, torchvision, Hugging Face or a Python file."""

import importlib.util
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from . import architectures
from .classifier import Classifier
from .images import convert_to_image
from .user_weights import apply_weights, list_caveats
from .weight_file import WeightFile, read_weight_file

RESIZED_SIDES = {"center": "the short side", "squash": "both sides", "border": "the long side"}


@dataclass(frozen=True)
class Overrides:
    """The values of --size, --mean, --std, --resize and --checkpoint."""

    size: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    resize: int | None = None
    checkpoint: Path | None = None

    def create_classifier(self, network: Callable[..., Any]) -> Classifier:
        size = (self.size, self.size) if self.size else None
        return Classifier(network, self.mean, self.std, size)


def load_classifier(
    spec: str, device: torch.device, overrides: Overrides, fallback: Overrides | None = None
) -> Classifier:
    """`overrides` replace a model's own configuration; `fallback` applies if it has none."""
    source, _, name = spec.partition(":")
    weights = read_weight_file(overrides.checkpoint) if overrides.checkpoint else None
    if source in HUB_LOADERS and name:
        if weights:
            name = architectures.resolve_model_name(source, name, weights, bool(overrides.mean))
        try:
            classifier = HUB_LOADERS[source](name, overrides.size, weights)
        except RuntimeError as error:  # timm raises it for an unknown name
            raise ValueError(f"cannot load {spec}: {error}") from error
    else:
        file, _, factory = spec.rpartition(":")
        if not file.endswith(".py"):
            raise ValueError(
                f"the model {spec!r} should be timm:NAME, torchvision:NAME, hf:NAME or "
                "file.py:factory, as in timm:resnet18.tv_in1k"
            )
        network = call_factory(Path(file), factory)
        classifier = _configure_factory_model(network, overrides.size, fallback or overrides)
        if weights:
            classifier = apply_weights(classifier, weights, "Check the factory's architecture.")
    if weights:
        classifier = replace(classifier, notes=list(list_caveats(classifier, bool(overrides.mean))))
    if overrides.resize:
        classifier = classifier.resize_short_side(overrides.resize)
    if overrides.mean:
        classifier = replace(classifier, mean=overrides.mean, std=overrides.std)
    elif classifier.channel_count == 1 and classifier.mean and classifier.std:
        classifier = replace(classifier, mean=[fmean(classifier.mean)], std=[fmean(classifier.std)])
    prepare_network(classifier.network, device)
    return classifier


def prepare_network(network: Any, device: torch.device) -> None:
    if isinstance(network, nn.Module):
        network.to(device)
        with suppress(NotImplementedError):  # An exported module's mode is fixed.
            network.eval()


def get_model_path(spec: str) -> Path:
    """Return the Python file or the saved directory in `spec`; a hub name need not exist."""
    source, _, name = spec.partition(":")
    is_hub_model = source in HUB_LOADERS
    return Path(name.removeprefix("local-dir:") if is_hub_model else spec.rpartition(":")[0])


def call_factory(path: Path, name: str) -> Any:
    if not path.is_file():
        raise ValueError(f"there is no model file {path}")
    spec = importlib.util.spec_from_file_location(f"thundernna_model_{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` does, for its imports
    # Cached bytecode is stale after an edit that keeps the file's size and mtime in seconds.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    if not callable(factory := getattr(module, name, None)):
        raise ValueError(f"{path} has no function {name!r}")
    network = factory if isinstance(factory, nn.Module) else factory()
    if not callable(network):
        raise ValueError(f"{name}() should return the model, not {type(network).__name__}")
    return network


def _configure_factory_model(network: Any, size: int | None, fallback: Overrides) -> Classifier:
    if not hasattr(network, "pretrained_cfg"):
        return fallback.create_classifier(network)
    mismatch = _find_timm_config_mismatch(network)
    if mismatch is None:
        return _configure_timm_model(network, size)
    if not fallback.mean:
        raise ValueError(
            f"timm's default configuration does not describe this model ({mismatch}); pass the "
            "--mean and --std that it was trained with (--mean 0 --std 1 for none), and --size "
            "unless the images have its input size"
        )
    return fallback.create_classifier(network)


def _count_timm_classes(network: Any) -> int:
    head = network.get_classifier() if hasattr(network, "get_classifier") else nn.Identity()
    head = head[0] if isinstance(head, tuple) else head  # distilled models have two
    weights = [parameter for parameter in head.parameters() if parameter.dim() > 1]
    if not weights:
        raise ValueError(
            "the timm model has no classification head, so its outputs are features, not logits; "
            "use a model with a trained head (num_classes > 0)"
        )
    return len(weights[-1])


def _find_timm_config_mismatch(network: Any) -> str | None:
    config, class_count = network.pretrained_cfg, _count_timm_classes(network)
    if class_count != config.get("num_classes"):
        return f"it has {class_count} classes, not {config.get('num_classes')}"
    size = getattr(getattr(network, "patch_embed", None), "img_size", None)
    if size and tuple(size) != tuple(config["input_size"][1:]):
        return f"its input size is {tuple(size)}, not {tuple(config['input_size'][1:])}"
    return None


def _load_timm_model(name: str, size: int | None, weights: WeightFile | None) -> Classifier:
    import timm

    if weights:
        network = architectures.create_timm_network(name, weights, size)
        recorded = architectures.get_timm_arguments(weights)
        return apply_weights(_configure_timm_model(network, size, recorded), weights)
    network = timm.create_model(name, pretrained=True)
    _count_timm_classes(network)
    return _configure_timm_model(network, size)


def _configure_timm_model(
    network: Any, size: int | None, recorded: dict[str, Any] | None = None
) -> Classifier:
    """`recorded` holds the arguments of timm's train.py, which replace the model's defaults."""
    from timm.data import create_transform, infer_imagenet_subset, resolve_model_data_config
    from timm.data.transforms import str_to_pil_interp

    config = resolve_model_data_config(network, recorded)
    if size:
        config["input_size"] = (config["input_size"][0], size, size)
    transform = create_transform(**config, normalize=False)
    names, ids = network.pretrained_cfg.get("label_names") or (), ()
    if not names and (subset := infer_imagenet_subset(network)):
        names, ids = get_imagenet_classes(subset)
    stem = architectures.find_stem(network)
    length = math.floor(min(config["input_size"][1:]) / config["crop_pct"])
    return Classifier(
        network,
        config["mean"],
        config["std"],
        tuple(config["input_size"][1:]),
        lambda image: convert_to_image(transform(image)),
        channel_count=1 if stem and stem.in_channels == 1 else None,
        class_names=names,
        class_ids=ids,
        interpolation=str_to_pil_interp(config["interpolation"]),
        specified_resize=(length, RESIZED_SIDES[config["crop_mode"]]) if recorded else None,
    )


def get_torchvision_weights(architecture: str, tag: str) -> Any:
    from torchvision import models

    choices = models.get_model_weights(architecture).__members__
    weights = choices.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise ValueError(f"{architecture} has the weights {', '.join(choices)}, not {tag!r}")
    return weights


def _load_torchvision_model(name: str, size: int | None, file: WeightFile | None) -> Classifier:
    from torchvision import models, transforms

    architecture, _, tag = name.partition(".")
    if architecture not in models.list_models(models):
        raise ValueError(f"torchvision has no classifier {architecture!r}; try resnet18")
    weights = get_torchvision_weights(architecture, tag)
    preset = weights.transforms()
    if recorded := architectures.get_torchvision_arguments(file) if file else {}:
        preset = weights.transforms(
            crop_size=recorded["val_crop_size"],
            resize_size=recorded["val_resize_size"],
            interpolation=transforms.InterpolationMode(recorded["interpolation"]),
            # train.py uses these for every architecture, whatever its pretrained weights use.
            mean=(0.485, 0.456, 0.406),
            std=(0.229, 0.224, 0.225),
        )
    size = size or preset.crop_size[0]
    short_side = round(preset.resize_size[0] * size / preset.crop_size[0])
    resize = transforms.Compose(
        [transforms.Resize(short_side, preset.interpolation), transforms.CenterCrop(size)]
    )
    if file:
        network = architectures.create_torchvision_network(architecture, file, size)
    else:
        network = models.get_model(architecture, weights=weights)
    stem = architectures.find_stem(network)
    classifier = Classifier(
        network,
        preset.mean,
        preset.std,
        (size, size),
        resize,
        stem.in_channels if stem else 3,
        *_add_imagenet_synonyms(weights.meta["categories"]),
        interpolation=Image.Resampling[preset.interpolation.name],
        specified_resize=(short_side, "the short side") if recorded else None,
    )
    return apply_weights(classifier, file) if file else classifier


def _load_hugging_face_model(name: str, size: int | None, weights: WeightFile | None) -> Classifier:
    if weights:
        raise ValueError(
            "--checkpoint applies to timm:, torchvision: and file.py: models; save a transformers "
            "model and its processor with save_pretrained(DIR), and pass --model hf:DIR"
        )
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    network = load_pretrained(AutoModelForImageClassification, name, "classifier")
    processor = AutoImageProcessor.from_pretrained(name)
    is_gray = getattr(network.config, "num_channels", 3) == 1
    is_bgr = getattr(processor, "do_flip_channel_order", False) and not is_gray

    def process(image: Image.Image) -> Tensor:
        has_rgb_statistics = torch.tensor(getattr(processor, "image_mean", 0) or 0).numel() == 3
        if is_gray and not has_rgb_statistics:
            image = image.convert("L")
        values = processor(image, return_tensors="pt")["pixel_values"][0].float()
        return values.flip(0) if is_bgr else values

    def process_color(color: str) -> Tensor:
        return process(Image.new("RGB", (256, 256), color))

    if size:
        _scale_processor(processor, *(size / side for side in process_color("black").shape[1:]))
    mean, std = measure_normalization(process)
    height, width = process_color("black").shape[1:]
    scale, offset = (torch.tensor(each)[:, None, None] for each in (std, mean))
    is_resized = size is None or (height, width) == (size, size)
    labels = [label for _, label in sorted(network.config.id2label.items())]
    return Classifier(
        nn.Sequential(_FlipChannels(), network) if is_bgr else network,
        mean,
        std,
        (size, size) if size else (height, width),
        (lambda image: convert_to_image(process(image) * scale + offset)) if is_resized else None,
        1 if is_gray else 3,
        *_add_imagenet_synonyms(labels),
        interpolation=int(getattr(processor, "resample", Image.Resampling.BILINEAR)),
    )


def load_pretrained(auto_class: Any, name: str, noun: str) -> Any:
    network, loading_info = auto_class.from_pretrained(name, output_loading_info=True)
    if missing := sorted(key for key in loading_info["missing_keys"] if "num_batches" not in key):
        raise ValueError(f"hf:{name} is not a trained {noun}: it has no {missing[0]}")
    return network


def measure_normalization(process: Callable[[Image.Image], Tensor]) -> list[list[float]]:
    """Return the mean and the std. Processors express rescaling in many ways, so it is measured,
    at the center to avoid any padding."""
    outputs = (process(Image.new("RGB", (256, 256), color)) for color in ("black", "white"))
    black, white = (each[:, each.shape[1] // 2, each.shape[2] // 2] for each in outputs)
    std = 1 / (white - black)
    return [[round(value, 6) for value in each.tolist()] for each in (-black * std, std)]


def _scale_processor(processor: Any, height_scale: float, width_scale: float) -> None:
    """Scale the resize and the crop together, which keeps the crop ratio."""
    scales = {"height": height_scale, "width": width_scale}
    for attribute in ("size", "crop_size"):
        sizes = getattr(processor, attribute, None)
        for key, length in dict(sizes or {}).items():
            if sizes and length:
                sizes[key] = round(length * scales.get(key, max(scales.values())))


class _FlipChannels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


def get_imagenet_classes(subset: str) -> tuple[Any, Any]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    return info.label_descriptions(), info.label_names()


def _add_imagenet_synonyms(names: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return names and ids: ImageNet's, if `names` are its classes after an optional background."""
    known, ids = get_imagenet_classes("imagenet-1k")
    extra = list(names[: -len(known)])
    pairs = zip(names[len(extra) :], known, strict=False)
    match_count = sum(a.split(",")[0] == b.split(",")[0] for a, b in pairs)
    is_imagenet = len(names) - len(known) in (0, 1) and match_count > 990
    return ([*extra, *known], [*extra, *ids]) if is_imagenet else (names, ())


HUB_LOADERS: dict[str, Callable[[str, int | None, WeightFile | None], Classifier]] = {
    "timm": _load_timm_model,
    "torchvision": _load_torchvision_model,
    "hf": _load_hugging_face_model,
}
