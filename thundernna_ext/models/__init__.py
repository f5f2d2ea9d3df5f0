"""The caller's model as a function from inputs to logits.

`adapter` calls it inside a `scope` that leaves it unchanged, and `probe` tests what it does.
"""

from .adapter import ModelAdapter
from .bpda import straight_through
from .probe import ModelProbe
from .scope import use_math_attention
from .session import ModelSession
from .spec import ModelSpec

__all__ = [
    "ModelAdapter",
    "ModelProbe",
    "ModelSession",
    "ModelSpec",
    "straight_through",
    "use_math_attention",
]
