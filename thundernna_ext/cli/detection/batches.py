"""Attacks a batch, and keeps each image's detections in the records of the checkpoint."""

import base64
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thundernna_ext.evaluation import SampleResults, Verdict
from thundernna_ext.evaluation.detection import list_detections

from ..job import Batch
from ..pipeline import group_by_shape, report_model_errors
from ..reporting.examples import encode_data_uri
from ..storage.records import Records, merge_records
from .job import DetectionJob
from .matching import match_detections

EXAMPLE_COUNT = 4
EXAMPLE_SIDE = 640


def attack_batch(job: DetectionJob, batch: Batch) -> tuple[Records, dict[str, Tensor]]:
    """Return the batch's records, and the images to save by name."""
    parts = [Records(skipped={i: each for i, each in batch.items() if isinstance(each, str)})]
    adversarial = {}
    batches = [batch] if job.takes_batches else [{index: batch[index]} for index in batch]
    for group in chain.from_iterable(map(group_by_shape, batches)):
        pixels = torch.stack(list(group.values())).to(job.device)
        indices, size = torch.tensor(list(group)), tuple(pixels.shape[2:])
        labels = [job.create_labels(index, size) for index in group]
        with report_model_errors(job, pixels, indices):
            results = job.evaluator.evaluate_batch(pixels, labels, indices)
        parts.append(records := _create_records(job, results, size))
        for row, index in enumerate(group):
            if job.output_names:
                adversarial[job.get_output_name(index)] = results.adversarial[row].cpu()
            clean = decode_detections(records.columns["detections"][row])[0]
            # The groups of one size are not in the order of the indices.
            earlier_count = sum(each < index for each in job.example_indices)
            if earlier_count < EXAMPLE_COUNT and _has_found_object(job, index, clean):
                records.examples.append(_create_example(job, pixels, results, row))
                job.example_indices.append(index)
    return merge_records(parts), adversarial


def _create_records(job: DetectionJob, results: SampleResults, size: tuple[int, ...]) -> Records:
    indices, cells = results.indices.numpy(), []
    for index, _, all_detections, _ in list_detections(results):
        arrays = (job.convert_detections(index, size, each) for each in all_detections)
        # NumPy keeps a dict as one cell, whatever the lengths in it.
        cells.append({"rows": [base64.b64encode(e.astype("<f4").data).decode() for e in arrays]})
    names = "verdicts", "gradient_passes", "forward_passes"
    columns = {name: getattr(results, name).numpy() for name in names} | {
        "index": indices,
        "batch": indices if results.is_independent else np.full_like(indices, indices[0]),
        "detections": np.array(cells),
        "frame": np.array([job.frames[index]._asdict() for index in indices]),
    }
    return Records(columns, notes=list(results.notes))


def decode_detections(cell: dict[str, list[str]]) -> list[np.ndarray]:
    """An image's packed detections: clean, and at each budget."""
    return [np.frombuffer(base64.b64decode(each), "<f4").reshape(-1, 6) for each in cell["rows"]]


def _has_found_object(job: DetectionJob, index: int, detections: np.ndarray) -> bool:
    objects, min_score = job.annotations.objects[index], job.settings["score_threshold"]
    return len(match_detections(objects, detections, min_score).found) > 0


def _create_example(
    job: DetectionJob, pixels: Tensor, results: SampleResults, row: int
) -> dict[str, Any]:
    """`results.adversarial` is from the smallest budget that reached the goal, else the largest."""
    verdicts = results.verdicts[row].tolist()
    is_fooled = Verdict.FOOLED in verdicts
    images = pixels[row], results.adversarial[row]
    return {
        "index": int(results.indices[row]),
        "budget_index": verdicts.index(Verdict.FOOLED) if is_fooled else len(verdicts) - 1,
        "pictures": [encode_data_uri(each, EXAMPLE_SIDE) for each in images],
    }
