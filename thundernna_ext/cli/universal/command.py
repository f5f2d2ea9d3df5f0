"""Runs `universal` from start to finish."""

import os
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from warnings import catch_warnings

from thundernna_ext import UniversalPerturbation, fit_universal
from thundernna_ext.evaluation.distributed import DistributedContext
from thundernna_ext.universal.schedule import select_epoch_count
from thundernna_ext.universal.settings import parse_budget

from ..commands import iterate_input_paths, open_dataset, select_device
from ..exit_status import ExitStatus
from ..inputs.archive import ArchiveDataset
from ..job import Job
from ..reporting.console import print_job
from ..storage.directory import NEW, OutputDirectory
from ..storage.layout import ARRAY_FILE, PATCH_FILE, SETTINGS
from . import report
from .holdout import Split, create_fit_loader, create_split
from .scoring import score_perturbation


def run_universal(arguments: Namespace) -> ExitStatus:
    _validate_arguments(arguments)
    device = select_device(arguments.device)
    with ExitStack() as stack:
        codecs = stack.enter_context(ThreadPoolExecutor(min(16, os.cpu_count() or 1)))
        dataset = open_dataset(arguments, codecs, stack)
        directory = OutputDirectory(arguments.out, DistributedContext(), arguments.overwrite)
        name = PATCH_FILE if arguments.norm == "patch" else ARRAY_FILE
        directory.validate_inputs(iterate_input_paths(arguments, dataset))
        stack.enter_context(directory.acquire_lock())
        directory.validate_results()
        directory.validate_file_name(name)
        if (directory.path / SETTINGS).exists() and not arguments.overwrite:
            raise ValueError(f"{directory.path} holds an interrupted run; choose another --out")
        job = Job(_create_job_arguments(arguments), dataset, device)
        print_job(job)
        split = create_split(job, arguments.norm, arguments.eps, arguments.holdout)
        if isinstance(dataset, ArchiveDataset):  # The fit reads it in random order.
            dataset.enable_random_access(stack)
        fitted, fit = _fit_perturbation(arguments, job, split)
        directory.discard_progress()
        fitted.save(staged_path := directory.path / NEW / name)
        written = UniversalPerturbation.load(staged_path)
        scores = score_perturbation(job, split, written)
        summary = report.create_summary(arguments, job, split, scores, staged_path, fit)
        page = report.render_page(summary, written, scores, arguments.no_examples)
        directory.stage_results(page, report.generate_columns(job, split, scores), summary)
        directory.publish()
    report.print_results(summary, directory.path)
    return ExitStatus.SKIPPED_IMAGES if split.skipped else ExitStatus.SUCCESS


def _validate_arguments(arguments: Namespace) -> None:
    parse_budget(arguments.eps, arguments.norm)
    if not 0 < arguments.holdout < 1:
        raise ValueError(
            f"--holdout {arguments.holdout:g} leaves no image to "
            f"{'fit' if arguments.holdout > 0 else 'score'}; pass a fraction between 0 and 1"
        )
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("universal runs in one process; start it without torchrun")


def _create_job_arguments(arguments: Namespace) -> Namespace:
    """The job loads the inputs and classifies images. Its own attack never runs, and serves to
    validate the options before the images are read."""
    attack = {"norm": "linf", "eps": [0.0]}
    if arguments.norm != "patch":
        attack = {"norm": arguments.norm, "eps": [arguments.eps]}
    return Namespace(**vars(arguments) | attack | {"method": "fgsm"})


def _fit_perturbation(
    arguments: Namespace, job: Job, split: Split
) -> tuple[UniversalPerturbation, report.FitRecord]:
    epochs = arguments.epochs or select_epoch_count(len(split.fitted))
    print(
        f"Fitting on {len(split.fitted)} images for {epochs} epochs; {len(split.held_out)} are "
        "held out.",
        flush=True,
    )
    classifier, start_time = job.classifier, time.perf_counter()
    options = {name: getattr(arguments, name) for name in ("eps", "norm", "seed", "batch_size")}
    options |= {name: getattr(arguments, name) for name in ("precision", "engine")}
    options |= {name: getattr(classifier, name) for name in ("mean", "std", "output")}
    with catch_warnings(record=True, action="always", category=UserWarning) as caught:
        loader = create_fit_loader(job, split)
        fitted = fit_universal(
            classifier.network, loader, targets=job.target, epochs=epochs, **options
        )
    notes = list(dict.fromkeys(str(each.message) for each in caught))
    return fitted, report.FitRecord(epochs, time.perf_counter() - start_time, notes)
