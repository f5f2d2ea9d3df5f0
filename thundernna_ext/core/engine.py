"""The interface between an attack and whatever runs the model."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from .model_kwargs import ModelKwargs

VjpFunction = Callable[[Any], Tensor]
Kwargs = ModelKwargs | None


class Engine(Protocol):
    name: str

    def forward(self, x: Tensor, model_kwargs: Kwargs = None) -> tuple[Any, VjpFunction]:
        """The output, and `compute_vjp`, which maps the output's gradient to that of `x`. It is
        called at most once, before the next `forward`."""

    def compute_output(self, x: Tensor, model_kwargs: Kwargs = None) -> Any:
        """The output alone."""
