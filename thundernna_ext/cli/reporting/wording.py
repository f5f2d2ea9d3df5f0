"""Sentences and number formats that the console and the HTML pages share."""

from collections.abc import Sequence
from typing import Any

from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation.budgets import format_budget, format_threat


def format_percent(value: float | Sequence[float]) -> str:
    """Format a fraction, or a range of two; a range of equal ends is one value."""
    values = value if isinstance(value, Sequence) else [value]
    return " to ".join(dict.fromkeys(f"{each:.1%}" for each in values))


def format_distance(distance: float, norm: str) -> str:
    if THREAT_MODELS[norm].is_discrete:
        return f"{distance:.0f}"
    return f"{distance * 255:.3g}/255" if THREAT_MODELS[norm].is_elementwise else f"{distance:.3g}"


def create_headline(summary: dict[str, Any]) -> str:
    """Say where the model breaks: where half of its correct predictions are lost."""
    budgets, attack = summary["budgets"], summary["attack"]
    clean = f"Clean accuracy is {format_percent(summary['clean_accuracy'])}."
    if not summary["correct"]:
        return f"{clean} There is no correct prediction to attack."

    def describe_point(index: int, prefix: str = "") -> str:
        point = budgets[index]
        return f"{format_percent(point['accuracy_range'])} at {prefix}{format_budget(point['eps'])}"

    under = "" if attack["estimates_robustness"] else f" under {attack['method']} alone"
    if "worst_case" in summary:
        text = (
            f"{clean} Accuracy{under} is {format_percent(summary['worst_case']['accuracy_range'])}"
        )
        weakest = min(budgets, key=lambda each: each["accuracy_range"])
        threat = format_threat(weakest["norm"], weakest["eps"])
        if len(budgets) == 1:
            return f"{text} at {threat}."
        return (
            f"{text} in the worst case of {len(budgets)} threats. The strongest of them, {threat}, "
            f"leaves {format_percent(weakest['accuracy_range'])}."
        )
    if summary.get("median_distance") is not None:
        distance = format_distance(summary["median_distance"], summary["settings"]["norm"])
        return f"{clean} The model breaks at {distance}, the budget that halves its accuracy."
    if len(budgets) == 1:
        return f"{clean} Accuracy{under} is {describe_point(0, 'a budget of ')}."
    index = next((i for i, b in enumerate(budgets) if 2 * b["fooled"] >= summary["correct"]), None)
    if index is None:
        return (
            f"{clean} No measured budget is shown to halve it{under}: accuracy is still "
            f"{describe_point(-1)}."
        )
    breaking = format_budget(budgets[index]["eps"])
    if index == 0:
        return (
            f"{clean} The model breaks{under} at or below {breaking}, the smallest budget "
            f"measured: accuracy is already {describe_point(0)}."
        )
    return (
        f"{clean} The model breaks{under} between {format_budget(budgets[index - 1]['eps'])} and "
        f"{breaking}: accuracy falls from {describe_point(index - 1)} to {describe_point(index)}."
    )


def describe_target(target: dict[str, Any]) -> str:
    return (
        "The attack reached the target class {name} on {succeeded} of the {attacked} images of "
        "other classes ({success_rate:.1%}).".format(**target)
    )
