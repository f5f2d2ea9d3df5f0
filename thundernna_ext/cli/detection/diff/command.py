"""Writes and prints the comparison of two detectors' runs."""

from argparse import Namespace
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from thundernna_ext.core.boxes import SCORE_COLUMN

from ...diff.changes import describe_run
from ...diff.command import create_page_values, open_diff_directory, print_diff
from ...diff.regression import FALSE_ALARM_RATE
from ...exit_status import ExitStatus
from ...reporting.pages import render_template
from ...reporting.samples import escape_formula
from ...reporting.summary import RESULTS_FORMAT
from ...storage.layout import Column
from .changes import Comparison, assess_changes
from .permutation import compute_min_image_count
from .runs import Run, list_caveats, pair_images, read_run


def run_detection_diff(arguments: Namespace) -> ExitStatus:
    before, after = read_run(arguments.before), read_run(arguments.after)
    objects, runs = pair_images(before, after), {"before": before, "after": after}
    budgets = [None, *(eps for eps in after.budgets if eps in before.budgets)]
    level = FALSE_ALARM_RATE / len(budgets)  # Bonferroni's correction.
    settings, notes = after.summary["settings"], list_caveats(before, after)
    image_count = sum((rows[:, SCORE_COLUMN] > 0).any() for rows in objects.values())
    if image_count < (min_count := compute_min_image_count(level)):
        requirement = f"{min_count} or more images with objects, and the runs share {image_count}"
        if arguments.fail_on_regression or not image_count:
            raise ValueError(f"a test for a regression needs {requirement}; evaluate more images")
        notes.append(f"A change can be tested only on {requirement}.")
    with open_diff_directory(arguments) as directory:
        progress = tqdm(budgets, unit="budget", leave=False, disable=None)
        comparisons = [Comparison([before, after], objects, eps, level) for eps in progress]
        summary = {
            "format": RESULTS_FORMAT,
            "command": "diff",
            "task": "detection",
            "samples": len(objects),
            "unpaired": len(before.objects.keys() ^ after.objects.keys()),
            **{name: describe_run(run.path, run.summary) for name, run in runs.items()},
            "clean": comparisons[0].summarize(),
            "budgets": [each.summarize() | {"norm": settings["norm"]} for each in comparisons[1:]],
            "attack": after.summary["attack"],
            "notes": notes,
            "settings": {name: settings[name] for name in ("norm", "labels", "score_threshold")},
            "verdict": assess_changes(comparisons, len(objects), level),
        }
        values = create_page_values(arguments, summary, is_estimate=True) | {
            "has_failed_check": False
        }
        page = render_template("detection/diff.html", summary, arguments.no_examples, **values)
        directory.stage_results(page, _generate_columns(after, list(objects), comparisons), summary)
        directory.publish()
    return print_diff(arguments, summary)


def _generate_columns(
    run: Run, files: Sequence[str], comparisons: Sequence[Comparison]
) -> Iterator[Column]:
    """samples.csv lists the images in which the number of found objects changed."""
    counts = np.array([each.found_counts for each in comparisons])
    rows = np.flatnonzero((counts[:, 0] != counts[:, 1]).any(0)).tolist()
    ids = {each.file_name: str(each.id) for each in run.annotations.images}
    yield "file", (escape_formula(files[row]) for row in rows)
    yield "image_id", (escape_formula(ids[files[row]]) for row in rows)
    for comparison, pair in zip(comparisons, counts, strict=True):
        for name, cells in zip(("before", "after"), pair, strict=True):
            yield f"found_{name}@{comparison.name}", cells[rows]
