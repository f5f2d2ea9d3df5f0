"""The opening of a report of `evaluate` or `attack`: the result, and how far it can be trusted."""

from typing import Any, NamedTuple

from thundernna_ext.evaluation.budgets import format_budget

from .glossary import explain_budget


class Finding(NamedTuple):
    point: dict[str, Any]  # The item of "budgets", or the "worst_case", that it describes.
    statement: str
    scope: str
    reliability: str
    is_reliable: bool


def create_finding(summary: dict[str, Any]) -> Finding:
    point, budgets = select_point(summary), summary["budgets"]
    count, total = point["fooled"] or "none", summary["correct"]
    if not total:
        statement = "The model misclassified every image before any attack."
    elif summary["settings"]["labels"] == "predictions":
        statement = f"Deliberate changes altered the model's answer on {count} of {total} images."
    else:
        statement = (
            f"Deliberate changes fooled the model on {count} of the {total} images that it "
            "otherwise classifies correctly."
        )
    if "eps" in point:
        scope = f"The attacker's budget is {format_budget(point['eps'])}: "
        scope += f"{explain_budget(point['eps'], point['norm'])}."
    else:
        scope = (
            f"For each image, the attacker picks any of the {len(budgets)} threats listed below."
        )
    return Finding(point, statement, scope, *_assess_reliability(summary))


def select_point(summary: dict[str, Any]) -> dict[str, Any]:
    """The worst case of several threats, or the first budget at which the model breaks, or else
    the largest at which the most images are fooled."""
    budgets = summary["budgets"]
    if "worst_case" in summary and len(budgets) > 1:
        return summary["worst_case"]
    most_fooled = max(reversed(budgets), key=lambda each: each["fooled"])
    return next((each for each in budgets if is_broken(summary, each)), most_fooled)


def is_broken(summary: dict[str, Any], point: dict[str, Any]) -> bool:
    return 2 * point["fooled"] >= summary["correct"]


def is_near_chance(summary: dict[str, Any]) -> bool:
    return not summary["correct"] or any("near chance" in note for note in summary["notes"])


def list_check_outcomes(summary: dict[str, Any]) -> list[bool]:
    """Whether each applicable check passed, over all norms."""
    parts = summary["norms"].values() if "norms" in summary else [summary]
    outcomes = (check["passed"] for part in parts for check in part.get("checks", []))
    return [outcome for outcome in outcomes if outcome is not None]


def count_masked(summary: dict[str, Any]) -> int:
    return max(each["masked"] for each in summary["budgets"])


def describe_check_outcomes(summary: dict[str, Any]) -> str:
    outcomes = list_check_outcomes(summary)
    if not outcomes:
        return "No reliability check ran, so the true accuracy under attack may be lower."
    if all(outcomes):
        return f"The measurement passed {len(outcomes)} of {len(outcomes)} reliability checks."
    return (
        f"The measurement failed {outcomes.count(False)} of {len(outcomes)} reliability checks, so "
        "the true accuracy under attack may be lower."
    )


def _assess_reliability(summary: dict[str, Any]) -> tuple[str, bool]:
    if is_near_chance(summary):
        return "Accuracy with no attack is near chance, so this is no verdict on robustness.", False
    if not summary["attack"]["estimates_robustness"]:
        method = summary["attack"]["method"]
        return f"Only one attack ({method}) ran, so this is no proof of robustness.", False
    text, outcomes = describe_check_outcomes(summary), list_check_outcomes(summary)
    if masked_count := count_masked(summary):
        return f"{text} Images on which the attacks reached no verdict: {masked_count}.", False
    return text, bool(outcomes) and all(outcomes)
