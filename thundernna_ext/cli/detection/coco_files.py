"""The evaluated objects and the detections, in the files that COCO's reference evaluator reads."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from thundernna_ext.core.boxes import CROWD_SCORE
from thundernna_ext.evaluation.budgets import format_budget

from ..storage.layout import DETECTIONS, GROUND_TRUTH
from .annotations import Annotations, Category, ImageEntry
from .matching import convert_to_bbox


def get_detections_name(eps: float | None) -> str:
    """`eps` is None for the clean images."""
    return DETECTIONS.replace("*", "clean" if eps is None else format_budget(eps).replace("/", "_"))


@dataclass
class CocoFiles:
    """Converts packed rows, one array for each image, whose classes index `categories`."""

    images: Sequence[ImageEntry]
    categories: Sequence[Category]

    def encode_objects(self, objects: Sequence[np.ndarray]) -> bytes:
        """With the fields that pycocotools requires, which an annotation file may lack."""
        entries = self._list_entries(objects)
        for number, entry in enumerate(entries, 1):
            area, is_crowd = entry["bbox"][2] * entry["bbox"][3], entry.pop("score") == CROWD_SCORE
            entry |= {"id": number, "area": area, "iscrowd": int(is_crowd)}
        content = {
            "info": {},
            "images": [each.model_dump(exclude_none=True) for each in self.images],
            "categories": [each.model_dump(exclude_none=True) for each in self.categories],
            "annotations": entries,
        }
        return json.dumps(content).encode()

    def encode_detections(self, detections: Sequence[np.ndarray]) -> bytes:
        return json.dumps(self._list_entries(detections)).encode()

    def _list_entries(self, arrays: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        return [
            {"image_id": image.id, "category_id": self.categories[int(category)].id}
            | {"bbox": bbox, "score": score}
            for image, rows in zip(self.images, arrays, strict=True)
            for bbox, (category, score) in zip(
                convert_to_bbox(rows).tolist(), rows[:, 4:].tolist(), strict=True
            )
        ]


def read_ground_truth(directory: Path) -> Annotations:
    images = json.loads((directory / GROUND_TRUTH).read_bytes())["images"]
    return Annotations(directory / GROUND_TRUTH, [each["file_name"] for each in images])


def read_detections(path: Path, annotations: Annotations) -> list[np.ndarray]:
    """The inverse of `CocoFiles.encode_detections`."""
    index_by_id = {each.id: index for index, each in enumerate(annotations.categories)}
    rows_by_image: dict[Any, list[Any]] = {each.id: [] for each in annotations.images}
    for each in json.loads(path.read_bytes()):
        (x, y, width, height), category = each["bbox"], index_by_id[each["category_id"]]
        rows_by_image[each["image_id"]].append(
            [x, y, x + width, y + height, category, each["score"]]
        )
    return [np.reshape(rows, (-1, 6)) for rows in rows_by_image.values()]
