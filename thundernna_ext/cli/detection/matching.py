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
    """COCO's rule: from the highest score down, each takes the best object that is left."""
    detections = detections[detections[:, SCORE_COLUMN] >= min_score]
    is_crowd = objects[:, SCORE_COLUMN] == CROWD_SCORE
    overlaps = mask.iou(*map(convert_to_bbox, (detections, objects)), is_crowd.tolist())
    overlaps = np.reshape(overlaps, (len(detections), len(objects)))
    is_match = (overlaps >= MIN_IOU) & (detections[:, [CLASS_COLUMN]] == objects[:, CLASS_COLUMN])
    is_missed, is_found = ~is_crowd, np.zeros(len(detections), bool)
    for row in np.flatnonzero(is_match.any(1)):
        if (is_open := is_match[row] & is_missed).any():
            is_found[row], is_missed[(overlaps[row] * is_open).argmax()] = True, False
    is_false = ~is_found & ~(is_match & is_crowd).any(1)
    return Matches(detections[is_found], detections[is_false], objects[is_missed])


def convert_to_bbox(rows: np.ndarray) -> np.ndarray:
    """From packed rows to COCO's x, y, width and height."""
    return np.hstack([rows[:, :2], rows[:, 2:4].astype(np.float64) - rows[:, :2]])
