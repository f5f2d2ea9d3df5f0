"""What `compare` adds to the success curves: each attack's time and its grid of examples."""

import time
from typing import Any

import torch
from torch import Tensor

from thundernna_ext import Attack

from .job import Job
from .pipeline import group_by_shape
from .reporting.examples import create_tiles
from .reporting.selection import select_diverse
from .series import Series
from .storage.records import Records

TIMED_IMAGE_COUNT, GRID_ROW_COUNT = 50, 3


def profile_methods(job: Job, records: Records) -> list[dict[str, Any]]:
    """Run each method as the paper does: every step, with no early exit."""
    columns = records.columns
    rows = (columns["label"] != columns["clean"]).argsort(stable=True)[:TIMED_IMAGE_COUNT]
    group = group_by_shape(job.load_images(columns["index"][rows]))[0]
    pixels = torch.stack(list(group.values())).to(job.device)
    group_rows = columns["index"].searchsorted(list(group))
    labels = torch.tensor(columns["label"][group_rows], device=job.device)
    samples = [] if job.arguments.no_examples else _load_grid_samples(job, records)
    return [
        _profile_method(job, series, job.convert_to_inputs(pixels, series.space), labels, samples)
        for series in job.series
        if series.space == job.series[0].space
    ]


def _load_grid_samples(job: Job, records: Records) -> list[tuple[Tensor, int]]:
    """Images of different classes and their labels; misclassified ones only if all are."""
    indices, labels = records.columns["index"], records.columns["label"].tolist()
    candidates = (records.columns["clean"] == labels).nonzero()[0].tolist() or range(len(labels))
    rows = select_diverse(candidates, labels.__getitem__, GRID_ROW_COUNT)
    batch = job.load_images(indices[rows])
    return [
        (pixels.to(job.device), labels[row])
        for row, pixels in zip(rows, batch.values(), strict=True)
        if isinstance(pixels, Tensor)
    ]


def _profile_method(
    job: Job, series: Series, images: Tensor, labels: Tensor, samples: list[tuple[Tensor, int]]
) -> dict[str, Any]:
    budgets = series.evaluator.budgets
    attack = Attack(job.classifier.network, **series.evaluator.options | {"early_stop": False})
    eps = torch.tensor([0, *budgets], dtype=torch.float64)
    grid = []
    for image, label in samples:
        copies = job.convert_to_inputs(image, series.space).expand(len(eps), *image.shape)
        adversarial = attack.run(copies, labels.new_full([len(eps)], label), eps=eps).adversarial
        pixels = job.convert_to_pixels(adversarial, series.space)
        grid.append(create_tiles(job, pixels, attack.logits(adversarial)))

    durations: list[float] = []  # The first is a warm-up.
    while len(durations) < 2 or (len(durations) < 10 and sum(durations[1:]) < 1):
        start_time = time.perf_counter()
        attack(images, labels, eps=budgets[-1]).sum().item()  # item() synchronizes with a GPU
        durations.append(time.perf_counter() - start_time)
    return {
        "method": series.method,
        "space": series.space,
        "budgets": budgets,
        "grid": grid,
        "seconds": min(durations) * TIMED_IMAGE_COUNT / len(images),
    }
