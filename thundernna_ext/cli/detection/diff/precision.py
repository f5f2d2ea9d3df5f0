"""COCO's AP of two runs with some images' detections swapped. Each image is matched only once."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from thundernna_ext.core.boxes import CLASS_COLUMN, SCORE_COLUMN
from thundernna_ext.evaluation.detection import count_objects

from ..matching import assign_detections

IOU_THRESHOLDS, RECALL_THRESHOLDS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
MAX_DETECTION_COUNT = 100  # Of one class in one image.
MAX_AREA = 1e10
CHUNK_ELEMENT_COUNT = 2**19  # Limits the memory of the [resample, detection] arrays.


class PairedDetections:
    """The arguments have one packed array for each image."""

    def __init__(
        self,
        objects: Sequence[np.ndarray],
        before: Sequence[np.ndarray],
        after: Sequence[np.ndarray],
    ) -> None:
        # Whether a swap changes an image's detections, and whether it has objects to find.
        differs = ~np.array(list(map(np.array_equal, before, after)))
        self.priorities = differs * np.array([1 + (e[:, SCORE_COLUMN] > 0).any() for e in objects])
        parts = list(map(_match_image, [*objects, *objects], [*before, *after]))
        # A source is an image in one run: its index, plus the image count for `after`.
        sources = np.repeat(np.arange(len(parts)), [len(each[0]) for each in parts])
        classes, scores, is_true, is_ignored = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((sources % len(objects), -scores))
        self.categories, classes = [], classes[order]
        for category, count in count_objects(objects).items():
            indices = order[classes == category]
            self.categories.append((sources[indices], is_true[indices], is_ignored[indices], count))

    def compute_aps(self, swaps: np.ndarray) -> np.ndarray:
        """[2, R]: the AP before and after, for each row of the [R, N] booleans `swaps`."""
        in_after = np.hstack([swaps, ~swaps])
        selections = np.vstack([~in_after, in_after])
        aps = [_compute_category_ap(selections, *each) for each in self.categories]
        return np.mean(aps, 0).reshape(2, -1)

    def compute_changes(self, swaps: np.ndarray) -> np.ndarray:
        """With the sum of both APs scaled to that of the first row. False detections cost a run
        without true ones nothing, so swapping them would otherwise exceed even a total failure."""
        before, after = self.compute_aps(swaps)
        totals = (before + after).clip(np.finfo(float).tiny)
        return (after - before) / totals * totals[0]


def _match_image(objects: np.ndarray, detections: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each detection's class and score, and at each IoU threshold if it is true or ignored."""
    rows = detections[np.lexsort((-detections[:, SCORE_COLUMN], detections[:, CLASS_COLUMN]))]
    ranks = np.arange(len(rows)) - rows[:, CLASS_COLUMN].searchsorted(rows[:, CLASS_COLUMN])
    rows = rows[ranks < MAX_DETECTION_COUNT]
    is_true, is_in_crowd, _ = assign_detections(objects, rows, IOU_THRESHOLDS)
    areas = (rows[:, 2:4] - rows[:, :2]).prod(1, keepdims=True)
    is_ignored = ~is_true & (is_in_crowd | (areas < 0) | (areas > MAX_AREA))
    return rows[:, CLASS_COLUMN], rows[:, SCORE_COLUMN], is_true, is_ignored


def _compute_category_ap(
    selections: np.ndarray,
    sources: np.ndarray,
    is_true: np.ndarray,
    is_ignored: np.ndarray,
    object_count: int,
) -> np.ndarray:
    """For each row of `selections`, which marks sources. The detections descend by score."""
    # By the count of true detections: the number of recall thresholds that the last one reaches.
    recalls = np.arange(1, object_count + 1) / object_count
    weights = np.bincount(recalls.searchsorted(RECALL_THRESHOLDS) + 1).astype(np.float32)
    totals, source_count = np.zeros(len(selections)), selections.shape[1]
    # Most detections are false at every threshold, so only their count between others matters.
    rows = np.flatnonzero((is_true | is_ignored).any(1))
    segments = rows.searchsorted(np.arange(len(sources)))
    segment_counts = sparse.csr_array(
        (np.ones(len(sources), np.int32), (segments, sources)), (len(rows) + 1, source_count)
    )
    sources, is_true, is_ignored = sources[rows], is_true[rows], is_ignored[rows]
    chunk_size = max(1, CHUNK_ELEMENT_COUNT // max(1, len(rows)))
    for start in range(0, len(selections), chunk_size):
        chunk = selections[start : start + chunk_size]
        ranks = np.ascontiguousarray((segment_counts @ chunk.T).T).cumsum(1, np.int32)
        for true_rows, ignored_rows in zip(
            *(map(np.flatnonzero, e.T) for e in (is_true, is_ignored)), strict=True
        ):
            is_selected, counts = chunk.take(sources[true_rows], 1), ranks.take(true_rows, 1)
            if len(ignored_rows):
                ignored = chunk.take(sources[ignored_rows], 1).cumsum(1, np.int32)
                counts -= np.pad(ignored, ((0, 0), (1, 0)))[:, ignored_rows.searchsorted(true_rows)]
            true_counts = is_selected.cumsum(1, np.int32)
            precision = np.maximum.accumulate((true_counts / counts.clip(1))[:, ::-1], 1)[:, ::-1]
            totals[start : start + chunk_size] += (
                precision * weights.take(true_counts * is_selected)
            ).sum(1)
    return totals / (len(IOU_THRESHOLDS) * len(RECALL_THRESHOLDS))
