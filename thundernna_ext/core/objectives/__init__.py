"""One objective for each task. A new task is a subclass and an entry in `OBJECTIVES`."""

from .base import Objective
from .classification import ClassificationObjective
from .custom import CustomObjective
from .detection import DetectionObjective
from .embedding import EmbeddingObjective
from .multilabel import MultilabelObjective
from .segmentation import SegmentationObjective

OBJECTIVES: dict[str, type[Objective]] = {
    "classification": ClassificationObjective,
    "multilabel": MultilabelObjective,
    "segmentation": SegmentationObjective,
    "detection": DetectionObjective,
    "embedding": EmbeddingObjective,
    "custom": CustomObjective,
}

__all__ = ["OBJECTIVES", "Objective"]
