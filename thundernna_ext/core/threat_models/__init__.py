"""One threat model for each norm. A new norm is a subclass and an entry in `THREAT_MODELS`."""

from .base import ThreatModel
from .l0 import L0ThreatModel, PixelL0ThreatModel
from .l1 import L1ThreatModel
from .l2 import L2ThreatModel
from .linf import LinfThreatModel
from .patch import PatchThreatModel

THREAT_MODELS: dict[str, type[ThreatModel]] = {
    "linf": LinfThreatModel,
    "l2": L2ThreatModel,
    "l1": L1ThreatModel,
    "l0": L0ThreatModel,
    "l0_pixel": PixelL0ThreatModel,
    "patch": PatchThreatModel,
}

__all__ = ["THREAT_MODELS", "ThreatModel"]
