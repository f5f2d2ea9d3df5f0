"""Example images for the report, small enough to embed."""

import base64
import io
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor

from thundernna_ext.evaluation import SampleResults, Verdict

from ..inputs.images import convert_to_float, convert_to_image
from ..job import Job

EXAMPLE_COUNT = 6
THUMBNAIL_SIDE = 224


def create_examples(
    job: Job, pixels: Tensor, results: SampleResults, max_count: int
) -> list[dict[str, Any]]:
    """Return up to `max_count` fooled images, each at the smallest budget that fooled it."""
    is_fooled = results.verdicts == Verdict.FOOLED
    rows = is_fooled.any(1).nonzero()[: max(max_count, 0), 0]
    if not len(rows):
        return []
    originals = convert_to_float(pixels[rows])
    adversarial = convert_to_float(results.adversarial[rows])
    budget_indices = is_fooled[rows].int().argmax(1)
    original_tiles, adversarial_tiles = (
        create_tiles(job, images, job.classifier.compute_logits(images), classes)
        for images, classes in (
            (originals, results.clean_predictions[rows]),
            (adversarial, results.predictions[rows, budget_indices]),
        )
    )
    examples = []
    for position, row in enumerate(rows):
        perturbation = adversarial[position] - originals[position]
        gain = 0.5 / float(perturbation.abs().max().clamp(min=1e-12))
        eps = job.series[0].evaluator.budgets[budget_indices[position]]
        examples.append(
            {
                "file": job.names[results.indices[row]],
                "threat": job.threat_name,
                "eps": float(results.distance[row]) if job.finds_distances else eps,
                "original": original_tiles[position],
                "change": {"picture": encode_data_uri(0.5 + gain * perturbation), "gain": gain},
                "adversarial": adversarial_tiles[position],
            }
        )
    return examples


def create_tiles(
    job: Job, images: Tensor, logits: Tensor, classes: Tensor | None = None
) -> list[dict[str, Any]]:
    """Caption each image with its class, by default the one with the largest logit."""
    indices = (logits.argmax(1) if classes is None else classes).tolist()
    return [
        {
            "picture": encode_data_uri(image),
            "class": index,
            "name": job.classes.names[index],
            "confidence": float(probabilities[index]),
        }
        for image, index, probabilities in zip(images, indices, logits.softmax(1), strict=True)
    ]


def encode_data_uri(pixels: Tensor) -> str:
    image, buffer = convert_to_image(pixels), io.BytesIO()
    is_small = max(image.size) <= THUMBNAIL_SIDE
    resample = Image.Resampling.NEAREST if is_small else Image.Resampling.BILINEAR
    thumbnail = ImageOps.contain(image, (THUMBNAIL_SIDE, THUMBNAIL_SIDE), resample)
    thumbnail.save(buffer, "JPEG", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
