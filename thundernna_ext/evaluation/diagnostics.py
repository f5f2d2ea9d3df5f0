"""Notes on totals that indicate wrong labels, masked gradients or a weak attack."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from numbers import Real
from typing import Any

from ..core.options import AttackOptions
from ..core.threat_models import THREAT_MODELS
from .budgets import format_budget
from .report import compute_wilson_interval


def diagnose_labels(label_offsets: Counter[int], class_count: int) -> Iterator[str]:
    """`label_offsets` counts the samples by `label - clean prediction`."""
    sample_count, chance = label_offsets.total(), 1 / class_count
    accuracy = label_offsets[0] / sample_count
    # Near chance: within a tenth of the range from chance to 1, or within sampling error of chance.
    if accuracy > chance + 0.1 * (1 - chance) and (
        accuracy > 0.6 or compute_wilson_interval(label_offsets[0], sample_count)[0] > chance
    ):
        return
    above, below = (label_offsets[offset] / sample_count for offset in (1, -1))
    threshold = max(2 * accuracy, 2 * chance, 0.3)
    if above > max(threshold, below):
        cause = (
            f"The labels look 1-based: {above:.1%} of them are the prediction plus one. "
            "Number the classes from 0."
        )
    elif below > threshold:
        cause = (
            f"The labels are offset by one: {below:.1%} of the predictions are the label plus one, "
            f"so class 0 of the model's {class_count} is probably a background class. Add 1 to "
            "the labels, or drop the first logit."
        )
    else:
        cause = (
            "The likely causes are a class order other than the model's, missing or doubled "
            "normalization, and weights that were not loaded."
        )
    yield (
        f"Clean accuracy is {accuracy:.1%}, near chance ({chance:.1%}), so these figures say "
        f"little about robustness. {cause}"
    )


def describe_masked_samples(
    masked_count: int, sample_count: int, options: Mapping[str, Any]
) -> str:
    if "max_queries" in options:
        return (
            f"max_queries={options['max_queries']} ran out before a verdict on {masked_count} of "
            f"{sample_count} samples, or their gradient is masked. Their robustness is unknown, so "
            "accuracy is a range."
        )
    return (
        f"The gradient is masked, or the output is not finite, for {masked_count} of "
        f"{sample_count} samples. Their robustness is unknown, so accuracy is a range. Look for "
        "rounding, thresholds, saturation or NaN in the model."
    )


def diagnose_attack(
    options: Mapping[str, Any],
    label_counts: Counter[int],
    robust: dict[float, int],
    masked: dict[float, int],
) -> Iterator[str]:
    if masked_count := max(masked.values()):
        yield describe_masked_samples(masked_count, label_counts.total(), options)
    largest_budget = max(robust)
    if _reaches_midpoint(options, largest_budget) and (
        robust[largest_budget] > max(label_counts.values())
    ):
        yield (
            f"A budget of {format_budget(largest_budget)} can turn every image the same gray, yet "
            "several classes survive it. The attack is too weak or the gradient is masked, so the "
            "true accuracy is lower."
        )
    is_rising = any(current > previous for previous, current in pairwise(robust.values()))
    if is_rising and options.get("task") != "detection":  # Its note is about AP.
        yield (
            f"Under method={options.get('method')!r}, accuracy rises with the budget, so the "
            "attack misses examples that exist: its steps overshoot or the gradient is masked. "
            "The default cascade is stronger."
        )


def _reaches_midpoint(options: Mapping[str, Any], eps: float) -> bool:
    """Whether every input can be moved to the center of the bounds."""
    bounds = options.get("bounds", (0, 1))
    return (
        bounds is not None
        and all(isinstance(bound, Real) for bound in bounds)
        and not {"mask", "eps_scale", "is_adversarial"} & options.keys()
        and THREAT_MODELS[options.get("norm", AttackOptions.norm)].is_elementwise
        and 2 * eps >= bounds[1] - bounds[0]
    )
