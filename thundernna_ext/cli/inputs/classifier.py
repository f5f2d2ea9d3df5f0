"""A network together with its preprocessing and class names."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from thundernna_ext import Attack
from thundernna_ext.models import ModelSession

from .classes import UNKNOWN_ORDER, ClassOrder
from .images import convert_to_image, convert_to_tensor, get_size
from .weight_loading import WeightSource

DETECTOR_HINT = "An object detector needs COCO annotations: --labels instances.json."


@dataclass(frozen=True)
class Classifier:
    network: Callable[..., Any]
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    size: tuple[int, int] | None = None  # height and width; None keeps each image's own
    resize: Callable[[Image.Image], Image.Image] | None = None  # None scales and crops the center
    channel_count: int | None = None  # None until `detect_channel_count`
    class_names: Sequence[str] = ()
    class_ids: Sequence[str] = ()
    output: str = "auto"
    resizes: bool = False  # whether images that already have `size` are resized and cropped too
    interpolation: int = Image.Resampling.BILINEAR
    # The resize that --resize or the checkpoint specifies: its length, and the side that gets it.
    specified_resize: tuple[int, str] | None = None
    weight_source: WeightSource | None = None  # from --checkpoint
    class_order: ClassOrder = UNKNOWN_ORDER
    notes: Sequence[str] = ()

    def resize_short_side(self, length: int) -> Classifier:
        """Return the classifier that resizes the short side to `length`, then crops the center.
        If a non-square crop would not fit, the image gets the smallest scale at which it does."""
        from torchvision.transforms import CenterCrop, Resize

        if not self.size:
            raise ValueError("--resize needs --size, since the model declares no input size")
        if length < min(self.size):
            raise ValueError(
                f"--resize {length} is smaller than the {self.size[0]}x{self.size[1]} input that "
                f"is cropped from it; pass at least {min(self.size)}, or a smaller --size"
            )
        height, width = self.size

        def resize_image(image: Image.Image) -> Image.Image:
            side = min(image.size)
            minimum = math.ceil(max(side * height / image.height, side * width / image.width))
            return CenterCrop(self.size)(Resize(max(length, minimum), self.interpolation)(image))

        side_name = "the short side" + " (more if the crop needs it)" * (height != width)
        return replace(self, resize=resize_image, specified_resize=(length, side_name))

    def preprocess(self, image: Image.Image | Tensor) -> Tensor:
        """Return [C, H, W]."""
        needs_resize = self.size and (self.resizes or get_size(image) != self.size)
        if isinstance(image, Tensor):
            if not needs_resize and len(image) in (1, self.channel_count):
                return image.expand(self.channel_count or -1, -1, -1)
            image = convert_to_image(image).convert("RGB")
        if self.channel_count == 1 and self.specified_resize:
            image = image.convert("L")  # Training pipelines convert first, which rounds otherwise.
        if self.size and needs_resize:
            if self.resize:
                image = self.resize(image)
            else:
                image = ImageOps.fit(image, self.size[::-1], Image.Resampling.BILINEAR)
        return convert_to_tensor(image.convert("L") if self.channel_count == 1 else image)

    def compute_logits(self, images: Tensor) -> Tensor:
        return Attack(self.network, mean=self.mean, std=self.std, output=self.output).logits(images)

    def returns_indices(self, image: Image.Image | Tensor, device: torch.device) -> bool:
        """Whether the network returns class indices, so that its class count is an upper bound."""
        session = ModelSession(self.network)
        attack = Attack(session, mean=self.mean, std=self.std, output=self.output)
        attack.logits(self.preprocess(image)[None].to(device))
        return any(spec.output and spec.output.is_index for spec in session.specs.values())

    def detect_channel_count(
        self, image: Image.Image | Tensor, device: torch.device
    ) -> tuple[Classifier, int]:
        """Return the classifier set to the channel count that it accepts, and its class count."""
        candidates = (1, 3) if isinstance(image, Tensor) and len(image) == 1 else (3, 1)
        errors = []
        for channel_count in [self.channel_count] if self.channel_count else candidates:
            classifier = replace(self, channel_count=channel_count)
            images = classifier.preprocess(image)[None].to(device)
            try:
                return classifier, classifier.compute_logits(images).shape[1]
            except (RuntimeError, ValueError, TypeError, AssertionError) as error:
                if "output=" in str(error):
                    raise ValueError(
                        f"{error}\nThe command's option is --model-output. {DETECTOR_HINT}"
                    ) from error
                errors.append(f"input shape {list(images.shape)}: {error}")
        details = "".join(f"  {error}\n" for error in errors)
        raise ValueError(
            f"the model fails on the first image:\n{details}If the cause is the input's height "
            f"and width, pass --size. {DETECTOR_HINT}"
        )

    def describe_preprocessing(self) -> str:
        if not self.size:
            geometry = "not resized, since the model declares no input size"
        elif self.resizes and self.specified_resize:
            geometry = "all resized to {} on {}, then cropped to the central {}x{}".format(
                *self.specified_resize, *self.size
            )
        elif self.resizes:
            geometry = "all resized to the model's {}x{}".format(*self.size)
        else:
            geometry = "not resized or cropped, since all have the model's {}x{}".format(*self.size)
        return f"{geometry}; {self.describe_normalization()}"

    def describe_normalization(self) -> str:
        """With the source of the weights, if they are from --checkpoint."""
        weights = f"; {self.weight_source.describe()}" if self.weight_source else ""
        if not self.mean:
            return f"not normalized{weights}"
        mean, std = ([round(value, 4) for value in each or ()] for each in (self.mean, self.std))
        return f"mean {mean}, std {std}{weights}"
