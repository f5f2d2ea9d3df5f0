"""Loads a detector by name, with its preprocessing and class names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from thundernna_ext import Attack
from thundernna_ext.core.boxes import SCORE_COLUMN, DetectorOutput, get_comparable_output
from thundernna_ext.models.detectors import is_transformers_model
from thundernna_ext.models.torchvision_detectors import get_family

from ..inputs import model_sources
from ..inputs.classifier import Classifier
from ..inputs.images import convert_to_float, convert_to_image, convert_to_tensor, get_size
from ..inputs.model_sources import Overrides
from ..inputs.user_weights import apply_weights
from ..inputs.weight_file import WeightFile, read_weight_file
from ..inputs.weight_loading import select_weights


@dataclass(frozen=True)
class Detector(Classifier):
    """Takes a classifier's role in a job. It resizes without a crop, which would remove objects."""

    @property
    def is_torchvision(self) -> bool:
        """These normalize and resize their input, and their class 0 is the background."""
        modules = self.network.modules() if isinstance(self.network, nn.Module) else ()
        return any(map(get_family, modules))

    def preprocess(self, image: Image.Image | Tensor) -> Tensor:
        if self.size and get_size(image) != self.size:
            picture = convert_to_image(image) if isinstance(image, Tensor) else image
            image = picture.resize(self.size, Image.Resampling.BILINEAR)
        pixels = image if isinstance(image, Tensor) else convert_to_tensor(image)
        return convert_to_float(pixels).expand(3, -1, -1).contiguous()

    def compute_output(self, images: Tensor) -> DetectorOutput:
        try:
            return Attack(self.network, mean=self.mean, std=self.std, task="detection").logits(
                images
            )
        except (RuntimeError, ValueError, AssertionError) as error:
            cause, is_output, expected = str(error).partition("pass as output= a function")
            remedy = "Pass --size if it needs a fixed input size."
            if is_output:
                remedy = f"COCO annotations need a model{expected.removeprefix(' of that value')}."
            raise ValueError(
                f"the model fails on an input of shape {list(images.shape)}:\n"
                f"  {cause.removesuffix(': ')}\n{remedy}"
            ) from error

    def compute_logits(self, images: Tensor) -> Tensor:
        """Values that identify the model in a checkpoint."""
        return torch.stack([_summarize_output(self.compute_output(e)) for e in images.split(1)])

    def describe_preprocessing(self) -> str:
        geometry = "stretched to {}x{}".format(*self.size) if self.size else "at their own size"
        text = f"images {geometry}; {self.describe_normalization()}"
        return text + "; the model resizes and normalizes them itself" * self.is_torchvision


def _summarize_output(output: DetectorOutput) -> Tensor:
    """For one image: the highest scores, and each class's maxima of the score and of its product
    with each relative coordinate. None depends on the candidates' order, which rounding changes."""
    scores, boxes = output.logits[0].sigmoid(), output.boxes[0] / output.sizes[0].repeat(2)
    parts = [get_comparable_output(output)[0, -100:].sigmoid(), scores.amax(0)]
    parts += [(scores * column[:, None]).amax(0) for column in boxes.T]
    if output.detections is not None:
        parts.append(output.detections[0, :100, SCORE_COLUMN])
    return torch.cat(parts)


def load_detector(
    spec: str, device: torch.device, overrides: Overrides, fallback: Overrides | None = None
) -> Detector:
    """The mean and std of `fallback` apply only to a model that has no normalization of its own."""
    fallback = fallback or Overrides()
    source, _, name = spec.partition(":")
    file, _, factory = spec.rpartition(":")
    weights = read_weight_file(overrides.checkpoint) if overrides.checkpoint else None
    if source == "torchvision":
        detector = _load_torchvision_detector(name, weights)
    elif source == "hf":
        detector = _configure_network(_load_hugging_face_network(name), overrides, fallback)
    elif file.endswith(".py"):
        network = model_sources.call_factory(Path(file), factory)
        detector = _configure_network(network, overrides, fallback)
    else:
        raise ValueError(
            f"COCO annotations need a detector, and {spec!r} is none; pass hf:NAME, "
            "torchvision:NAME or file.py:factory, as in hf:facebook/detr-resnet-50"
        )
    if weights:
        remedy = "For a modified architecture, pass --model file.py:factory with this --checkpoint."
        detector = apply_weights(detector, weights, remedy)
    if overrides.mean:
        detector = replace(detector, mean=overrides.mean, std=overrides.std)
    model_sources.prepare_network(detector.network, device)
    size = (overrides.size, overrides.size) if overrides.size else None
    return replace(detector, size=size, resizes=bool(size), channel_count=3)


def _load_torchvision_detector(name: str, file: WeightFile | None) -> Detector:
    """With `file`, an untrained network of its class count, for which nothing is downloaded."""
    from torchvision import models

    architecture, _, tag = name.partition(".")
    if architecture not in (choices := models.list_models(models.detection)):
        raise ValueError(f"torchvision has no detector {architecture!r}; try {', '.join(choices)}")
    weights = model_sources.get_torchvision_weights(architecture, tag)
    names = weights.meta["categories"]
    if not file:
        return Detector(models.get_model(architecture, weights=weights), class_names=names)
    create_network = partial(models.get_model, architecture, weights_backbone=None)
    # The length of the classification layer is a multiple of the class count.
    two, three = (create_network(num_classes=count).state_dict() for count in (2, 3))
    key = next(key for key in two if two[key].shape != three[key].shape)
    count = 2 * len(select_weights(file, two)[1].get(key, two[key])) // len(two[key])
    network = create_network(num_classes=count)
    return Detector(network, class_names=names if count == len(names) > 2 else ())


def _load_hugging_face_network(name: str) -> nn.Module:
    from transformers import AutoConfig, AutoModelForObjectDetection
    from transformers.models.auto import MODEL_FOR_OBJECT_DETECTION_MAPPING

    if type(AutoConfig.from_pretrained(name)) not in MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise ValueError(f"COCO annotations need a detector, and hf:{name} is none")
    return model_sources.load_pretrained(AutoModelForObjectDetection, name, "detector")


def _configure_network(
    network: Callable[..., Any], overrides: Overrides, fallback: Overrides
) -> Detector:
    """A model of transformers has class names, and a processor where it was loaded from."""
    if not isinstance(network, nn.Module) or not is_transformers_model(network):
        detector = Detector(network, mean=fallback.mean, std=fallback.std)
        return Detector(network) if detector.is_torchvision else detector
    from transformers import AutoImageProcessor

    config: Any = network.config
    names = [config.id2label.get(index, "N/A") for index in range(config.num_labels)]
    has_names = not all(name.startswith("LABEL_") for name in names)
    detector = Detector(network, class_names=names if has_names else ())
    if overrides.mean:
        return detector
    try:
        processor = AutoImageProcessor.from_pretrained(config.name_or_path)
    except (OSError, ValueError) as error:
        if fallback.mean:
            return replace(detector, mean=fallback.mean, std=fallback.std)
        raise ValueError(
            f"the {type(network).__name__} has no image processor; pass the --mean and --std that "
            "it was trained with (--mean 0 --std 1 for none)"
        ) from error
    mean, std = model_sources.measure_normalization(
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0]
    )
    size, notes = dict(processor.size or {}), []
    if size.get("height") and not overrides.size:
        notes = [f"The model's processor resizes to {size['height']} pixels; --size does the same."]
    return replace(detector, mean=mean, std=std, notes=notes)
