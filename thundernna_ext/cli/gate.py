"""`--fail-under`: compares robust accuracy with a limit at each budget."""

from argparse import Namespace
from typing import Any

from thundernna_ext.evaluation import Evaluation
from thundernna_ext.evaluation.budgets import format_budget


def validate_limits(arguments: Namespace) -> None:
    limits, budgets = arguments.fail_under, arguments.eps or []
    if limits and len(limits) != len(budgets):
        raise ValueError(
            f"--fail-under needs one accuracy for each budget of --eps, in the same order; got "
            f"{len(limits)} for {len(budgets)}"
        )


def check_limits(
    arguments: Namespace, evaluation: Evaluation, skipped_count: int
) -> list[dict[str, Any]]:
    """Masked and skipped images have no verdict, so both count as not robust."""
    checks = []
    for eps, limit in zip(arguments.eps or [], arguments.fail_under or [], strict=False):
        image_count = evaluation.samples + skipped_count
        accuracy = evaluation.robust[eps] / image_count
        checks.append(
            {
                "eps": eps,
                "limit": limit,
                "accuracy": accuracy,
                "robust": evaluation.robust[eps],
                "images": image_count,
                "without_verdict": evaluation.masked[eps] + skipped_count,
                "passed": accuracy >= limit,
            }
        )
    return checks


def describe_check(check: dict[str, Any]) -> str:
    accuracy, limit = check["accuracy"], check["limit"]
    # Enough digits that a miss never prints as the limit itself.
    digits = next((d for d in range(1, 8) if f"{accuracy:.{d}%}" != f"{limit:.{d}%}"), 1)
    text = (
        f"{'PASS' if check['passed'] else 'FAIL'}: accuracy at {format_budget(check['eps'])} is "
        f"{accuracy:.{digits}%} ({check['robust']}/{check['images']}), "
        f"{'not ' if check['passed'] else ''}under the limit of {limit:.{digits}%} "
        f"(--fail-under {limit:g})."
    )
    if count := check["without_verdict"]:
        text += f" Masked or skipped images, counted as not robust: {count}."
    return text
