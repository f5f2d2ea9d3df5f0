"""Robust accuracy over a data set.

The path of a sample, which `run` follows: `loading` (this rank's shard, pooled into large batches)
-> `driver` (a verdict at every budget of every norm) -> `survivors` (held for the audit) ->
`counts` (summed over the ranks) -> `Evaluation`, or `UnionEvaluation` for several norms.
"""

from ..runtime.audit import Audit
from .api import evaluate, evaluate_union
from .checks import Check
from .driver import Evaluator
from .report import Evaluation
from .samples import SampleResults, Verdict
from .union import UnionEvaluation

__all__ = [
    "Audit",
    "Check",
    "Evaluation",
    "Evaluator",
    "SampleResults",
    "UnionEvaluation",
    "Verdict",
    "evaluate",
    "evaluate_union",
]
