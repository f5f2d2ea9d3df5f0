"""Builds each fast engine. A new engine is a function here and an entry in `ENGINE_FACTORIES`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.batch import move_to_device
from ..core.codec import InputCodec
from ..core.engine import Engine, Kwargs
from ..core.errors import require
from ..core.state import Samples
from ..models import ModelAdapter
from ..models.outputs import NESTED_KINDS
from . import policy
from .cache import ModelCacheEntry
from .chain_tracing import trace_chain
from .compiled import compile_scores, create_compiled_engine
from .eager import AutogradEngine
from .fused import FoldedWeights, fuse
from .fused.frozen import is_frozen_batch_norm, replace_frozen_batch_norms
from .profile import ModelProfile, profile_model
from .scaled import ScaledEngine
from .sequential import create_sequential_engine

_MAX_COMPILED_COUNT = 4  # For each model, so that changing image sizes leave memory flat.


@dataclass
class EngineRequest:
    adapter: ModelAdapter  # See `ModelAdapter.with_scores`.
    codec: InputCodec
    samples: Samples
    entry: ModelCacheEntry
    signature: Any  # What an engine's passes depend on, apart from the model.
    pass_count: int
    name: str = "eager"
    precision: str = "float32"  # The name of a dtype, or "mixed".
    weights: list[FoldedWeights] = field(default_factory=list)  # Those that the engine reads.

    @property
    def key(self) -> Any:
        return self.name, self.precision, self.signature

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "mixed" else getattr(torch, self.precision)

    def get_profile(self) -> ModelProfile:
        if self.signature not in self.entry.profiles:
            sample = move_to_device(self.samples.select(slice(1)), self.codec.device)
            x = self.codec.stored_to_model_input(sample.images.contiguous())
            profile = profile_model(lambda x: self.adapter(x, sample.model_kwargs), x)
            self.entry.profiles[self.signature] = profile
        return self.entry.profiles[self.signature]

    def create_sample(self) -> Tensor:
        """An uninitialized batch of one input."""
        codec = self.codec
        return torch.empty((1, *codec.sample_shape), dtype=codec.dtype, device=codec.device)

    def fold_weights(self, dtype: torch.dtype) -> FoldedWeights:
        self.weights.append(FoldedWeights(self.adapter.inventory.tensors, dtype, self.pass_count))
        return self.weights[-1]


class EngineFactory(NamedTuple):
    create: Callable[[EngineRequest], Engine]  # It raises UnsupportedError to decline.
    low_precisions: tuple[str, ...] = ()  # Those that it offers, most accurate first.
    is_capturable: bool = False  # A CUDA graph can replay its passes.
    is_chain: bool = False  # It has no set-up to repay, and sets its own chunk size.


def create_reference_engine(adapter: ModelAdapter, codec: InputCodec) -> AutogradEngine:
    """Autograd on the caller's own model."""

    def run_model(x: Tensor, model_kwargs: Kwargs) -> Any:
        model_input = codec.to_model_input(x)
        may_overwrite = model_input is not x and adapter.inventory.is_stock
        return adapter(model_input, model_kwargs, may_overwrite=may_overwrite)

    return AutogradEngine(run_model, adapter.describe_missing_gradient)


def _require_plain_chain(request: EngineRequest) -> None:
    is_plain = request.adapter.kind not in ("dense", "detection") and not callable(
        request.adapter.output
    )
    require(is_plain and request.samples.model_kwargs is None, "it takes plain logits [N, C]")
    require(request.codec.scale is None, "it takes no eps_scale")


def _create_sequential(request: EngineRequest) -> Engine:
    adapter, options = request.adapter, request.codec.options
    _require_plain_chain(request)
    require(adapter.is_plain and adapter.inventory.is_stock, "it takes stock layers only")
    return create_sequential_engine(
        adapter.model, options.mean, options.std, request.create_sample()
    )


def _create_traced(request: EngineRequest) -> Engine:
    """On a GPU, the fused engine's graph replay already removes the cost of the Python."""
    adapter, codec = request.adapter, request.codec
    _require_plain_chain(request)
    is_small = policy.should_run_sequentially(request.get_profile().multiply_add_count, 0, 0)
    require(codec.device.type == "cpu" and is_small, "it takes small models on the CPU")
    x = codec.decode(request.samples.images[[0, -1]].cpu()).contiguous()
    return trace_chain(
        lambda x: adapter.run_model(codec.to_model_input(x), may_overwrite=True),
        x,
        not adapter.is_plain,
    )


def _create_fused(request: EngineRequest) -> Engine:
    adapter, codec = request.adapter, request.codec
    is_float32 = adapter.dtype == codec.dtype == torch.float32
    is_supported = is_float32 and policy.can_fuse(request.create_sample())
    require(is_supported, "it needs a float32 model, on the CPU or CUDA")

    frozen_types = set(filter(is_frozen_batch_norm, adapter.inventory.module_types))
    modules = adapter.inventory.modules if frozen_types else []
    layers = [each for each in modules if type(each) in frozen_types]

    def run_model(x: Tensor, model_kwargs: Kwargs) -> Any:
        with replace_frozen_batch_norms(layers):
            return adapter(codec.to_model_input(x), model_kwargs, may_overwrite=True)

    weights, leading_weights = request.fold_weights(request.dtype), []
    if request.precision == "mixed":
        # Rounding harms most where it comes first: on ResNet-50, nine tenths of the gradient's
        # error arises in the first fifth of the convolutions. Those stay in float32.
        convolution_count = sum(weight.dim() > 2 for weight in adapter.inventory.parameters)
        leading_weights = [request.fold_weights(torch.float32)] * round(convolution_count / 5)
    function = fuse(run_model, weights, leading_weights)
    return _scale(
        AutogradEngine(function, adapter.describe_missing_gradient, "fused", True), request
    )


def _create_compiled(request: EngineRequest) -> Engine:
    adapter, programs = request.adapter, request.entry.programs.setdefault("compiled", {})
    is_plain = (
        adapter.is_plain
        and adapter.kind not in NESTED_KINDS
        and request.samples.model_kwargs is None
    )
    require(is_plain, "it needs plain logits and no model_kwargs")
    if request.key not in programs:
        if len(programs) >= _MAX_COMPILED_COUNT:
            del programs[next(iter(programs))]
        programs[request.key] = compile_scores()
    arguments = adapter, request.codec.to_model_input, request.dtype
    return _scale(create_compiled_engine(programs[request.key], *arguments), request)


def _create_tvm(request: EngineRequest) -> Engine:
    from .tvm import TvmEngine

    require(request.samples.model_kwargs is None, "it takes no model_kwargs")
    run_model = create_reference_engine(request.adapter, request.codec).function
    return TvmEngine(lambda x: run_model(x, None), request.codec.options.tuning_trials)


def _scale(engine: Engine, request: EngineRequest) -> Engine:
    return (
        ScaledEngine(engine) if request.dtype == torch.float16 != request.adapter.dtype else engine
    )


ENGINE_FACTORIES = {
    "sequential": EngineFactory(_create_sequential, is_capturable=True, is_chain=True),
    "traced": EngineFactory(_create_traced, is_chain=True),
    "fused": EngineFactory(_create_fused, ("float16", "bfloat16", "mixed"), is_capturable=True),
    "compile": EngineFactory(_create_compiled, ("float16", "bfloat16")),
    "tvm": EngineFactory(_create_tvm),
}
