"""The checklist against gradient masking (Athalye, Carlini and Wagner, 2018).

The cascade runs each weaker kind of attack only on what the stronger kind has left, so the names of
the successful attacks answer most of it without another pass.
"""

from collections import Counter
from typing import NamedTuple

from ..core.options import AttackOptions
from ..runtime.audit import Audit
from ..runtime.suites.gradient_stages import ONE_STEP_NAME
from ..runtime.suites.queries import QUERY_NAMES
from ..runtime.suites.steering import EARLY_LOGITS, STRAIGHT_THROUGH, SURROGATE

_TOLERANCE = 0.002  # Of the samples. AutoAttack warns about Square above the same fraction.
# A search among a few values or positions is combinatorial, so any attack misses some by chance.
_DISCRETE_TOLERANCE = 0.02
_SUBSTITUTES = STRAIGHT_THROUGH, EARLY_LOGITS, SURROGATE


class Check(NamedTuple):
    name: str
    passed: bool | None  # None where it does not apply.
    detail: str

    @property
    def status(self) -> str:
        return {True: "passed", False: "failed", None: "not applicable"}[self.passed]

    def __str__(self) -> str:
        return f"{self.name}: {self.status}. {self.detail}"


class Evidence(NamedTuple):
    """What the attacks on the survivors found."""

    has_gradient: bool
    audit: Audit | None = None
    unbounded_counts: tuple[int, int] | None = None  # Attacked and fooled.


def _classify_attack(name: str) -> str:
    if any(each in name for each in QUERY_NAMES):
        return "queries"
    if name.startswith(_SUBSTITUTES):
        return "substitute"
    return "one step" if name == ONE_STEP_NAME else "gradient"


def run_checks(
    options: AttackOptions,
    method: str,
    attacks: Counter[str],
    sample_count: int,
    evidence: Evidence,
) -> list[Check]:
    """`attacks` counts the fooled samples by the attack that fooled them at the smallest budget."""
    counts = Counter[str]()
    for name, count in attacks.items():
        counts[_classify_attack(name)] += count
    limit = _TOLERANCE * sample_count
    if options.threat_model_type.is_discrete:
        limit = max(_DISCRETE_TOLERANCE * sample_count, 1)
    no_cascade = None if method == "cascade" else f"It needs the cascade, and {method} ran."
    no_gradient = None if evidence.has_gradient else "The model has no gradient."
    has_substitute = options.surrogate is not None or counts["substitute"]
    no_substitute = None if has_substitute else "No surrogate was given."

    def compare(name: str, kind: str, subject: str, reason: str | None) -> Check:
        if options.max_queries and not reason:
            reason = "Under max_queries, the attacks do not get comparable work."
        detail = (
            f"Many steps on the model's own gradient fooled {counts['gradient']} of {sample_count} "
            f"samples, and {subject} then fooled {counts[kind]} more."
        )
        return Check(name, None, reason) if reason else Check(name, counts[kind] <= limit, detail)

    no_queries = None if method == "autoattack" else no_cascade
    return [
        compare("Many steps beat one", "one step", "one step", no_cascade or no_gradient),
        compare("Gradients beat queries", "queries", "queries", no_queries or no_gradient),
        compare(
            "A surrogate does no better",
            "substitute",
            "substitute gradients",
            no_cascade or no_substitute,
        ),
        Check(
            "An unbounded budget fools everything",
            *_check_unbounded(evidence, no_cascade or no_gradient),
        ),
        Check("The audit found nothing", *_check_audit(evidence.audit, no_cascade)),
    ]


def _check_unbounded(evidence: Evidence, reason: str | None) -> tuple[bool | None, str]:
    if reason or evidence.unbounded_counts is None:
        return None, reason or "A mask, a criterion or max_queries limits the attack at any budget."
    attacked, fooled = evidence.unbounded_counts
    if not attacked:
        return None, "No survivor with a gradient was left to attack."
    detail = f"The model's own gradient fooled {fooled} of {attacked} survivors without a budget."
    return fooled == attacked, detail


def _check_audit(audit: Audit | None, reason: str | None) -> tuple[bool | None, str]:
    if audit is None or not audit.sample_count:
        return None, reason or str(audit)
    return not audit.escalated, str(audit)
