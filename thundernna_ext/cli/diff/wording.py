"""The sentences and table cells that the console and the page of `diff` share."""

from typing import Any

from thundernna_ext.evaluation.union import WORST_CASE

from ..reporting.glossary import explain_budget
from ..reporting.wording import format_percent
from .paired import POWER
from .regression import (
    has_masked_images,
    is_masking_regression,
    list_comparisons,
    list_masked_falls,
)

HEADINGS = ["before", "after", "change", "95% interval", "p", "gained", "lost"]


def get_metric(summary: dict[str, Any]) -> str:
    return "AP" if summary.get("task") == "detection" else "accuracy"


def get_row_noun(summary: dict[str, Any]) -> str:
    return "budget" if summary["settings"]["norm"] else "threat"


def format_row(comparison: dict[str, Any]) -> list[str]:
    return [
        comparison["name"],
        format_percent(comparison["before_range"]),
        format_percent(comparison["after_range"]),
        f"{100 * comparison['change']:+.1f}",
        " to ".join(f"{100 * limit:+.1f}" for limit in comparison["interval"]),
        f"{comparison['p_value']:.2g}",
        str(comparison["gained"]),
        str(comparison["lost"]),
    ]


def describe_subject(name: str) -> str:
    return {"clean": "with no attack", WORST_CASE: "in the worst case"}.get(name, f"at {name}")


def create_headline(summary: dict[str, Any]) -> str:
    verdict, comparisons = summary["verdict"], list_comparisons(summary)
    metric = get_metric(summary)
    if is_masking_regression(summary):
        return f"Regression: the later run has masked images, so its {metric} is unconfirmed."
    if verdict["fell"]:
        return f"Regression: {metric} fell by more than chance explains."
    if verdict["rose"]:
        return f"Improvement: {metric} rose by more than chance explains, with no significant fall."
    if any(each["gained"] or each["lost"] or each["change"] for each in comparisons):
        count = summary["samples"]
        return f"Inconclusive: {count} images show neither a regression nor an improvement."
    if any(map(has_masked_images, comparisons)):
        return f"Inconclusive: masked images leave the change in {metric} unknown."
    return f"No change: {metric} is the same in both runs, image by image."


def list_details(summary: dict[str, Any]) -> list[str]:
    """The sentences that follow the headline."""
    verdict, metric, sentences = summary["verdict"], get_metric(summary), []
    comparisons = {each["name"]: each for each in list_comparisons(summary)}
    masked_falls = list_masked_falls(summary)
    for verb in "fell", "rose":
        if changes := [
            _describe_change(comparisons[n]) for n in verdict[verb] if n not in masked_falls
        ]:
            sentences.append(f"{metric[0].upper()}{metric[1:]} {verb} {'; '.join(changes)}.")
    if changes := [_describe_change(comparisons[name]) for name in masked_falls]:
        sentences.append(
            f"With masked images counted as not robust, {metric} fell {'; '.join(changes)}. If "
            "they are robust, there is no significant fall."
        )
    estimate = verdict["to_settle"]
    decided = verdict["fell"] + verdict["rose"]
    if names := [n for n, each in comparisons.items() if each["significant"] and n not in decided]:
        sentences.append(
            f"The change {' and '.join(map(describe_subject, names))} would count by itself, "
            f"but chance can explain it among {len(comparisons)} comparisons."
        )
    if any(map(has_masked_images, comparisons.values())):
        sentences.append(
            "The attacks reached no verdict on some images, which count as not robust and never "
            "as evidence of a rise." + " More images do not remove that doubt." * (not estimate)
        )
    if estimate:
        sentences.append(_describe_estimate(estimate))
    mentioned = [*decided, *names, estimate and estimate["name"]]
    if budget := next((each for each in summary["budgets"] if each["name"] in mentioned), None):
        phrase = explain_budget(budget["eps"], budget["norm"])
        sentences.append(f"{budget['name']} is the attacker's budget: {phrase}.")
    return sentences


def _describe_change(comparison: dict[str, Any]) -> str:
    before, after = (format_percent(comparison[key]) for key in ("before", "after"))
    return f"from {before} to {after} {describe_subject(comparison['name'])}"


def _describe_estimate(estimate: dict[str, Any]) -> str:
    size = f"{100 * abs(estimate['change']):.3g}-point"
    count, chance = f"About {estimate['images']:,} images", f"about {POWER:.0%} of the time or more"
    if estimate["name"] is None:
        return f"{count} would settle it, revealing a {size} fall {chance}."
    direction = "fall" if estimate["change"] < 0 else "rise"
    return (
        f"{count} would settle whether the {size} {direction} {describe_subject(estimate['name'])} "
        f"is real: if it is, they show it {chance}."
    )


def list_next_steps(summary: dict[str, Any], is_estimate: bool) -> list[str]:
    """`is_estimate` is whether the runs' attack is strong enough to estimate robustness."""
    verdict, steps = summary["verdict"], []
    if summary["unpaired"]:
        steps.append("Repair or remove the files that only one run could read, and repeat both.")
    if is_masking_regression(summary):
        steps.append(
            "Follow the later run's own report to resolve its masked images, and repeat it."
        )
    elif verdict["fell"]:
        steps.append(
            "Keep the earlier model until the fall is explained. `samples.csv` lists the images "
            "that changed."
        )
    elif estimate := verdict["to_settle"]:
        steps.append(
            f"If a change of that size matters, repeat both runs on about {estimate['images']:,} "
            "images."
        )
    elif verdict["rose"]:
        steps.append("If the later run's own report raises no doubt, make it the new baseline.")
    else:
        steps.append("Read each run's own report: this one shows only how they differ.")
    if not is_estimate:
        steps.append("To compare robustness, use runs of `thundernna evaluate` without `--method`.")
    return steps
