"""Scores a perturbation, and a random one of the same size, on the held-out images."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from thundernna_ext import UniversalPerturbation
from thundernna_ext.evaluation.report import compute_wilson_interval

from ..job import Job
from ..reporting.examples import create_quota, encode_data_uri
from ..reporting.selection import ExampleQuota, select_diverse
from .holdout import Split, iterate_images, predict_classes


@dataclass
class Scores:
    """Each array has one item for each held-out image."""

    labels: np.ndarray
    clean_predictions: np.ndarray
    target: int | None
    predictions: dict[str, np.ndarray]  # By variant, such as "fitted" or "random_transformed".
    examples: list[dict[str, Any]]

    @property
    def is_attacked(self) -> np.ndarray:
        """An image counts unless it is a success before any perturbation."""
        if self.target is None:
            return self.clean_predictions == self.labels
        return (self.clean_predictions != self.target) & (self.labels != self.target)

    def find_successes(self, variant: str) -> np.ndarray:
        predictions = self.predictions[variant]
        is_fooled = (
            predictions != self.labels if self.target is None else predictions == self.target
        )
        return is_fooled & self.is_attacked

    def summarize_variant(self, variant: str) -> dict[str, Any]:
        """The success rate and its interval are None if no image counts."""
        attacked, succeeded = int(self.is_attacked.sum()), int(self.find_successes(variant).sum())
        return {
            "attacked": attacked,
            "succeeded": succeeded,
            "success_rate": succeeded / attacked if attacked else None,
            "interval": compute_wilson_interval(succeeded, attacked) if attacked else None,
            "accuracy": float((self.predictions[variant] == self.labels).mean()),
        }


def score_perturbation(job: Job, split: Split, fitted: UniversalPerturbation) -> Scores:
    """A patch and its random counterpart get the same placement in each image."""
    seed, held_out = job.arguments.seed, split.held_out
    perturbations = {"fitted": fitted, "random": fitted.randomize(seed)}
    transforms = {"": False, "_transformed": True} if fitted.norm == "patch" else {"": False}
    variants = {
        name + suffix: (perturbation, transform)
        for suffix, transform in transforms.items()
        for name, perturbation in perturbations.items()
    }
    predictions = {name: np.zeros(len(held_out), dtype=np.int64) for name in variants}
    scores = Scores(
        split.labels[held_out], split.predictions[held_out], job.target, predictions, []
    )
    quota = create_quota(job, [])
    for indices, images in iterate_images(job, held_out, "score"):
        rows = np.searchsorted(held_out, indices.numpy())
        for name, (perturbation, transform) in variants.items():
            perturbed = perturbation.apply(images, seed, transform=transform, indices=indices)
            predictions[name][rows] = predict_classes(job, perturbed, indices)
            if name == "fitted":
                _add_examples(job, scores, rows, indices, perturbed, quota)
    scores.examples = select_diverse(scores.examples, lambda example: example["label"])
    return scores


def _add_examples(
    job: Job,
    scores: Scores,
    rows: np.ndarray,
    indices: Tensor,
    perturbed: Tensor,
    quota: ExampleQuota,
) -> None:
    batch_indices = np.flatnonzero(scores.find_successes("fitted")[rows])
    for batch_index in batch_indices.tolist():
        row = rows[batch_index]
        if not quota.admit_label(label := int(scores.labels[row])):
            continue
        scores.examples.append(
            {
                "file": job.names[indices[batch_index]],
                "label": label,
                "picture": encode_data_uri(perturbed[batch_index]),
                "before": job.classes.names[scores.clean_predictions[row]],
                "after": job.classes.names[scores.predictions["fitted"][row]],
            }
        )
