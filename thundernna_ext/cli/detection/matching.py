"""Pairs an image's confident detections with its objects, for the counts and the pictures."""

from typing import NamedTuple

import numpy as np
from faster_coco_eval import mask

from thundernna_ext.core.boxes import CLASS_COLUMN, CROWD_SCORE, SCORE_COLUMN

MIN_IOU = 0.5


class Matches(NamedTuple):
    """Packed rows. A detection of a crowd region is in none of them."""

    found: np.ndarray  # Detections, each of another object.
    false: np.ndarray  # Detections of no object, of the wrong class, or of an object already found.
    missed: np.ndarray  # Objects.


def match_detections(objects: np.ndarray, detections: np.ndarray, min_score: float) -> Matches:
    detections = detections[detections[:, SCORE_COLUMN] >= min_score]
    masks = assign_detections(objects, detections, np.array([MIN_IOU]))
    is_found, is_in_crowd, is_missed = (each[:, 0] for each in masks)
    return Matches(detections[is_found], detections[~is_found & ~is_in_crowd], objects[is_missed])


def assign_detections(
    objects: np.ndarray, detections: np.ndarray, min_ious: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """COCO's rule: in order, each detection takes the best object that is left, the last on a tie.
    Return, with a column for each of `min_ious`, whether each detection has an object, whether it
    is in a crowd region, and whether each object is missed."""
    is_crowd = objects[:, SCORE_COLUMN] == CROWD_SCORE
    overlaps = mask.iou(*map(convert_to_bbox, (detections, objects)), is_crowd.tolist())
    overlaps = np.reshape(overlaps, (len(detections), len(objects)))
    overlaps = overlaps * (detections[:, [CLASS_COLUMN]] == objects[:, CLASS_COLUMN])
    is_missed = np.repeat(~is_crowd[:, None], len(min_ious), 1)
    is_found = np.zeros((len(detections), len(min_ious)), bool)
    for row in np.flatnonzero((overlaps[:, ~is_crowd] >= min_ious.min()).any(1)):
        candidates = overlaps[row, :, None] * is_missed
        is_found[row] = candidates.max(0) >= min_ious
        best = len(objects) - 1 - candidates[::-1].argmax(0)
        is_missed[best[is_found[row]], is_found[row]] = False
    return is_found, overlaps[:, is_crowd].max(1, initial=0, keepdims=True) >= min_ious, is_missed


def convert_to_bbox(rows: np.ndarray) -> np.ndarray:
    """From packed rows to COCO's x, y, width and height."""
    boxes = rows[:, :4].astype(np.float64)
    boxes[:, 2:] -= boxes[:, :2]
    return boxes
