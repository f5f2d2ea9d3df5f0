"""Runs `evaluate` on a detector from start to finish."""

from argparse import Namespace
from functools import partial

from ..commands import open_run
from ..exit_status import ExitStatus, select_exit_status
from ..pipeline import attack_remaining_images
from ..storage.directory import OutputDirectory
from ..storage.layout import GROUND_TRUTH, REPORT
from . import report
from .batches import attack_batch
from .coco_files import get_detections_name
from .job import DetectionJob
from .results import DetectionResults


def run_detection(arguments: Namespace) -> ExitStatus:
    status = ExitStatus.SUCCESS
    file_names = [GROUND_TRUTH, *map(get_detections_name, [None, *arguments.eps])]
    with open_run(arguments, DetectionJob, file_names) as (job, checkpoint, codecs):
        directory = checkpoint.directory
        if directory.context.rank == 0:
            report.print_job(job)
        attack_remaining_images(job, checkpoint, codecs, partial(attack_batch, job))
        records = checkpoint.load_complete_records()
        if directory.context.rank == 0:
            status = _publish(DetectionResults(job, records), directory)
    return status


def _publish(results: DetectionResults, directory: OutputDirectory) -> ExitStatus:
    summary = results.create_summary(directory.context.world_size)
    summary["files"] = directory.stage_data_files(results.encode_files())
    page = report.render_page(results, summary)
    directory.stage_results(page, results.generate_columns(), summary)
    directory.publish()
    report.print_results(results.job, summary, directory.path / REPORT)
    return select_exit_status(summary)
