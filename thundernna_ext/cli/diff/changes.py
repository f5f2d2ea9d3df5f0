"""What changed between two comparable runs: the contents of the comparison's results.json."""

from typing import Any

import numpy as np

from thundernna_ext.evaluation import Verdict

from ..reporting.summary import RESULTS_FORMAT
from .paired import compute_mcnemar_p_value, compute_tango_interval
from .runs import Run, find_common_budgets, list_caveats

SIGNIFICANCE_LEVEL = 0.05


def summarize_changes(before: Run, after: Run) -> dict[str, Any]:
    clean = (np.where(run.is_correct, Verdict.ROBUST, Verdict.WRONG) for run in (before, after))
    budgets = [
        {"eps": eps, **compare_verdicts(before.get_verdicts(eps), after.get_verdicts(eps))}
        for eps in find_common_budgets(before, after)
    ]
    focus = max(budgets, key=lambda each: (abs(each["change"]), each["gained"] + each["lost"]))
    return {
        "format": RESULTS_FORMAT,
        "command": "diff",
        "samples": len(before.files),
        "before": _describe_run(before),
        "after": _describe_run(after),
        "clean": compare_verdicts(*clean),
        "budgets": budgets,
        "focus_eps": focus["eps"],
        "classes": _compare_classes(before, after, focus["eps"]),
        "notes": list_caveats(before, after),
        "settings": {key: after.settings[key] for key in ("norm", "labels")},
    }


def compare_verdicts(before: np.ndarray, after: np.ndarray) -> dict[str, Any]:
    """Masked images count as not robust, and widen the interval to cover either outcome."""
    certain_before, certain_after = before == Verdict.ROBUST, after == Verdict.ROBUST
    possible_before, possible_after = before >= Verdict.MASKED, after >= Verdict.MASKED
    gained, lost = _count_discordant(certain_before, certain_after)
    worst_case = _count_discordant(possible_before, certain_after)
    best_case = _count_discordant(certain_before, possible_after)
    is_gain, is_loss = worst_case[0] > worst_case[1], best_case[0] < best_case[1]
    p_value = 1.0
    if is_gain or is_loss:
        p_value = compute_mcnemar_p_value(*(worst_case if is_gain else best_case))
    return {
        "before": float(certain_before.mean()),
        "after": float(certain_after.mean()),
        "before_range": (float(certain_before.mean()), float(possible_before.mean())),
        "after_range": (float(certain_after.mean()), float(possible_after.mean())),
        "change": (gained - lost) / len(before),
        "interval": (
            compute_tango_interval(*worst_case, len(before))[0],
            compute_tango_interval(*best_case, len(before))[1],
        ),
        "p_value": p_value,
        "significant": p_value < SIGNIFICANCE_LEVEL,
        "gained": gained,
        "lost": lost,
    }


def _count_discordant(before: np.ndarray, after: np.ndarray) -> tuple[int, int]:
    return int((after & ~before).sum()), int((before & ~after).sum())


def _compare_classes(before: Run, after: Run, eps: float) -> list[dict[str, Any]]:
    """List the classes in which an image changed, by the size of the net change."""
    was_robust, is_robust = (run.get_verdicts(eps) == Verdict.ROBUST for run in (before, after))
    sizes = np.bincount(after.labels)
    old, new, gained, lost = (
        np.bincount(after.labels[mask], minlength=len(sizes)).tolist()
        for mask in (was_robust, is_robust, is_robust & ~was_robust, was_robust & ~is_robust)
    )
    classes = [
        {
            "class": label,
            "name": after.label_names[label],
            "images": size,
            "before": old[label] / size,
            "after": new[label] / size,
            "gained": gained[label],
            "lost": lost[label],
        }
        for label, size in enumerate(sizes.tolist())
        if gained[label] or lost[label]
    ]
    return sorted(classes, key=lambda each: -abs(each["gained"] - each["lost"]))


def _describe_run(run: Run) -> dict[str, Any]:
    return {
        "directory": str(run.path),
        "model": run.settings["model"],
        "weights": run.settings["weights"],
        "preprocessing": run.summary.get("preprocessing", "not recorded"),
    }
