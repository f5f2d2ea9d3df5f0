"""What a detector's run prints, and its report.html."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from thundernna_ext.evaluation.budgets import format_budget
from thundernna_ext.evaluation.report import format_columns

from ..reporting import console
from ..reporting.pages import render_template
from ..reporting.wording import format_percent
from . import wording
from .batches import EXAMPLE_COUNT
from .job import DetectionJob
from .results import DetectionResults

MAX_DRAWN_COUNT = 20  # Of an image's false detections, which can cover it completely.
CAPTION_EXTENT = 15, 6  # In percent of an image's width and height.
RANKED_COUNT, MIN_OBJECT_COUNT = 10, 5  # Categories, and the objects that each needs.


def print_job(job: DetectionJob) -> None:
    categories, classes = job.annotations.categories, job.category_map.classes
    pairs = (f"{categories[i].name} is class {classes[i]}" for i in sorted(classes)[:3])
    console.print_model(job)
    print(f"Categories map to classes {job.category_map.description} ({', '.join(pairs)}).")
    console.print_warnings(job.labels.notes)


def print_results(job: DetectionJob, summary: dict[str, Any], report_path: Path) -> None:
    print(format_columns(format_rows(summary)))
    eps = wording.select_focus(summary)["eps"]
    print(f"At a budget of {format_budget(eps)}: {wording.create_headline(summary)}")
    print(f"Attack: {summary['attack']['description']}. {wording.describe_reliability(summary)}")
    notes = [each for each in summary["notes"] if each not in job.labels.notes]
    console.print_closing_lines(summary | {"notes": notes}, report_path)


def format_rows(summary: dict[str, Any]) -> list[list[str]]:
    clean = {key.removeprefix("clean_"): value for key, value in summary.items()}
    rows = {"clean": clean | {"ap_range": clean["ap"]}}
    rows |= {format_budget(each["eps"]): each for each in summary["budgets"]}
    table = [["budget", "AP", "AP50", "recall", "found", "false"]]
    for name, row in rows.items():
        metrics = (format_percent(row[key]) for key in ("ap_range", "ap50", "recall"))
        table.append([name, *metrics, f"{row['found']}/{summary['objects']}", str(row["false"])])
    return table


def render_page(results: DetectionResults, summary: dict[str, Any]) -> str:
    focus = wording.select_focus(summary)
    position = summary["budgets"].index(focus)
    ranked = [each for each in summary["categories"] if each["objects"] >= MIN_OBJECT_COUNT]
    ranked.sort(key=lambda each: (each["ap"][position], -each["clean_ap"]))
    hides_examples = results.job.arguments.no_examples
    return render_template(
        "detection/evaluate.html",
        summary,
        hides_examples,
        headline=wording.create_headline(summary),
        reliability=wording.describe_reliability(summary),
        next_steps=list(wording.generate_next_steps(summary)),
        rows=format_rows(summary)[1:],
        focus=focus,
        weakest=ranked[:RANKED_COUNT],
        min_object_count=MIN_OBJECT_COUNT,
        examples=[] if hides_examples else list(_create_examples(results)),
    )


def _create_examples(results: DetectionResults) -> Iterator[dict[str, Any]]:
    job, records = results.job, results.records
    for example in sorted(records.examples, key=lambda each: each["index"])[:EXAMPLE_COUNT]:
        row, budget_index = results.indices.index(example["index"]), example["budget_index"]
        frame, panels = records.columns["frame"][row], []
        for picture, position in zip(example["pictures"], (0, budget_index + 1), strict=True):
            matches = results.match_image(row, position)
            drawn = matches._replace(false=matches.false[:MAX_DRAWN_COUNT])
            boxes = {
                k: _compute_box_layout(job, rows, frame) for k, rows in drawn._asdict().items()
            }
            counts = {kind: len(rows) for kind, rows in matches._asdict().items()}
            panels.append({"picture": picture, "boxes": boxes, **counts})
        yield {
            "file": job.names[example["index"]],
            "eps": results.budgets[budget_index],
            "aspect_ratio": frame["width"] / frame["height"],
            "panels": panels,
        }


def _compute_box_layout(
    job: DetectionJob, rows: np.ndarray, frame: dict[str, Any]
) -> list[dict[str, Any]]:
    """`inset` is as in CSS: the distances from the top, right, bottom and left, in percent."""
    corners = (100 * rows[:, :4] / ([frame["width"], frame["height"]] * 2)).clip(0, 100)
    insets = abs(corners[:, [1, 2, 3, 0]] - [0, 100, 100, 0]).round(1)
    # A caption would cover that of an earlier box whose top left corner is this near.
    is_near = (abs(corners[:, None, :2] - corners[:, :2]) < CAPTION_EXTENT).all(2)
    is_covered = np.tril(is_near, -1).any(1)
    return [
        {"inset": inset, "name": job.annotations.categories[int(row[4])].name}
        | {"has_caption": not is_hidden}
        for inset, row, is_hidden in zip(insets.tolist(), rows, is_covered, strict=True)
    ]
