"""Robust accuracy over a data set.

The path of a sample: `loading` (this rank's shard, pooled into large batches) -> `driver` (a
verdict at every budget) -> `counts` (summed over the ranks) -> `Evaluation`.
"""

from .api import evaluate
from .driver import Evaluator
from .report import Evaluation
from .samples import SampleResults, Verdict

__all__ = ["Evaluation", "Evaluator", "SampleResults", "Verdict", "evaluate"]
