"""A detector's inputs and attack, validated before anything is written."""

import hashlib
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thundernna_ext.core.boxes import CLASS_COLUMN
from thundernna_ext.core.objectives.detection import DetectionObjective
from thundernna_ext.evaluation import Evaluator
from thundernna_ext.models.detectors import MAX_CLASS_COUNT

from ..inputs.classes import ClassIndex, read_class_file
from ..inputs.dataset import Dataset
from ..inputs.images import UnreadableImageError
from ..inputs.labels import Labels
from ..inputs.model_sources import Overrides
from ..job import Batch, Job, validate_arguments
from ..series import OPTIONS, Series
from ..surrogate import SurrogateNetwork
from .annotations import Annotations
from .categories import CategoryMap, map_by_id, map_by_name
from .detector import Detector, load_detector
from .geometry import Frame, align_image, infer_convention

THRESHOLDS = DetectionObjective.settings


class DetectionJob(Job):
    """Offers what the batch loop and the checkpoint use of a `Job`, with one series."""

    classifier: Detector

    def __init__(self, arguments: Namespace, dataset: Dataset, device: torch.device) -> None:
        validate_arguments(arguments)
        self.arguments, self.dataset, self.device = arguments, dataset, device
        self.threat_name, self.target, self.transfer_classifiers = "", None, {}
        self.annotations = Annotations(arguments.labels, dataset.names)
        self.labels = Labels("coco", np.array(self.annotations.indices), None)
        self.names = [dataset.names[index] for index in self.labels.indices]
        self.frames: dict[int, Frame] = {}  # Of the images that `load_images` has returned.
        self.example_indices: list[int] = []  # Of the examples that this process has made.
        torch.manual_seed(arguments.seed)  # A factory must build the same model on every rank.
        overrides = Overrides(
            arguments.size, arguments.mean, arguments.std, checkpoint=arguments.checkpoint
        )
        self.classifier = load_detector(arguments.model, device, overrides)
        self.first_image = self._load_first_image().to(device)
        output = self.classifier.compute_output(self.first_image[None])
        if output.detections is not None and arguments.nms_threshold is not None:
            raise ValueError("the model selects its own detections; leave out --nms-threshold")
        self.class_count = output.logits.shape[2]
        self.category_map = self._map_categories()
        self.labels.notes = [
            *self.classifier.notes,
            *self.category_map.notes,
            *self.annotations.notes,
        ]
        self.surrogates = [self._load_surrogate(spec, overrides) for spec in arguments.surrogate]
        self.evaluator = self._create_evaluator()
        self.evaluator.validate(self.first_image[None])
        self.series = [Series(self.evaluator.attack.options.method, "pixels", self.evaluator)]
        self.takes_batches = self._probe_batches()
        self.batch_size = arguments.batch_size or self._choose_batch_size()

    def _probe_batches(self) -> bool:
        """An exported detector often takes one image at a time."""
        with suppress(ValueError):
            self.classifier.compute_output(torch.stack([self.first_image] * 2))
            return True
        return False

    def probe_independence(self, image_count: int) -> bool:
        return not self.takes_batches or super().probe_independence(image_count)

    def _load_first_image(self) -> Tensor:
        for index in range(len(self.names)):
            if isinstance(image := self.load_images([index])[index], Tensor):
                return image
        raise ValueError(f"none of the images can be used ({self.names[-1]}: {image})")

    def _map_categories(self) -> CategoryMap:
        inputs = self.annotations.categories, self.annotations.used_categories
        # A model that returns only its detections does not reveal its class count.
        count = None if self.class_count == MAX_CLASS_COUNT else self.class_count
        if path := self.arguments.classes:
            return map_by_name(*inputs, self._read_classes(path, is_upper_bound=count is None))
        if names := self.classifier.class_names:
            return map_by_name(*inputs, ClassIndex(self.class_count, names))
        return map_by_id(*inputs, count, self.classifier.is_torchvision)

    def _read_classes(self, path: Path, is_upper_bound: bool) -> ClassIndex:
        count = self.class_count
        if self.classifier.is_torchvision and not is_upper_bound:
            with suppress(ValueError):  # The file may leave out the background, or list it.
                return ClassIndex(count, ["__background__", *read_class_file(path, count - 1)[0]])
        return ClassIndex(count, *read_class_file(path, count, is_upper_bound))

    def _load_surrogate(self, spec: str, fallback: Overrides) -> Detector:
        surrogate = load_detector(spec, self.device, Overrides(), fallback)
        class_count = surrogate.compute_output(self.first_image[None]).logits.shape[2]
        names = [tuple(each.class_names) for each in (surrogate, self.classifier)]
        if class_count != self.class_count or len(set(filter(None, names))) > 1:
            raise ValueError(f"--surrogate {spec} must have the same classes as --model")
        return surrogate

    def _create_evaluator(self) -> Evaluator:
        detector = self.classifier
        options = {name: getattr(self.arguments, name) for name in (*OPTIONS, *THRESHOLDS)}
        options["surrogate"] = next((SurrogateNetwork(e, detector) for e in self.surrogates), None)
        options |= {"task": "detection", "mean": detector.mean, "std": detector.std}
        return Evaluator(detector.network, self.arguments.eps, **options)

    def load_images(self, indices: Collection[int]) -> Batch:
        images = self.dataset.load_images(self.labels.indices[list(indices)], lambda image: image)
        batch: Batch = {}
        for index, image in zip(indices, images, strict=True):
            entry, path = self.annotations.images[index], self.dataset.path / self.names[index]
            try:
                if isinstance(image, str):
                    raise UnreadableImageError(image)
                aligned, self.frames[index] = align_image(
                    image, entry, path, lambda: self._exif_convention
                )
                batch[index] = self.classifier.preprocess(aligned)
            except UnreadableImageError as error:
                batch[index] = str(error)
        return batch

    @cached_property
    def _exif_convention(self) -> bool | None:
        paths = (self.dataset.path / name for name in self.names)
        return infer_convention(zip(self.annotations.images, paths, strict=True))

    def create_labels(self, index: int, size: tuple[int, ...]) -> dict[str, np.ndarray]:
        """The objects that the model can detect in an input of `size`, as (height, width)."""
        rows, classes = self.annotations.objects[index], self.category_map.classes
        is_mapped = np.isin(rows[:, CLASS_COLUMN], list(classes))
        rows = rows[is_mapped]
        boxes = rows[:, :4] * self._get_scales(index, size)
        is_visible = (boxes[:, :2] < size[::-1]).all(1) & (boxes[:, 2:] > 1).all(1)
        labels = np.array([classes[each] for each in rows[:, CLASS_COLUMN]])
        columns = {"boxes": boxes, "labels": labels, "scores": rows[:, 5]}
        return {name: column[is_visible] for name, column in columns.items()}

    def convert_detections(self, index: int, size: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        """To the annotations' coordinates and categories. Other classes do not count in AP."""
        categories = {value: key for key, value in self.category_map.classes.items()}
        is_mapped = np.isin(rows[:, CLASS_COLUMN], list(categories))
        rows = rows[is_mapped]
        rows[:, :4] /= self._get_scales(index, size)
        rows[:, CLASS_COLUMN] = [categories[each] for each in rows[:, CLASS_COLUMN]]
        return rows

    def _get_scales(self, index: int, size: tuple[int, ...]) -> np.ndarray:
        return np.tile(np.divide(size[::-1], self.frames[index][:2]), 2)

    @cached_property
    def settings(self) -> dict[str, Any]:
        annotations, digest = self.annotations, hashlib.sha256()
        for image, rows in zip(annotations.images, annotations.objects, strict=True):
            digest.update(ascii((image.id, image.width, image.height, rows.tolist())).encode())
        digest.update(ascii(sorted(self.category_map.classes.items())).encode())
        options = self.evaluator.attack.options
        resolved = {name: getattr(options, name) for name in ("method", "loss", *THRESHOLDS)}
        return super().settings | resolved | {"annotations": digest.hexdigest()}
