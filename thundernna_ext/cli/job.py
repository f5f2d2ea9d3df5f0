"""A command's inputs and attacks, validated before anything is written."""

from __future__ import annotations

import copy
import hashlib
import math
from argparse import Namespace
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched, chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation.batches import get_pool_size
from thundernna_ext.evaluation.clean import probe_batch
from thundernna_ext.models import ModelSession
from thundernna_ext.ops.validation import validate_choice

from .inputs import fingerprint, labels
from .inputs.archive import ArchiveDataset
from .inputs.classes import ClassIndex, ClassOrder, read_class_file
from .inputs.classifier import Classifier
from .inputs.dataset import Dataset, has_uniform_size
from .inputs.discovery import ARRAY_SUFFIX, create_output_names
from .inputs.images import convert_to_float, convert_to_uint8
from .inputs.model_sources import Overrides, load_classifier
from .series import OPTIONS, Series, create_series
from .surrogate import SurrogateNetwork

Batch = dict[int, Tensor | str]  # by index: the pixels, or the reason why the image is skipped


class Job:
    """An image's index is its position in `names`, which lists the labeled images only."""

    def __init__(self, arguments: Namespace, dataset: Dataset, device: torch.device) -> None:
        validate_arguments(arguments)
        self.arguments, self.dataset, self.device = arguments, dataset, device
        self.threat_name = ""  # The norm, in a job that `split_threats` has made.
        # A factory must build the same model on every run and rank.
        torch.manual_seed(arguments.seed)
        overrides = Overrides(
            arguments.size, arguments.mean, arguments.std, arguments.resize, arguments.checkpoint
        )
        image = _read_first_image(dataset)
        classifier = load_classifier(arguments.model, device, overrides)
        classifier = replace(classifier, output=arguments.model_output or "auto")
        classifier, class_count = classifier.detect_channel_count(image, device)
        names, ids = _select_class_names(classifier, class_count, dataset, bool(arguments.labels))
        if arguments.classes:
            is_upper_bound = classifier.class_order.has_default_head or classifier.returns_indices(
                image, device
            )
            names, ids = read_class_file(arguments.classes, class_count, is_upper_bound)
        self.classes = ClassIndex(class_count, names, ids)
        self.labels = _read_labels(arguments, dataset, self.classes, classifier.class_order)
        has_class_map = classifier.class_order.scheme == "class_map"
        if has_class_map and self.labels.values is not None and not arguments.classes:
            raise ValueError(
                "the checkpoint was trained with --class-map; pass that file as --classes FILE"
            )
        if arguments.fail_under_clean is not None and self.labels.values is None:
            raise ValueError(
                "--fail-under-clean needs labels: without them, clean accuracy is always 100%. "
                "Use class directories or --labels"
            )
        self.names = [dataset.names[index] for index in self.labels.indices]
        # Computed before `resizes` is set, so the checkpoint's probe depends on this image alone.
        self.first_image = convert_to_float(classifier.preprocess(image)).to(device)
        self.classifier = self._select_resizing(classifier)
        dataset.notes += self.classifier.notes
        self.transfer_classifiers = {
            spec: self._load_other_classifier("--transfer-to", spec, overrides)
            for spec in arguments.transfer_to
        }
        self.surrogates = [
            self._load_other_classifier("--surrogate", spec, overrides)
            for spec in arguments.surrogate
        ]
        surrogates = [SurrogateNetwork(each, self.classifier) for each in self.surrogates]
        self.series = create_series(arguments, self.classifier, surrogates)
        self.target = _resolve_target(arguments.target, self.classes)
        self.batch_size: int = arguments.batch_size or self._choose_batch_size()
        for series in self.series:
            series.evaluator.validate(self.convert_to_inputs(self.first_image[None], series.space))

    def _select_resizing(
        self, classifier: Classifier, input_size: tuple[int, int] | None = None
    ) -> Classifier:
        """Resize every image unless all have the model's size, as the images that a run saves do.
        A resize that --resize or the checkpoint specifies applies to those too.

        `input_size` is the size of all images if another model has preprocessed them.
        """
        size = classifier.size
        if size is None or input_size == size:
            return classifier
        is_uniform = not input_size and has_uniform_size(self.dataset, self.labels.indices, size)
        if (
            is_uniform
            and classifier.specified_resize
            and classifier.specified_resize[0] > min(size)
        ):
            note = (
                "The images have the model's input size, and are resized and cropped as in the "
                f"checkpoint's validation. To keep them unchanged, pass --resize {min(size)}."
            )
            notes = [*classifier.notes, *[note] * (not self.arguments.resize)]
            return replace(classifier, resizes=True, notes=notes)
        return replace(classifier, resizes=not is_uniform)

    def _load_other_classifier(self, flag: str, spec: str, fallback: Overrides) -> Classifier:
        classifier = load_classifier(spec, self.device, Overrides(), fallback)
        classifier, class_count = classifier.detect_channel_count(self.first_image, self.device)
        if class_count != self.classes.count:
            raise ValueError(
                f"{flag} {spec} has {class_count} classes and --model has "
                f"{self.classes.count}; both must have the same classes in the same order"
            )
        return self._select_resizing(classifier, self.classifier.size)

    def _choose_batch_size(self) -> int:
        sizes: Iterable[tuple[int, ...]] = [self.first_image.shape[1:]]
        if not self.classifier.size:
            sizes = chain(sizes, map(self.dataset.read_stored_size, self.labels.indices))
        return get_pool_size(len(self.first_image) * max(map(math.prod, sizes)))

    def split_threats(self) -> list[Job]:
        """For `--threat`, the job that `--norm` and `--eps` would give for each norm, with the
        same evaluator. Any other job stays whole."""
        return list(map(self._select_threat, self.series)) if self.arguments.threat else [self]

    def _select_threat(self, series: Series) -> Job:
        job = copy.copy(self)
        job.series, job.threat_name = [series], series.norm
        job.output_names = self.output_names
        changes = {"norm": series.norm, "eps": list(series.evaluator.budgets), "threat": None}
        job.arguments = Namespace(**vars(self.arguments) | changes)
        return job

    def get_output_name(self, index: int) -> str:
        """The path of an adversarial image under images/, where each threat has a directory."""
        return f"{self.threat_name}/{self.output_names[index]}".removeprefix("/")

    def list_saved_names(self) -> list[str]:
        indices = range(len(self.output_names))
        return [job.get_output_name(index) for job in self.split_threats() for index in indices]

    @cached_property
    def output_names(self) -> list[str]:
        """The name of each adversarial image; empty if none is saved."""
        if self.arguments.command == "attack":
            return create_output_names(self.names, ".png")
        return create_output_names(self.names, ARRAY_SUFFIX) if self.arguments.save_images else []

    @property
    def finds_distances(self) -> bool:
        return self.series[0].evaluator.finds_distances

    def load_images(self, indices: Collection[int]) -> Batch:
        dataset_indices = self.labels.indices[list(indices)]
        images = self.dataset.load_images(dataset_indices, self.classifier.preprocess)
        return dict(zip(map(int, indices), images, strict=True))

    def convert_to_inputs(self, pixels: Tensor, space: str) -> Tensor:
        """Convert preprocessed images to the inputs of the attacks in `space`."""
        if self.arguments.command == "attack":  # PNG holds whole levels, so attack those.
            return convert_to_uint8(pixels)
        if space == "pixels":
            return convert_to_float(pixels)
        mean, std = self._normalization
        return (convert_to_float(pixels) - mean) / std

    def probe_independence(self, image_count: int) -> bool:
        """Whether the model's output for an image is the same in a batch of `image_count`."""
        shape = image_count - 1, *self.first_image.shape
        noise = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        pixels, series = torch.cat([self.first_image[None], noise.to(self.device)]), self.series[0]
        options = replace(series.evaluator.attack.options, max_queries=None, surrogate=None)
        session = ModelSession(series.evaluator.model.model)  # Its passes belong to no result.
        images = self.convert_to_inputs(pixels, series.space)
        return probe_batch(session, options, images, None).is_independent

    def convert_to_pixels(self, inputs: Tensor, space: str) -> Tensor:
        """Invert `convert_to_inputs`, to floats where 0 is black and 1 is white."""
        if space == "pixels":
            return convert_to_float(inputs)
        mean, std = self._normalization
        return inputs * std + mean

    @cached_property
    def _normalization(self) -> list[Tensor]:
        values = self.classifier.mean or [0.0], self.classifier.std or [1.0]
        return [torch.tensor(each, device=self.device)[:, None, None] for each in values]

    @cached_property
    def image_checksums(self) -> np.ndarray:
        """[N, 32] bytes: the SHA-256 of each image's content."""
        chunks = batched(self.labels.indices, 4096)
        digests = b"".join(b"".join(self.dataset.compute_checksums(chunk)) for chunk in chunks)
        return np.frombuffer(digests, np.uint8).reshape(len(self.names), -1)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Everything that decides the results. A run resumes only if none of it has changed."""
        files = hashlib.sha256(self.image_checksums.data)
        for name in self.names:
            files.update(ascii(name).encode())
        if self.labels.values is not None:
            files.update(self.labels.values.astype("<i8").data)
        source = self.classifier.weight_source
        return {
            "command": self.arguments.command,
            "model": self.arguments.model,
            "weights": fingerprint.hash_weights(self.classifier, self.first_image),
            "checkpoint": source and {"sha256": source.checksum, "location": source.location},
            "files": files.hexdigest(),
            "labels": self.labels.source,
            "size": self.classifier.size,
            "resize": self.arguments.resize,
            "resized": self.classifier.resizes,
            "mean": self.classifier.mean,
            "std": self.classifier.std,
            "eps": None
            if self.arguments.eps is None
            else {series.space: series.evaluator.budgets for series in self.series},
            "threat": self.arguments.threat
            and {series.norm: series.evaluator.budgets for series in self.series},
            **{name: getattr(self.arguments, name) for name in OPTIONS},
            "model_output": self.arguments.model_output,
            "bit_depth": self.arguments.bit_depth,
            "save_images": self.arguments.save_images or None,
            "target": self.target,
            "transfer_to": self._hash_weights(self.transfer_classifiers.values()),
            "surrogate": self._hash_weights(self.surrogates),
            "transfer_resized": [each.resizes for each in self.transfer_classifiers.values()]
            or None,
        }

    def _hash_weights(self, classifiers: Iterable[Classifier]) -> list[str] | None:
        return [
            fingerprint.hash_weights(each, each.preprocess(self.first_image).to(self.device))
            for each in classifiers
        ] or None


def validate_arguments(arguments: Namespace) -> None:
    if bool(arguments.mean) != bool(arguments.std):
        raise ValueError("--mean and --std must be given together")
    for norm, _ in arguments.threat or [(arguments.norm, None)]:
        validate_choice("norm", norm, THREAT_MODELS)
    if arguments.method not in (None, "decision") and arguments.eps is arguments.threat is None:
        raise ValueError(
            f"--method {arguments.method} requires --eps; leave out both to find each image's "
            "smallest perturbation"
        )


def _read_first_image(dataset: Dataset) -> Image.Image | Tensor:
    for index, name in enumerate(dataset.names):
        (image,) = dataset.load_images([index], lambda image: image)
        if not isinstance(image, str):
            return image
        reason = f"{name}: {image}"
    raise ValueError(f"none of the images in {dataset.path} can be read ({reason})")


def _select_class_names(
    classifier: Classifier, class_count: int, dataset: Dataset, has_table: bool
) -> tuple[Sequence[str], Sequence[str]]:
    """Return the names and the ids. A checkpoint's head may have other classes than the
    architecture's, even at the same count, so it gets their names only if the ids are in use."""
    names, ids = classifier.class_names, classifier.class_ids
    if not classifier.weight_source:
        return names, ids
    if len(ids) != class_count:
        return (), ()
    is_used = not set(ids).isdisjoint(name.partition("/")[0] for name in dataset.names)
    # Only the ids of class directories are validated against the training order.
    if classifier.class_order.has_default_head and (has_table or not is_used):
        return (), ()
    return names if is_used else (), ids


def _read_labels(
    arguments: Namespace, dataset: Dataset, classes: ClassIndex, order: ClassOrder
) -> labels.Labels:
    if arguments.labels:
        return labels.read_table_labels(arguments.labels, dataset.names, classes)
    if arguments.no_labels:
        return labels.use_predictions(dataset.names)
    if isinstance(dataset, ArchiveDataset):
        return labels.read_archive_labels(dataset, classes)
    return labels.read_directory_labels(dataset.names, classes, order, bool(arguments.classes))


def _resolve_target(text: str | None, classes: ClassIndex) -> int | None:
    target = None if text is None else classes.find_class(text)
    if text is not None and target is None:
        raise ValueError(
            f"--target {text!r} is not one of the model's {classes.count} classes; pass an index "
            f"from 0 to {classes.count - 1} or a class name"
        )
    return target
