"""Reads and classifies every image once, and splits them into a fitted and a held-out part."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from thundernna_ext.universal.patch import validate_patch_fits

from ..inputs.images import convert_to_float
from ..job import Job
from ..pipeline import group_by_shape, report_model_errors

_UNREAD = -1


@dataclass
class Split:
    """Its indices refer to `Job.names`, `labels` and `predictions`."""

    fitted: np.ndarray
    held_out: np.ndarray
    labels: np.ndarray  # The clean predictions, if the images have no labels.
    predictions: np.ndarray
    skipped: dict[int, str]  # The reason why each unreadable image is left out.
    has_one_shape: bool


def create_split(job: Job, norm: str, eps: float, holdout: float) -> Split:
    """Raise before the fit if any image does not suit the perturbation."""
    predictions = np.full(len(job.names), _UNREAD)
    skipped: dict[int, str] = {}
    name_by_shape: dict[torch.Size, str] = {}
    for indices, images in iterate_images(job, np.arange(len(job.names)), "read", skipped):
        name_by_shape.setdefault(images.shape[1:], job.names[indices[0]])
        _validate_shapes(name_by_shape, images, norm, eps)
        predictions[indices.numpy()] = predict_classes(job, images, indices)
    is_read = predictions != _UNREAD
    is_held_out = _select_held_out(job, np.flatnonzero(is_read), holdout)
    return Split(
        np.flatnonzero(is_read & ~is_held_out),
        np.flatnonzero(is_held_out),
        predictions if job.labels.values is None else job.labels.values,
        predictions,
        skipped,
        len(name_by_shape) == 1,
    )


def _validate_shapes(
    name_by_shape: dict[torch.Size, str], images: Tensor, norm: str, eps: float
) -> None:
    if norm == "patch":
        try:
            validate_patch_fits(int(eps), images.shape)
        except ValueError as error:
            raise ValueError(f"{error}, such as {name_by_shape[images.shape[1:]]}") from None
    elif len(name_by_shape) > 1:
        sizes = (f"{name} is {shape[1]}x{shape[2]}" for shape, name in name_by_shape.items())
        raise ValueError(
            f"--norm {norm} requires images of one size, but {' and '.join(sizes)}; pass --size"
        )


def _select_held_out(job: Job, indices: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask over all images. Copies of one file are all fitted or all held out."""
    distinct, groups = np.unique(job.image_checksums[indices], axis=0, return_inverse=True)
    if len(distinct) < 2:
        raise ValueError(
            f"universal requires at least 2 distinct readable images, one to fit and one to score; "
            f"{job.dataset.path} has {len(distinct)}"
        )
    count = min(max(round(fraction * len(distinct)), 1), len(distinct) - 1)
    ranks = np.random.default_rng(job.arguments.seed % 2**64).permutation(len(distinct))
    is_held_out = np.zeros(len(job.names), dtype=bool)
    is_held_out[indices] = ranks[groups.ravel()] < count
    return is_held_out


def iterate_images(
    job: Job, indices: np.ndarray, title: str, skipped: dict[int, str] | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield indices and their float images on the device, in batches of one shape. An unreadable
    image is added to `skipped`, or else is an error."""
    with tqdm(desc=title, total=len(indices), unit="image", leave=False, disable=None) as bar:
        for batch_indices in batched(indices.tolist(), job.batch_size):
            batch = job.load_images(batch_indices)
            for index, reason in batch.items():
                if isinstance(reason, str) and skipped is not None:
                    skipped[index] = reason
                else:
                    _require_pixels(job, index, reason)
            for group in group_by_shape(batch):
                pixels = torch.stack(list(group.values())).to(job.device)
                yield torch.tensor(list(group)), convert_to_float(pixels)
            bar.update(len(batch_indices))


def predict_classes(job: Job, images: Tensor, indices: Tensor) -> np.ndarray:
    with report_model_errors(job, images, indices):
        return job.series[0].evaluator.attack.logits(images).argmax(1).cpu().numpy()


def create_fit_loader(job: Job, split: Split) -> DataLoader[Any]:
    return DataLoader(_FittedImages(job, split), job.batch_size if split.has_one_shape else 1)


class _FittedImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, job: Job, split: Split) -> None:
        self.job, self.split = job, split

    def __len__(self) -> int:
        return len(self.split.fitted)

    def __getitems__(self, rows: list[int]) -> list[tuple[Tensor, int]]:
        """DataLoader's batched access, so that the job's threads decode the images."""
        batch = self.job.load_images(self.split.fitted[rows])
        return [
            (convert_to_float(_require_pixels(self.job, index, image)), self.split.labels[index])
            for index, image in batch.items()
        ]


def _require_pixels(job: Job, index: int, image: Tensor | str) -> Tensor:
    if isinstance(image, str):
        raise ValueError(f"{job.names[index]} became unreadable during the run: {image}")
    return image
