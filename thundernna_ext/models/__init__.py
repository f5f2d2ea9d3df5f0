"""The adapter around the caller's model: modes, outputs and introspection."""

from .adapter import ModelAdapter
from .bpda import straight_through
from .defences import DefenceProfile, inspect_defences
from .inventory import ModelInventory, unwrap_model
from .modes import use_math_attention
from .outputs import OutputSpec

__all__ = [
    "DefenceProfile",
    "ModelAdapter",
    "ModelInventory",
    "OutputSpec",
    "inspect_defences",
    "straight_through",
    "unwrap_model",
    "use_math_attention",
]
