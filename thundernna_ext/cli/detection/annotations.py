"""Reads a COCO annotation file, and pairs its images with the files in a directory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from thundernna_ext.core.boxes import CROWD_SCORE

from ..inputs.dataset import describe_excluded
from ..inputs.discovery import abbreviate_list
from ..inputs.file_index import FileIndex
from ..inputs.table import read_text

type Id = int | str
type Extent = Annotated[FiniteFloat, Field(ge=0)]


class ImageEntry(BaseModel):
    id: Id
    file_name: str
    width: Extent | None = None
    height: Extent | None = None
    sha256: Any = None  # Of the file. Only `diff` reads it, from a run's ground truth.


class Category(BaseModel):
    id: Id
    name: Annotated[str, Field(coerce_numbers_to_str=True)]
    supercategory: Any = None


class _Annotation(BaseModel):
    image_id: Id
    category_id: Id
    bbox: tuple[FiniteFloat, FiniteFloat, Extent, Extent]
    iscrowd: bool | None = None


class _File(BaseModel):
    images: list[ImageEntry]
    categories: list[Category]
    annotations: list[_Annotation]


class Annotations:
    """The images that both the file and the directory have. They are in the order of their ids,
    by which the reference evaluator breaks ties between scores."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self.path, content = path, _parse_file(path)
        self._validate_unique("image id", (str(each.id) for each in content.images))
        self._validate_unique("category id", (str(each.id) for each in content.categories))
        self.categories = content.categories
        entries = sorted(content.images, key=lambda each: (isinstance(each.id, str), each.id))
        files = FileIndex(names)
        pairs = [(files.find_image(each.file_name), each) for each in entries]
        self.indices = [index for index, _ in pairs if index is not None]  # In `names`.
        self.images = [each for index, each in pairs if index is not None]
        missing = [each.file_name for index, each in pairs if index is None]
        if not self.images:
            raise ValueError(
                f"{path} names none of the images: it lists {abbreviate_list(missing) or 'nothing'}"
                f", and the images are {abbreviate_list(names)}"
            )
        self._validate_unique("image file", (names[index] for index in self.indices))
        rows_by_image = self._group_objects(content.annotations)
        self.objects = [np.reshape(rows_by_image[str(each.id)], (-1, 6)) for each in self.images]
        """Packed (core/boxes.py), with indices of `categories` as the classes."""
        self._validate_objects(rows := np.concatenate(self.objects))
        self.used_categories = set(rows[rows[:, 5] != CROWD_SCORE, 4].astype(int).tolist())
        unlisted = [names[i] for i in sorted(set(range(len(names))).difference(self.indices))]
        unknown_ids = sorted(rows_by_image.keys() - {str(each.id) for each in entries})
        self.notes = [
            *describe_excluded("Images that the annotations list but that are missing", missing),
            *describe_excluded("Images that the annotations do not list", unlisted),
            *describe_excluded("Image ids that have objects but no entry", unknown_ids),
            *self._diagnose_boxes(),
        ]

    def _validate_unique(self, noun: str, keys: Iterable[str]) -> None:
        for key, count in Counter(keys).most_common(1):
            if count > 1:
                raise ValueError(f"{self.path} has {count} entries for the {noun} {key}; keep one")

    def _group_objects(self, annotations: Sequence[_Annotation]) -> dict[str, list[list[float]]]:
        index_by_id = {str(each.id): index for index, each in enumerate(self.categories)}
        rows_by_image = defaultdict(list)
        for position, each in enumerate(annotations):
            if (category := index_by_id.get(str(each.category_id))) is None:
                raise ValueError(
                    f"{self.path}: annotations[{position}] has the category_id {each.category_id}, "
                    "which `categories` does not list"
                )
            (x, y, width, height), score = each.bbox, CROWD_SCORE if each.iscrowd else 1
            rows_by_image[str(each.image_id)].append([x, y, x + width, y + height, category, score])
        return rows_by_image

    def _validate_objects(self, rows: np.ndarray) -> None:
        if (rows[:, 5] == CROWD_SCORE).all():
            raise ValueError(f"{self.path} has no object in these images, so AP is undefined")
        if rows[:, :4].max() <= 2:
            raise ValueError(
                f"{self.path} has boxes in fractions of the image; bbox must be x, y, width and "
                "height in pixels"
            )

    def _diagnose_boxes(self) -> list[str]:
        count = 0
        for image, rows in zip(self.images, self.objects, strict=True):
            if image.width and image.height:
                count += int((rows[:, 2:4] / [image.width, image.height] > 1.05).any(1).sum())
        note = (
            f"Boxes that extend beyond their image: {count}. Check that bbox is x, y, width and "
            "height, not two corners."
        )
        return [note] if count else []


def _parse_file(path: Path) -> _File:
    try:
        return _File.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        location = "".join(f"[{e}]" if isinstance(e, int) else f".{e}" for e in first["loc"])
        raise ValueError(
            f"{path} is not a COCO annotation file: {location[1:] or 'top level'}: {first['msg']}. "
            "It needs images (id, file_name), categories (id, name) and annotations (image_id, "
            "category_id, bbox as x, y, width, height)"
        ) from None
