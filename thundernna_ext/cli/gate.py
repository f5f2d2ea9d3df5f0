"""`--fail-under` and `--fail-under-clean`: compares accuracies with their limits."""

from argparse import Namespace
from typing import Any

from thundernna_ext.evaluation import Evaluation, UnionEvaluation
from thundernna_ext.evaluation.budgets import format_budget, format_threat


def validate_limits(arguments: Namespace) -> None:
    limits, budgets = arguments.fail_under, arguments.threat or arguments.eps or []
    if not limits or len(limits) == len(budgets):
        return
    if not arguments.threat:
        raise ValueError(
            f"--fail-under needs one accuracy for each budget of --eps, in the same order; got "
            f"{len(limits)} for {len(budgets)}"
        )
    if len(limits) not in (1, len(budgets) + 1):
        raise ValueError(
            "--fail-under needs one accuracy for the worst case, or one for each --threat in the "
            f"same order, optionally followed by the worst case's; got {len(limits)} for "
            f"{len(budgets)} threats"
        )


def check_limits(
    arguments: Namespace, evaluation: Evaluation | UnionEvaluation, skipped_count: int
) -> list[dict[str, Any]]:
    """Return a check for each limit of --fail-under, then one for --fail-under-clean.

    Masked and skipped images have no verdict, so both count as not robust. A skipped image counts
    as misclassified too.
    """
    limits, image_count = arguments.fail_under or [], evaluation.samples + skipped_count

    def create_check(
        norm: str | None, eps: float | None, robust: int, masked: int, limit: float
    ) -> dict[str, Any]:
        return {
            **({"norm": norm} if isinstance(evaluation, UnionEvaluation) else {}),
            "eps": eps,
            "limit": limit,
            "accuracy": robust / image_count,
            "robust": robust,
            "images": image_count,
            "without_verdict": masked + skipped_count,
            "passed": robust / image_count >= limit,
        }

    if isinstance(evaluation, UnionEvaluation):
        threats = arguments.threat if len(limits) >= len(arguments.threat) else []
        by_norm = evaluation.evaluations
        subjects = [(n, e, by_norm[n].robust[e], by_norm[n].masked[e]) for n, e in threats]
        subjects.append((None, None, evaluation.robust, evaluation.masked))
    else:
        budgets = arguments.eps or []
        subjects = [(None, e, evaluation.robust[e], evaluation.masked[e]) for e in budgets]
    checks = [create_check(*each, limit) for each, limit in zip(subjects, limits, strict=False)]
    if (limit := arguments.fail_under_clean) is not None:
        checks.append(create_check(None, None, evaluation.correct, 0, limit) | {"clean": True})
    return checks


def _describe_subject(check: dict[str, Any]) -> str:
    if check.get("clean"):
        return "on the clean images"
    if (eps := check["eps"]) is None:
        return "in the worst case"
    return f"at {format_threat(check['norm'], eps) if 'norm' in check else format_budget(eps)}"


def describe_check(check: dict[str, Any]) -> str:
    metric, limit, is_clean = (
        "AP" if "ap" in check else "accuracy",
        check["limit"],
        "clean" in check,
    )
    accuracy = check[metric.lower()]
    counts = f" ({check['robust']}/{check['images']})" if "robust" in check else ""
    # Enough digits that a miss never prints as the limit itself.
    digits = next((d for d in range(1, 8) if f"{accuracy:.{d}%}" != f"{limit:.{d}%}"), 1)
    text = (
        f"{'PASS' if check['passed'] else 'FAIL'}: {metric} {_describe_subject(check)} is "
        f"{accuracy:.{digits}%}{counts}, "
        f"{'not ' if check['passed'] else ''}under the limit of {limit:.{digits}%} "
        f"(--fail-under{'-clean' * is_clean} {limit:g})."
    )
    if (count := check["without_verdict"]) and "ap" in check:
        text += f" Masked or skipped images, whose objects count as missed: {count}."
    elif count and is_clean:
        text += f" Skipped images, counted as misclassified: {count}."
    elif count:
        text += f" Masked or skipped images, counted as not robust: {count}."
    return text
