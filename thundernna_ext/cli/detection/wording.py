"""The sentences about a detector that the console and the HTML pages share."""

from collections.abc import Iterator
from typing import Any

from thundernna_ext.evaluation.detection import MIN_CLEAN_AP50

from ..reporting.advice import RECOMMENDED_IMAGE_COUNT
from ..series import ATTACK_OPTIONS
from .job import DetectionJob

GOALS = {
    "miss": "make the detector miss each object and report objects that are not there",
    "hide": "remove every box from each object",
    "mislabel": "keep a box on each object but give it a wrong class",
    "fabricate": "make the detector report objects that are not there",
}


def describe_attack(job: DetectionJob) -> dict[str, Any]:
    options = job.evaluator.attack.options
    names = *ATTACK_OPTIONS, "score_threshold", "seed"
    settings = {name: value for name in names if (value := getattr(options, name))}
    if job.arguments.surrogate:
        settings["surrogate"] = job.arguments.surrogate[0]
    listed = ", ".join(f"{name}={value}" for name, value in settings.items() if name != "method")
    return {
        "method": options.method,
        "settings": settings,
        "description": f"{options.method} ({listed})",
        "goal": GOALS[options.loss],
    }


def select_focus(summary: dict[str, Any]) -> dict[str, Any]:
    """The smallest budget that halves AP, or else the one with the lowest AP."""
    return min(summary["budgets"], key=lambda each: max(each["ap"], summary["clean_ap"] / 2))


def create_headline(summary: dict[str, Any]) -> str:
    budget = select_focus(summary)
    return (
        f"The detector finds {summary['clean_found']} of {summary['objects']} objects in the "
        f"original images, and {budget['found']} after deliberate changes to them. Its false "
        f"detections go from {summary['clean_false']} to {budget['false']}."
    )


def describe_reliability(summary: dict[str, Any]) -> str:
    if summary["clean_ap50"] < MIN_CLEAN_AP50:
        return "The detector finds little even with no attack, so this is no verdict on it."
    return "One attack ran. A stronger one may do more damage."


def generate_next_steps(summary: dict[str, Any]) -> Iterator[str]:
    """Backticks mark code."""
    if summary["clean_ap50"] < MIN_CLEAN_AP50:
        yield (
            "Check that the categories (`--classes`), the input size (`--size`), the normalization "
            "(`--mean`, `--std`) and the weights belong to this model, then repeat the run."
        )
        return
    if summary["skipped"]:
        yield "Repair or remove the skipped files."
    if any(each["masked"] for each in summary["budgets"]):
        yield "Look for rounding or thresholds in the model, which leave the attack no gradient."
    if summary["samples"] < RECOMMENDED_IMAGE_COUNT:
        yield f"Use more images, such as {RECOMMENDED_IMAGE_COUNT}: on few, AP varies by chance."
    if 2 * select_focus(summary)["ap"] > summary["clean_ap"]:
        yield "To find where the detector loses half of its AP, raise `--eps` and `--steps`."
    else:
        yield (
            "If an attacker could change your inputs this much, train the detector on attacked "
            "images, and compare the two runs with `thundernna diff`."
        )
