"""Keeps gradients inside float16's range."""

from typing import Any

import torch
from torch import Tensor

from .._native.private_api import pytree
from ..core.engine import Engine, Kwargs, VjpFunction
from ..ops.broadcast import unsqueeze_like

# Gradients from 1e-6 to 1000 times that of the output then keep every digit.
_GRAD_OUTPUT_PEAK = 64


class ScaledEngine:
    """`engine`, with each sample's backward pass at one scale, however flat or steep its loss."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.name = engine, engine.name

    def forward(self, x: Tensor, model_kwargs: Kwargs = None) -> tuple[Any, VjpFunction]:
        output, compute_vjp = self.engine.forward(x, model_kwargs)

        def compute_scaled_vjp(grad_output: Any) -> Tensor:
            first = grad_output if isinstance(grad_output, Tensor) else grad_output[0]
            peak = torch.linalg.vector_norm(first.flatten(1), torch.inf, 1)
            unit = peak.clamp_min_(1e-30).div_(_GRAD_OUTPUT_PEAK)
            grad = compute_vjp(
                pytree.tree_map_only(Tensor, lambda e: e / unsqueeze_like(unit, e), grad_output)
            )
            return grad.mul_(unsqueeze_like(unit, grad))

        return output, compute_scaled_vjp

    def compute_output(self, x: Tensor, model_kwargs: Kwargs = None) -> Any:
        return self.engine.compute_output(x, model_kwargs)
