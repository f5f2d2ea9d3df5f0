"""A detector's output and its labels, as tensors with one row for each image.

Objects are packed as [N, K, 6]: x1, y1, x2, y2 in pixels, the class, and a score. A labeled object
has the score 1, a crowd region -1, and padding the class -1 and the score 0.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

CLASS_COLUMN, SCORE_COLUMN, CROWD_SCORE = 4, 5, -1
MAX_DETECTION_COUNT = 1000
_ROW_MULTIPLE = 128  # Labels of most images then have one shape, so that batches can be joined.
_LABEL_FORMAT = '{"boxes": [K, 4] as x1, y1, x2, y2 in pixels, "labels": [K]}'


class DetectorOutput(NamedTuple):
    logits: Tensor  # [N, Q, C]: the log-odds of each class, for each candidate before suppression.
    boxes: Tensor  # [N, Q, 4]
    sizes: Tensor  # [N, 2] int64: the width and the height of each image.
    detections: Tensor | None  # Packed. None if the model leaves suppression to its caller.


def get_comparable_output(output: Any) -> Any:
    """What two passes must agree on. Rounding may reorder a detector's candidates."""
    if isinstance(output, DetectorOutput):
        return output.logits.amax(2).sort(1).values
    return output


def pad_objects(objects: Tensor, row_count: int) -> Tensor:
    """One image's [K, 6] objects, padded or truncated to `row_count`."""
    padded = functional.pad(objects, (0, 0, 0, row_count - len(objects)))
    padded[len(objects) :, CLASS_COLUMN] = -1
    return padded


def pack_detections(boxes: Tensor, classes: Tensor, scores: Tensor) -> Tensor:
    """One image's detections, from the highest score down."""
    columns = boxes.float(), classes[:, None].float(), scores[:, None].float()
    order = scores.argsort(descending=True, stable=True)
    return pad_objects(torch.cat(columns, 1).detach()[order], MAX_DETECTION_COUNT)


def unpack_detections(packed: Tensor) -> list[dict[str, Tensor]]:
    """torchvision's format."""
    return [
        {
            "boxes": rows[:, :4],
            "labels": rows[:, CLASS_COLUMN].long(),
            "scores": rows[:, SCORE_COLUMN],
        }
        for rows in (each[each[:, CLASS_COLUMN] >= 0] for each in packed)
    ]


def describes_objects(labels: Any) -> bool:
    first = labels[0] if isinstance(labels, list | tuple) and labels else labels
    return isinstance(first, Mapping) and not {"boxes", "bbox", "image_id"}.isdisjoint(first)


def pack_labels(name: str, labels: Any, sample_count: int) -> Tensor:
    """float64, from a dict for each image, a collated dict, or packed objects."""
    if isinstance(labels, Tensor) and labels.dim() == 3 and labels.shape[::2] == (sample_count, 6):
        packed = labels.detach().to(torch.float64, copy=True)
    else:
        images = [
            _read_objects(f"{name}[{index}]", each)
            for index, each in enumerate(_split_images(name, labels, sample_count))
        ]
        count = -(-max([1, *map(len, images)]) // _ROW_MULTIPLE) * _ROW_MULTIPLE
        rows = [pad_objects(each, count) for each in images]
        packed = torch.stack(rows) if rows else torch.empty(0, count, 6, dtype=torch.float64)
    is_inverted = (packed[..., 2:4] < packed[..., :2]).any(2) & (packed[..., SCORE_COLUMN] == 1)
    if len(invalid := (is_inverted | ~packed.isfinite().all(2)).nonzero()):
        index, row = invalid[0].tolist()
        raise ValueError(
            f"{name}[{index}] has the box {packed[index, row, :4].tolist()}, which is not x1, y1, "
            "x2, y2: convert widths and heights with torchvision.ops.box_convert"
        )
    return packed


def _split_images(name: str, labels: Any, sample_count: int) -> Sequence[Any]:
    if isinstance(labels, Mapping):
        if getattr(labels.get("boxes"), "ndim", 2) == 3:
            keys = labels.keys() & {"boxes", "labels", "scores", "iscrowd"}
            labels = [{key: labels[key][i] for key in keys} for i in range(len(labels["boxes"]))]
        elif sample_count == 1 or name == "targets":
            labels = [labels] * sample_count
    if not isinstance(labels, list | tuple) or len(labels) != sample_count:
        found = f"{len(labels)}" if isinstance(labels, list | tuple) else type(labels).__name__
        raise ValueError(
            f'task="detection" requires {name} to be a list with one {_LABEL_FORMAT} for each of '
            f"the {sample_count} images, got {found}"
        )
    return labels


def _read_objects(name: str, objects: Any) -> Tensor:
    if isinstance(objects, Mapping) and objects.keys() == {"image_id"}:  # torchvision's COCO
        objects = {"boxes": [], "labels": []}
    if not isinstance(objects, Mapping) or not {"boxes", "labels"} <= objects.keys():
        found = f"the keys {list(objects)}" if isinstance(objects, Mapping) else f"{objects!r:.60}"
        raise ValueError(f"{name} must be {_LABEL_FORMAT}, got {found}")
    box_format = getattr(getattr(objects["boxes"], "format", None), "name", "XYXY")
    if box_format != "XYXY":
        raise ValueError(f"{name} has boxes in the format {box_format}: convert them to XYXY")
    boxes, classes, scores, is_crowd = (
        _convert_column(name, key, objects.get(key, default))
        for key, default in (("boxes", ()), ("labels", ()), ("scores", 1), ("iscrowd", 0))
    )
    boxes, shape = boxes if boxes.numel() else boxes.reshape(0, 4), classes.shape
    if (
        len(shape) != 1
        or boxes.shape != (*shape, 4)
        or {scores.shape, is_crowd.shape} - {(), shape}
    ):
        raise ValueError(
            f"{name} must be {_LABEL_FORMAT}, got boxes of shape {tuple(boxes.shape)} and labels "
            f"of shape {tuple(shape)}; scores and iscrowd need K values too"
        )
    if ((classes < 0) | (classes.frac() != 0)).any():
        raise ValueError(f"{name} must hold class indices, got {classes.tolist()!r:.60}")
    scores = torch.where(is_crowd != 0, CROWD_SCORE, scores).expand(shape)
    return torch.cat([boxes, classes[:, None], scores[:, None]], 1)


def _convert_column(name: str, key: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().as_subclass(Tensor).to("cpu", torch.float64)
    try:
        return torch.from_numpy(np.array(values, dtype=np.float64))
    except (TypeError, ValueError):
        raise TypeError(f"{name}[{key!r}] must hold numbers, got {values!r:.60}") from None
