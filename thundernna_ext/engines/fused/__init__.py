"""The fused engine: the model's own Python runs on every pass, and its torch calls are rewritten.

Nothing is traced and the model is not copied, so control flow, plain functions and changing batch
sizes need no special handling. A pass that cannot be rewritten exactly raises UnsupportedError.
"""

from .mode import fuse
from .weights import FoldedWeights

__all__ = ["FoldedWeights", "fuse"]
