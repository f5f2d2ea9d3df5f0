"""Gradients by autograd."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._native.private_api import pytree, run_backward
from ..core.engine import Kwargs, VjpFunction
from ..core.errors import UnsupportedError, call_foreign, decline_foreign_errors
from ..models import use_math_attention


@dataclass
class AutogradEngine:
    """The engine for any differentiable `function(x, model_kwargs)`."""

    function: Callable[[Tensor, Kwargs], Any]
    describe_missing_gradient: Callable[[], str]
    name: str = "eager"
    is_rewritten: bool = False  # `function` is not the model as the caller passed it.

    def forward(self, x: Tensor, model_kwargs: Kwargs = None) -> tuple[Any, VjpFunction]:
        x = x.detach().requires_grad_()
        output = self.function(x, model_kwargs)
        if isinstance(output, Tensor):
            return output.detach(), lambda grad: self._differentiate([output], [grad], x)
        leaves = [
            v for v in pytree.tree_leaves(output) if isinstance(v, Tensor) and v.is_floating_point()
        ]
        detached = pytree.tree_map_only(Tensor, Tensor.detach, output)
        return detached, lambda grads: self._differentiate(leaves, grads, x)

    def compute_output(self, x: Tensor, model_kwargs: Kwargs = None) -> Any:
        with torch.no_grad():
            return self.function(x, model_kwargs)

    def compute_curvature(
        self, x: Tensor, model_kwargs: Kwargs, compute_loss: Callable[[Any], Tensor]
    ) -> tuple[Tensor, VjpFunction]:
        """The summed loss's gradient at `x`, and a function that multiplies by its Hessian."""
        x = x.detach().requires_grad_()
        with use_math_attention():  # Fused attention has no second derivative.
            loss = compute_loss(self.function(x, model_kwargs))
            grad = self._differentiate([loss], [torch.ones_like(loss)], x, create_graph=True)

        def multiply_by_hessian(vector: Tensor) -> Tensor:
            if not grad.requires_grad:
                return torch.zeros_like(vector)
            product = (grad * vector).sum()
            return torch.autograd.grad(product, x, retain_graph=True, materialize_grads=True)[
                0
            ].detach()

        return grad.detach(), multiply_by_hessian

    def _differentiate(
        self, outputs: list[Tensor], grad_outputs: Any, x: Tensor, create_graph: bool = False
    ) -> Tensor:
        """The gradient for `x` alone, so no weight gradient is computed or stored."""
        pairs = zip(outputs, grad_outputs, strict=True)
        used = [
            (output, grad) for output, grad in pairs if output.requires_grad and grad is not None
        ]
        with decline_foreign_errors() if self.is_rewritten else nullcontext():
            grad = (
                call_foreign(run_backward, *zip(*used, strict=True), x, create_graph)
                if used
                else None
            )
        if grad is None:
            error_type = UnsupportedError if self.is_rewritten else RuntimeError
            raise error_type(self.describe_missing_gradient())
        return grad
