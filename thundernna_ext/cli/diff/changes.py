"""What changed between two comparable runs: the contents of the comparison's results.json."""

from pathlib import Path
from typing import Any

import numpy as np

from thundernna_ext.evaluation import Verdict
from thundernna_ext.evaluation.union import WORST_CASE

from ..reporting.summary import RESULTS_FORMAT
from .paired import compute_mcnemar_p_value, compute_tango_interval
from .regression import assess_changes
from .runs import Run, find_common_threats, list_caveats, name_threats

SIGNIFICANCE_LEVEL = 0.05
VerdictPair = tuple[np.ndarray, np.ndarray]  # Before and after.


def pair_verdicts(before: Run, after: Run) -> dict[str, VerdictPair]:
    """Both runs' verdicts under each common threat, by its name. If either ran with `--threat`
    and they share several, the worst case of those follows."""
    threats, is_union = find_common_threats(before, after), before.is_union or after.is_union
    groups = dict(zip(name_threats(threats, is_union), ([each] for each in threats), strict=True))
    if is_union and len(threats) > 1:
        groups[WORST_CASE] = threats
    return {
        name: (before.get_verdicts(*group), after.get_verdicts(*group))
        for name, group in groups.items()
    }


def summarize_changes(before: Run, after: Run, pairs: dict[str, VerdictPair]) -> dict[str, Any]:
    clean = (np.where(run.is_correct, Verdict.ROBUST, Verdict.WRONG) for run in (before, after))
    threats = [*find_common_threats(before, after), (None, None)]
    budgets = [
        {"name": name, "norm": norm, "eps": eps, **compare_verdicts(*pair)}
        for (name, pair), (norm, eps) in zip(pairs.items(), threats, strict=False)
    ]
    worst_case = budgets.pop() if WORST_CASE in pairs else None
    focus = worst_case or max(
        budgets, key=lambda each: (abs(each["change"]), each["gained"] + each["lost"])
    )
    summary = {
        "format": RESULTS_FORMAT,
        "command": "diff",
        "samples": len(before.files),
        "unpaired": before.unpaired_count + after.unpaired_count,
        "before": describe_run(before.path, before.summary),
        "after": describe_run(after.path, after.summary),
        "clean": {"name": "clean", **compare_verdicts(*clean)},
        "budgets": budgets,
        **({"worst_case": worst_case} if worst_case else {}),
        "focus": focus["name"],
        "focus_eps": focus["eps"],
        "classes": _compare_classes(after, pairs[focus["name"]]),
        "notes": list_caveats(before, after),
        "settings": {
            "norm": before.settings["norm"] and after.settings["norm"],
            "labels": after.settings["labels"],
        },
    }
    return summary | {"verdict": assess_changes(summary)}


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


def _compare_classes(after: Run, pair: VerdictPair) -> list[dict[str, Any]]:
    """List the classes in which an image changed, by the size of the net change."""
    was_robust, is_robust = (verdicts == Verdict.ROBUST for verdicts in pair)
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


def describe_run(path: Path, summary: dict[str, Any]) -> dict[str, Any]:
    return {
        "directory": str(path),
        "model": summary["settings"]["model"],
        "weights": summary["settings"]["weights"],
        "preprocessing": summary.get("preprocessing", "not recorded"),
    }
