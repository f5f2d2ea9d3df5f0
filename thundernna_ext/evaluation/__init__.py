"""Robust accuracy over a data set.

The path of a sample: `loading` (this rank's shard, pooled into large batches) -> `driver` (a
verdict at every budget) -> `survivors` (held for the audit) -> `counts` (summed over the
ranks) -> `Evaluation`.
"""

from ..runtime.audit import Audit
from .api import evaluate
from .checks import Check
from .driver import Evaluator
from .report import Evaluation
from .samples import SampleResults, Verdict

__all__ = ["Audit", "Check", "Evaluation", "Evaluator", "SampleResults", "Verdict", "evaluate"]
