"""The engine built on torch.compile."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._native.private_api import get_compiler_error_type, mark_batch_dynamic
from ..core.engine import Kwargs
from ..core.errors import UnsupportedError
from ..models import ModelAdapter, outputs
from .eager import AutogradEngine


def _compute_scores(
    model: Any, weights: Any, x: Tensor, dtype: torch.dtype, kind: str, item_index: int
) -> Tensor:
    with torch.autocast(x.device.type, dtype, enabled=dtype != x.dtype):
        output = model(x) if weights is None else torch.func.functional_call(model, weights, (x,))
    return outputs.reshape_scores(outputs.select_item(output, kind, item_index), kind, x.shape[0])


def compile_scores() -> Callable[..., Tensor]:
    """Each model gets its own code object, since torch limits the recompiles of any one."""
    function = types.FunctionType(_compute_scores.__code__.replace(), _compute_scores.__globals__)
    return torch.compile(function, fullgraph=True)


def create_compiled_engine(
    compute_scores: Callable[..., Tensor],
    adapter: ModelAdapter,
    to_model_input: Callable[[Tensor], Tensor],
    dtype: torch.dtype,
) -> AutogradEngine:
    model, kind, weights, output_format = adapter.model, adapter.kind, None, adapter.spec.output
    assert output_format is not None
    if isinstance(model, nn.Module):  # Detached, so that no weight gradient is compiled in.
        weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def run_model(x: Tensor, _: Kwargs) -> Tensor:
        count = x.shape[0]
        # One program serves passes with and without a gradient, and every batch size but 1.
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            x = to_model_input(x if count > 1 else torch.cat([x, x]))
            layout = torch.channels_last if x.dim() == 4 else torch.contiguous_format
            x = x.to(adapter.dtype, copy=True, memory_format=layout)
            mark_batch_dynamic(x)
            try:
                scores = compute_scores(model, weights, x, dtype, kind, output_format.item_index)
            except get_compiler_error_type() as error:
                raise UnsupportedError(f"torch.compile failed: {error}") from error
        scores = scores if torch.is_grad_enabled() else scores.detach()
        return outputs.expand_single_logit(scores[:count], kind)

    return AutogradEngine(run_model, adapter.describe_missing_gradient, "compile", True)
