"""Runs `demo`, `attack`, `evaluate` or `compare` from start to finish."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from warnings import catch_warnings

import torch

from thundernna_ext import MaskedGradientWarning
from thundernna_ext.evaluation.distributed import enter_distributed_context

from . import demo, gate, paper
from .exit_status import ExitStatus, select_exit_status
from .follow_ups import audit_records
from .inputs.archive import ArchiveDataset
from .inputs.dataset import Dataset, DirectoryDataset, open_directory
from .inputs.model_sources import get_model_path
from .job import Job
from .pipeline import attack_remaining_images
from .reporting import console, pages
from .reporting.results import Results, UnionResults
from .reporting.samples import generate_columns
from .reporting.summary import create_summary
from .storage.checkpoint import Checkpoint
from .storage.directory import OutputDirectory
from .storage.layout import REPORT


def run_command(arguments: Namespace) -> ExitStatus:
    with open_run(arguments, Job) as (job, checkpoint, codecs):
        directory, context = checkpoint.directory, checkpoint.directory.context
        if context.rank == 0:
            console.print_job(job)
        attack_remaining_images(job, checkpoint, codecs)
        jobs, joined = job.split_threats(), checkpoint.load_complete_records()
        all_records = joined.split_threats([each.threat_name for each in jobs])
        all_evidence = [
            audit_records(each, directory, records, codecs)
            for each, records in zip(jobs, all_records, strict=True)
        ]
        # One failing rank makes torchrun stop the others, so only rank 0 reports a status.
        status = ExitStatus.SUCCESS
        if context.rank == 0:
            parts = list(map(Results, jobs, all_records, all_evidence))
            results = UnionResults(job, parts) if arguments.threat else parts[0]
            status = _publish(job, results, directory)
    return status


@contextmanager
def open_run[J: Job](
    arguments: Namespace, job_type: type[J], file_names: Iterable[str] = ()
) -> Iterator[tuple[J, Checkpoint, Executor]]:
    """Validate the inputs, lock the output directory and open its checkpoint. In the block, rank 0
    must publish the results, which include the data files in `file_names`."""
    gate.validate_limits(arguments)
    device = select_device(arguments.device)
    with ExitStack() as stack:
        # The results carry a note on masked gradients, with the total count.
        stack.enter_context(catch_warnings(action="ignore", category=MaskedGradientWarning))
        context = stack.enter_context(enter_distributed_context())
        codecs = stack.enter_context(ThreadPoolExecutor(min(16, os.cpu_count() or 1)))
        dataset = open_dataset(arguments, codecs, stack)
        path = arguments.out or demo.choose_output_directory(arguments.overwrite)
        directory = OutputDirectory(path, context, arguments.overwrite)
        directory.validate_inputs(iterate_input_paths(arguments, dataset))
        stack.enter_context(directory.acquire_lock())
        directory.validate_results()
        for name in file_names:
            directory.validate_file_name(name)
        job = job_type(arguments, dataset, device)
        directory.validate_image_names(job.list_saved_names())
        directory.validate_inputs(iterate_input_paths(arguments, dataset), job.list_saved_names())
        checkpoint = Checkpoint(directory, job)
        checkpoint.resume_or_create()
        yield job, checkpoint, codecs
        context.barrier()  # Until rank 0 has published, every disk's checkpoint may be needed.
        if context.rank and directory.is_owner:
            directory.publish()
        context.barrier()


def select_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda":
            if device.index is None:
                local_rank = int(os.environ.get("LOCAL_RANK", "0"))
                device = torch.device("cuda", local_rank % max(1, torch.cuda.device_count()))
            torch.cuda.set_device(device)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, AttributeError) as error:
        raise ValueError(f"cannot use the device {name!r}; try --device cpu\n  {error}") from error
    return device


def open_dataset(arguments: Namespace, codecs: Executor, stack: ExitStack) -> Dataset:
    if arguments.command == "demo":
        return demo.open_photos(codecs)
    for path in filter(None, [arguments.labels, arguments.classes]):
        if not path.exists() or path.is_dir():
            raise ValueError(f"there is no file {path}")
    if arguments.images.suffix.lower() == ".npz" and arguments.images.is_file():
        if arguments.bit_depth:
            raise ValueError("--bit-depth applies to image files; scale the array to 0..1 instead")
        return ArchiveDataset(arguments.images, arguments.split, stack)
    if arguments.split:
        raise ValueError(f"--split selects arrays in an .npz file, and {arguments.images} is none")
    return open_directory(arguments.images, codecs, arguments.bit_depth)


def iterate_input_paths(arguments: Namespace, dataset: Dataset) -> Iterator[Path]:
    yield from filter(
        None, [dataset.path, arguments.labels, arguments.classes, arguments.checkpoint]
    )
    yield from map(get_model_path, [arguments.model, *arguments.transfer_to, *arguments.surrogate])
    if isinstance(dataset, DirectoryDataset):
        yield from map(dataset.path.joinpath, dataset.names)


def _publish(job: Job, results: Results | UnionResults, directory: OutputDirectory) -> ExitStatus:
    is_comparison = job.arguments.command == "compare"
    profiles = paper.profile_methods(job, results.records) if is_comparison else []
    if job.arguments.command == "demo" and not job.arguments.no_examples:
        results.records.examples = demo.create_targeted_examples(job, results.records)
    summary = create_summary(results, profiles, directory.context.world_size)
    report = pages.render_report(results, summary, profiles)
    directory.stage_results(report, generate_columns(results), summary)
    directory.publish()
    console.print_results(results, summary, directory.path / REPORT)
    return select_exit_status(summary)
