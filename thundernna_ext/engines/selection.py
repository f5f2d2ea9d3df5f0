"""Selects one call's engine, and the engines to fall back on."""

import math
import time
from typing import Any

import torch
from torch import Tensor

from ..core.batch import move_to_device
from ..core.codec import InputCodec
from ..core.engine import Engine
from ..core.state import Samples
from ..models import ModelAdapter
from . import autotuning, policy
from .cache import ModelCacheEntry, get_cache_entry
from .chain_tracing import trace_chain
from .checked import CheckedEngine
from .factories import ENGINE_FACTORIES, EngineRequest, create_reference_engine
from .inspection import ModelInspection, inspect_model
from .scaled import ScaledEngine
from .sequential import SequentialEngine, create_sequential_engine


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(text in str(error) for text in ("out of memory", "allocate memory", "ALLOC_FAILED"))
    )


class EngineSelector:
    """A fallback chain of engines that ends in `reference`, the caller's own model.

    `chunk_size` samples pass through an engine at once. `warnings` explains why an engine that the
    caller asked for did not run.
    """

    def __init__(self, adapter: ModelAdapter, codec: InputCodec, sample_count: int) -> None:
        self.adapter, self.codec, self.options = adapter, codec, codec.options
        self.reference = create_reference_engine(adapter, codec)
        self.engine: Engine = self.reference
        self.model_precision = _get_dtype_name(adapter.dtype)
        self.dtype, self.precision = adapter.dtype, self.model_precision
        self.is_splittable = not adapter.inventory.mixes_samples()
        self.chunk_size = self.max_chunk_size = min(
            self.options.batch_size or 2**62, max(sample_count, 1)
        )
        if self.is_splittable and self.options.engine != "eager":
            self._limit_chunk_size(
                policy.get_chunk_size(adapter.device, codec.sample_shape.numel())
            )
        self.fallback_chain: list[tuple[str, torch.dtype]] = []
        self.entry: ModelCacheEntry | None = None
        self.inspection: ModelInspection | None = None
        self.request: EngineRequest | None = None  # Of the current engine, if it has a factory.
        self.signature: Any = None
        self.can_capture = self._is_capturable = False
        self._start_time = time.perf_counter()
        self.multiply_add_count = 0  # For one sample; 0 if unknown.
        self.warnings: list[str] = []
        self._failed_keys: list[Any] = []

    @property
    def is_low_precision(self) -> bool:
        return self.dtype != self.adapter.dtype

    @property
    def is_randomized(self) -> bool:
        return self.inspection is not None and self.inspection.defences.is_randomized

    def select_engine(
        self,
        samples: Samples,
        pass_count: int,
        requires_autograd: bool,
        has_verdicts: bool,
        is_training: bool,
    ) -> None:
        """`pass_count` estimates the call's work, in passes of one sample."""
        self.pass_count, self.is_training = pass_count, is_training
        requested, adapter = self.options.engine, self.adapter
        shape = 1, *self.codec.sample_shape
        sample = torch.empty(shape, dtype=self.codec.dtype, device=adapter.device)
        if (
            requested == "auto"
            and not requires_autograd
            and self._select_sequential(samples, sample)
        ):
            return
        is_brief = adapter.device.type == "cpu" and pass_count < policy.MIN_CPU_PASS_COUNT
        is_eager = requested == "eager" or (requested == "auto" and is_brief)
        if is_eager and (is_training or (is_brief and not has_verdicts)):
            return
        if any(map(Tensor.is_inference, adapter.inventory.tensors)):
            return self._warn_fallback("the model's tensors were created in inference mode")
        if (inspection := self._inspect(samples)) is None or is_eager:
            return None
        if not self.is_splittable:
            return self._warn_fallback("the model cannot run on a few samples at a time")
        self._limit_chunk_size(
            policy.get_chunk_size(adapter.device, sample.numel(), inspection.profile)
        )
        if reason := self._find_obstacle(inspection, sample, requires_autograd):
            return self._warn_fallback(reason)
        if self._select_traced_chain(samples, inspection):
            return None
        chain = self.fallback_chain = self._plan_chain(inspection, sample)
        if chain and requested == "auto" and self._should_compile(samples, chain[0][1]):
            chain.insert(0, ("compile", chain[0][1]))
        return self._advance()

    def recover(self, error: Exception) -> bool:
        """Prepares to repeat the work that raised `error`. Returns False if the error is the
        caller's to see."""
        if is_out_of_memory(error):
            if self.chunk_size > 1 and self.is_splittable:
                self.chunk_size //= 2
                return True
        elif isinstance(error, ValueError | TypeError):
            if self.options.engine != "auto":
                return False
            self.fallback_chain.clear()
        elif self.request is not None:
            self._failed_keys.append(self.request.key)
        if self.engine is self.reference:
            return False
        if not self.fallback_chain:
            self._warn_fallback(error)
        self._advance()
        return True

    def update_cache(self) -> None:
        """Called after the call has succeeded, which shows that the model was not at fault."""
        if self.entry is not None:
            self.entry.agreements.update(dict.fromkeys(self._failed_keys, False))
            elapsed = time.perf_counter() - self._start_time
            self.entry.seconds[self.signature] = self.entry.seconds.get(self.signature, 0) + elapsed

    def _limit_chunk_size(self, limit: int) -> None:
        self.chunk_size = min(self.max_chunk_size, limit)

    def _select_sequential(self, samples: Samples, sample: Tensor) -> bool:
        options, adapter = self.options, self.adapter
        is_plain = options.task != "segmentation" and options.output in ("auto", "logits")
        if not is_plain or options.eps_scale is not None or samples.model_kwargs is not None:
            return False
        engine = create_sequential_engine(adapter.model, options.mean, options.std, sample)
        if engine is None:
            return False
        self._adopt_sequential(engine)
        if sample.is_cuda:
            self._load_entry()
            self.can_capture = True
        return True

    def _select_traced_chain(self, samples: Samples, inspection: ModelInspection) -> bool:
        """On a GPU, the fused engine's graph replay already removes the cost of the Python."""
        options, adapter, key = self.options, self.adapter, ("chain", self.signature)
        assert self.entry is not None
        is_plain = options.task == "classification" and not any(
            map(callable, (options.output, options.loss, options.is_adversarial))
        )
        is_small = policy.should_run_sequentially(inspection.profile.multiply_add_count, 0, 0)
        is_eligible = (
            options.engine == "auto" and adapter.device.type == "cpu" and is_plain and is_small
        )
        if (
            not is_eligible
            or samples.model_kwargs is not None
            or not self.entry.agreements.get(key, True)
        ):
            return False
        x = self.codec.decode(samples.images[[0, -1]].to(adapter.device)).contiguous()
        try:
            engine = trace_chain(
                lambda x: adapter.model(self.codec.to_model_input(x)), x, not adapter.is_plain
            )
        except (RuntimeError, MemoryError) as error:  # Another engine may cope, or will report it.
            if is_out_of_memory(error):
                return False
            engine = None
        self.entry.agreements[key] = engine is not None
        if engine is not None:
            self._adopt_sequential(engine)
        return engine is not None

    def _adopt_sequential(self, engine: SequentialEngine) -> None:
        self.engine, self.multiply_add_count = engine, engine.multiply_add_count
        self._limit_chunk_size(engine.chunk_size)

    def _should_compile(self, samples: Samples, dtype: torch.dtype) -> bool:
        """Times both engines, once, after the model has been attacked for long enough."""
        entry, key, device = self.entry, ("compile is faster", self.signature), self.adapter.device
        assert entry is not None
        threshold = autotuning.MIN_ELAPSED_SECONDS.get(device.type, math.inf)
        if (
            key not in entry.inspections
            and not self.is_training
            and entry.seconds.get(self.signature, 0) > threshold
        ):
            x = self.codec.decode(samples.images[: self.chunk_size].to(device)).contiguous()
            entry.inspections[key] = autotuning.is_compile_faster(
                lambda name: ENGINE_FACTORIES[name](self._create_request(name, dtype)), x
            )
        return bool(entry.inspections.get(key)) and samples.model_kwargs is None

    def _create_request(self, name: str, dtype: torch.dtype) -> EngineRequest:
        assert self.entry is not None
        key = name, dtype, self.signature
        return EngineRequest(self.adapter, self.codec, self.entry, key, dtype, self.pass_count)

    def _load_entry(self) -> ModelCacheEntry:
        options, codec = self.options, self.codec
        # The cache must not keep the caller's function, which may refer to the model.
        is_cacheable = not callable(options.output)
        self.entry = get_cache_entry(self.adapter) if is_cacheable else ModelCacheEntry()
        self.signature = (
            *(codec.sample_shape, codec.dtype, options.mean, options.std, codec.scale is None),
            *(options.task, is_cacheable and options.output),
        )
        if self.adapter.device.type == "cuda":
            backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
            self.signature += tuple(backend.fp32_precision for backend in backends)
        return self.entry

    def _inspect(self, samples: Samples) -> ModelInspection | None:
        inspections, adapter = self._load_entry().inspections, self.adapter
        key = self.signature, samples.model_kwargs and tuple(samples.model_kwargs.arguments)
        inspection = inspections.get(key)
        try:
            if inspection is None or inspection.output_spec.activation != "none":
                count = 1 if self.is_splittable else 2  # Batch statistics need two samples.
                sample = move_to_device(samples.select(slice(count)), adapter.device)
                x = self.codec.stored_to_model_input(sample.images.contiguous())
                if inspection is None:
                    inspection = inspections[key] = inspect_model(
                        adapter, x, sample.get_model_kwargs()
                    )
                adapter.calibrate(x, None, sample.get_model_kwargs())
            else:
                adapter.output_spec = inspection.output_spec
        except (RuntimeError, IndexError) as error:
            # A fault of the model recurs on the whole batch, where the caller sees it.
            if not is_out_of_memory(error):
                self.chunk_size, self.is_splittable = self.max_chunk_size, False
            self._warn_fallback(f"the model fails on a single sample: {error}")
            return None
        self.inspection, self.multiply_add_count = inspection, inspection.profile.multiply_add_count
        return inspection

    def _find_obstacle(
        self, inspection: ModelInspection, sample: Tensor, requires_autograd: bool
    ) -> str | None:
        adapter = self.adapter
        if requires_autograd:
            return "second derivatives need eager autograd"
        if adapter.inventory.has_hooks():
            return "the model has hooks"
        if adapter.fixed_batch_size or not inspection.returns_tensor:
            return "the model has a fixed batch size or a nested output"
        if self.is_randomized:
            return "a randomized model cannot be compared with its rewrite"
        is_float32 = adapter.dtype == self.codec.dtype == torch.float32
        if self.options.engine in ("auto", "fused") and not (
            is_float32 and policy.can_fuse(sample)
        ):
            return "it needs a float32 model, on the CPU or CUDA"
        return None

    def _plan_chain(
        self, inspection: ModelInspection, sample: Tensor
    ) -> list[tuple[str, torch.dtype]]:
        options, adapter, profile = self.options, self.adapter, inspection.profile
        name = "fused" if options.engine == "auto" else options.engine
        if options.engine == "auto":
            weight_count = (
                sum(map(Tensor.numel, adapter.inventory.parameters)) if sample.is_cpu else 0
            )
            if not policy.should_fuse(
                sample, profile, self.chunk_size, self.pass_count, weight_count
            ):
                return []
        self._is_capturable = policy.should_capture_graph(sample, profile, self.chunk_size)
        chain = []
        if options.precision == "auto" and name != "tvm" and adapter.dtype == torch.float32:
            chain = [
                (name, dtype)
                for dtype in policy.get_low_precision_dtypes(sample, profile, self.chunk_size)
            ]
        if chain and name == "fused" and sample.is_cpu:
            chain.append(("mixed", torch.bfloat16))
        return [*chain, (name, adapter.dtype)]

    def _warn_fallback(self, reason: object) -> None:
        if self.options.engine not in ("auto", "eager"):
            self.warnings.append(
                f"engine={self.options.engine!r} is unsupported ({reason}); falling back to 'eager'"
            )

    def _advance(self) -> None:
        """Moves to the next engine that has not already failed on this model."""
        while self.fallback_chain:
            assert self.entry is not None
            name, dtype = self.fallback_chain.pop(0)
            key = name, dtype, self.signature
            if self.options.engine != "auto" or self.entry.agreements.get(key, True):
                self.request = self._create_request(name, dtype)
                self.can_capture = name == "fused" and self._is_capturable
                self.dtype, self.precision = (
                    dtype,
                    name if name == "mixed" else _get_dtype_name(dtype),
                )
                engine = ENGINE_FACTORIES[name](self.request)
                is_half = dtype == torch.float16 and self.is_low_precision
                self.engine = self._add_check(
                    ScaledEngine(engine) if is_half else engine, self.entry, key
                )
                return
        self.engine, self.request, self.can_capture = self.reference, None, False
        self.dtype, self.precision = self.adapter.dtype, self.model_precision

    def _add_check(self, engine: Engine, entry: ModelCacheEntry, key: Any) -> Engine:
        is_16_bit = self.dtype.itemsize == 2
        if not entry.agreements.get(key):
            return CheckedEngine(
                engine, self.reference, is_16_bit, lambda: entry.agreements.update({key: True})
            )
        # No fingerprint shows every change in the caller's own Python, so that is always compared.
        may_differ = not self.adapter.inventory.is_from_known_libraries()
        may_differ |= is_16_bit and (entry.change_count > 0 or self.adapter.device.type == "cpu")
        if may_differ and not self.is_training:
            return CheckedEngine(engine, self.reference, is_16_bit, None)
        return engine


def _get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
