"""Builds each fast engine. A new engine is a function here and an entry in `ENGINE_FACTORIES`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.codec import InputCodec
from ..core.engine import Engine, Kwargs
from ..core.objectives import OBJECTIVES
from ..models import ModelAdapter
from .cache import ModelCacheEntry
from .compiled import compile_scores, create_compiled_engine
from .eager import AutogradEngine
from .fused import FoldedWeights, fuse

_MAX_COMPILED_COUNT = 4  # For each model, so that changing image sizes leave memory flat.


@dataclass
class EngineRequest:
    adapter: ModelAdapter
    codec: InputCodec
    entry: ModelCacheEntry
    key: Any  # The engine, the dtype and the input signature.
    dtype: torch.dtype
    pass_count: int
    weights: list[FoldedWeights] = field(default_factory=list)  # Those that the engine reads.

    def fold_weights(self, dtype: torch.dtype) -> FoldedWeights:
        self.weights.append(FoldedWeights(self.adapter.inventory.tensors, dtype, self.pass_count))
        return self.weights[-1]


def create_reference_engine(adapter: ModelAdapter, codec: InputCodec) -> AutogradEngine:
    """Autograd on the caller's own model."""

    def run_model(x: Tensor, model_kwargs: Kwargs) -> Any:
        model_input = codec.to_model_input(x)
        return adapter(model_input, model_kwargs, may_overwrite=model_input is not x)

    return AutogradEngine(run_model, adapter.describe_missing_gradient)


def _create_fused(request: EngineRequest, float32_convolution_count: int = 0) -> Engine:
    adapter, codec = request.adapter, request.codec

    def run_model(x: Tensor, model_kwargs: Kwargs) -> Any:
        return adapter(codec.to_model_input(x), model_kwargs, may_overwrite=True)

    weights = request.fold_weights(request.dtype)
    leading = [request.fold_weights(torch.float32)] if float32_convolution_count else []
    function = fuse(run_model, weights, leading * float32_convolution_count)
    return AutogradEngine(function, adapter.describe_missing_gradient, "fused")


def _create_mixed(request: EngineRequest) -> Engine:
    """Rounding harms most where it comes first: on ResNet-50, nine tenths of the gradient's error
    arises in the first fifth of the convolutions. Those stay in float32."""
    convolution_count = sum(weight.dim() > 2 for weight in request.adapter.inventory.parameters)
    return _create_fused(request, round(convolution_count / 5))


def _create_compiled(request: EngineRequest) -> Engine:
    programs = request.entry.programs.setdefault("compiled", {})
    if request.key not in programs:
        if len(programs) >= _MAX_COMPILED_COUNT:
            del programs[next(iter(programs))]
        programs[request.key] = compile_scores()
    codec, kind = request.codec, OBJECTIVES[request.codec.options.task].output_kind
    return create_compiled_engine(
        programs[request.key], request.adapter, codec.to_model_input, request.dtype, kind
    )


def _create_tvm(request: EngineRequest) -> Engine:
    from .tvm import TvmEngine

    run_model = create_reference_engine(request.adapter, request.codec).function
    return TvmEngine(lambda x: run_model(x, None), request.codec.options.tuning_trials)


ENGINE_FACTORIES: dict[str, Callable[[EngineRequest], Engine]] = {
    "fused": _create_fused,
    "mixed": _create_mixed,
    "compile": _create_compiled,
    "tvm": _create_tvm,
}
