"""One threat model for each norm. A new norm is a subclass and an entry in `THREAT_MODELS`."""

from .base import ThreatModel
from .l1 import L1ThreatModel
from .l2 import L2ThreatModel
from .linf import LinfThreatModel

THREAT_MODELS: dict[str, type[ThreatModel]] = {
    "linf": LinfThreatModel,
    "l2": L2ThreatModel,
    "l1": L1ThreatModel,
}

__all__ = ["THREAT_MODELS", "ThreatModel"]
