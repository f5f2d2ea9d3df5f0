"""Example images for the report, small enough to embed."""

import base64
import io
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from thundernna_ext.evaluation import SampleResults, Verdict

from ..inputs.images import convert_to_float, convert_to_image
from ..job import Job
from .selection import EXAMPLE_COUNT, ExampleQuota

THUMBNAIL_SIDE = 224


def get_example_label(example: dict[str, Any]) -> int:
    return example["original"]["class"]


def create_quota(job: Job, stored: list[dict[str, Any]]) -> ExampleQuota:
    """The quota of `job`, which has one norm, after the examples that the run has `stored`."""
    own = (each for each in stored if each.get("threat", "") == job.threat_name)
    size = 0 if job.arguments.no_examples else EXAMPLE_COUNT
    return ExampleQuota(map(get_example_label, own), size)


def create_examples(
    job: Job, pixels: Tensor, results: SampleResults, quota: ExampleQuota
) -> list[dict[str, Any]]:
    """Return the fooled images that `quota` admits, each at the smallest budget that fooled it."""
    is_fooled, labels = results.verdicts == Verdict.FOOLED, results.clean_predictions.tolist()
    fooled_rows = is_fooled.any(1).nonzero()[:, 0].tolist()
    examples = []
    for row in filter(lambda row: quota.admit_label(labels[row]), fooled_rows):
        budget_index = int(is_fooled[row].int().argmax())
        eps = job.series[0].evaluator.budgets[budget_index]
        eps = float(results.distance[row]) if job.finds_distances else eps
        pair = torch.stack([convert_to_float(each[row]) for each in (pixels, results.adversarial)])
        classes = [labels[row], int(results.predictions[row, budget_index])]
        examples.append(create_example(job, int(results.indices[row]), eps, pair, classes))
    return examples


def create_example(
    job: Job, index: int, eps: float, pair: Tensor, classes: list[int]
) -> dict[str, Any]:
    """`pair` [2, C, H, W] and `classes` hold the original image, then the adversarial one."""
    pair = convert_to_float(pair)
    original, adversarial = create_tiles(job, pair, job.classifier.compute_logits(pair), classes)
    perturbation = pair[1] - pair[0]
    gain = 0.5 / float(perturbation.abs().max().clamp(min=1e-12))
    return {
        "file": job.names[index],
        "threat": job.threat_name,
        "eps": eps,
        "original": original,
        "change": {"picture": encode_data_uri(0.5 + gain * perturbation), "gain": gain},
        "adversarial": adversarial,
    }


def create_tiles(
    job: Job, images: Tensor, logits: Tensor, classes: list[int] | None = None
) -> list[dict[str, Any]]:
    """Caption each image with its class, by default the one with the largest logit."""
    indices = classes or logits.argmax(1).tolist()
    return [
        {
            "picture": encode_data_uri(image),
            "class": index,
            "name": job.classes.names[index],
            "confidence": float(probabilities[index]),
        }
        for image, index, probabilities in zip(images, indices, logits.softmax(1), strict=True)
    ]


def encode_data_uri(pixels: Tensor, side: int = THUMBNAIL_SIDE) -> str:
    image, buffer = convert_to_image(pixels), io.BytesIO()
    is_small = max(image.size) <= side
    resample = Image.Resampling.NEAREST if is_small else Image.Resampling.BILINEAR
    thumbnail = ImageOps.contain(image, (side, side), resample)
    thumbnail.save(buffer, "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
