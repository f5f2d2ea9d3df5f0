"""The next steps that a report of `evaluate` or `attack` recommends. Backticks mark code."""

from collections.abc import Iterator
from typing import Any

from ..series import MIN_PERTURBATION
from .finding import count_masked, is_broken, is_near_chance, list_check_outcomes, select_point

# At this count, every 95% interval is within about 3 points of its accuracy.
RECOMMENDED_IMAGE_COUNT = 1000
_MAX_INTERVAL_WIDTH = 0.1


def list_next_steps(summary: dict[str, Any]) -> list[str]:
    """Steps that correct the measurement precede those that act on it."""
    if summary["command"] == "demo":
        return [
            "A few photos show the effect, but measure little. Test your own model on your own "
            "images: `thundernna evaluate IMAGES --model MODEL --eps 1/255 4/255 --out report`."
        ]
    if is_near_chance(summary):
        return [
            "Check that the labels, the class order, the preprocessing and the weights belong to "
            "this model, then repeat the run."
        ]
    steps = [*_generate_measurement_steps(summary), *_generate_model_steps(summary)]
    low, high = select_point(summary)["interval"]
    if high - low > _MAX_INTERVAL_WIDTH and summary["samples"] < RECOMMENDED_IMAGE_COUNT:
        steps.append(
            f"For a more precise figure, use {RECOMMENDED_IMAGE_COUNT:,} images: they leave a "
            "sampling error of about 3 points at most."
        )
    return steps


def _generate_measurement_steps(summary: dict[str, Any]) -> Iterator[str]:
    attack, settings = summary["attack"], summary["settings"]
    if not attack["estimates_robustness"]:
        yield "For a verdict on robustness, run `thundernna evaluate` without `--method`."
    elif attack["method"] == MIN_PERTURBATION:
        yield (
            "Choose the budget that matters for your product, and confirm it with `--eps` and no "
            "`--method`, which also runs the checks."
        )
    elif settings["max_queries"]:
        yield "Repeat the run without `--max-queries`, which limits the attacks and the checks."
    elif count_masked(summary) or not all(list_check_outcomes(summary)):
        yield (
            "Look for rounding, thresholds or randomness in the model, and repeat the run with a "
            "version that lacks them as `--surrogate`."
        )
    if summary["skipped"]:
        yield "Repair or remove the skipped files."
    if settings["labels"] == "predictions":
        yield "Pass the true classes with `--labels`, to measure real accuracy."


def _generate_model_steps(summary: dict[str, Any]) -> Iterator[str]:
    point = select_point(summary)
    if point["fooled"]:
        yield (
            "If an attacker could change your inputs this much, train the model on attacked "
            "images with `thundernna_ext.adversarial_loss`, and compare the two runs with "
            "`thundernna diff`."
        )
    if is_broken(summary, point) or not summary["attack"]["estimates_robustness"]:
        return
    if "median_distance" not in summary:
        yield "To find where the model loses half of its accuracy, test larger budgets."
    yield "To keep this level in later builds, run `thundernna diff --fail-on-regression`."
