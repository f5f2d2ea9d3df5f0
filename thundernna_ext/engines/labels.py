"""A fast engine under `output="labels"`."""

from typing import Any

from torch import Tensor

from ..core.engine import Engine, Kwargs, VjpFunction
from ..models import ModelSession
from ..models.labels import encode_top_class
from .checked import CheckedEngine


class LabelEngine(CheckedEngine):
    """It compares the scores of `engine` with those of `reference`, and returns only their top
    class. A request for a gradient goes to `label_reference`, which raises."""

    def __init__(
        self, engine: Engine, reference: Engine, session: ModelSession, label_reference: Engine
    ) -> None:
        super().__init__(engine, reference, session, is_low_precision=False)
        self.label_reference = label_reference

    def forward(self, x: Tensor, model_kwargs: Kwargs = None) -> tuple[Any, VjpFunction]:
        return self.label_reference.forward(x, model_kwargs)

    def compute_output(self, x: Tensor, model_kwargs: Kwargs = None) -> Tensor:
        return encode_top_class(super().compute_output(x, model_kwargs))
