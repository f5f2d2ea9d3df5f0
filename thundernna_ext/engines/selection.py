"""Selects one call's engine, and the engines to fall back on."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..core.codec import InputCodec
from ..core.engine import Engine
from ..core.errors import UnsupportedError, is_out_of_memory, logger
from ..core.state import Samples
from ..models import ModelAdapter
from . import policy
from .cache import ModelCacheEntry, get_cache_entry
from .checked import CheckedEngine
from .factories import ENGINE_FACTORIES, EngineRequest, create_reference_engine
from .labels import LabelEngine
from .sequential import SequentialEngine

_AUTO_ENGINES = ("sequential", "traced", "fused")


class EngineSelector:
    """A fallback chain of engines that ends in `reference`, the caller's own model. `chunk_size`
    samples pass through an engine at once. Each fallback is logged, and `warnings` explains why an
    engine that the caller asked for did not run."""

    def __init__(self, adapter: ModelAdapter, codec: InputCodec, samples: Samples) -> None:
        self.adapter, self.codec, self.options, self.samples = (
            adapter,
            codec,
            codec.options,
            samples,
        )
        self.reference = create_reference_engine(adapter, codec)
        self.engine: Engine = self.reference
        self.precision = self.model_precision = str(adapter.dtype).removeprefix("torch.")
        self.request: EngineRequest | None = None  # Of the current engine, if it is a fast one.
        self.is_splittable = adapter.spec.is_independent
        sizes, shape = adapter.session.max_batch_sizes, codec.sample_shape
        sizes[shape] = max(sizes.get(shape, 1), len(samples))
        # Copies of a few samples may fill a batch as large as one that the model has been given.
        self.max_chunk_size = min(self.options.batch_size or 2**62, sizes[shape])
        self.chunk_size = self.max_chunk_size
        if not self.is_splittable and adapter.session.batch_size:
            self._limit_chunk_size(adapter.session.batch_size)
        if self.is_splittable and self.options.engine != "eager":
            self._limit_chunk_size(policy.get_chunk_size(codec.device, codec.sample_shape.numel()))
        self.entry: Any = None
        self.can_capture, self.multiply_add_count = False, 0  # For one sample; 0 if unknown.
        self.warnings: list[str] = []
        self._candidates: list[EngineRequest] = []  # The engines that have not been tried.
        self._requests: list[EngineRequest] = []  # The current engine's remaining precisions.
        self._failures: dict[Any, str] = {}

    @property
    def is_low_precision(self) -> bool:
        return self.precision != self.model_precision

    @cached_property
    def full_precision(self) -> "EngineSelector":
        """The selector for what 16 bits cannot decide."""
        other = EngineSelector(self.adapter, self.codec, self.samples)
        other.options, other.warnings = replace(self.options, precision="full"), self.warnings
        other.select_engine(self.entry, self.pass_count, self.has_verdicts, self.is_training)
        return other

    def get_output_error(self) -> float:
        """The largest difference that was seen between the engine's output and the model's."""
        assert self.request is not None and isinstance(self.engine, CheckedEngine)
        errors, key = self.entry.output_errors, self.request.key
        errors[key] = max(errors.get(key, 0.0), self.engine.output_error)
        return errors[key]

    def select_engine(
        self, entry: ModelCacheEntry | None, pass_count: int, has_verdicts: bool, is_training: bool
    ) -> None:
        """`pass_count` estimates the call's work, in passes of one sample."""
        self.pass_count, self.has_verdicts, self.is_training = pass_count, has_verdicts, is_training
        adapter, requested = self.adapter, self.options.engine
        reasons = {
            "the model's tensors were created in inference mode": adapter.has_inference_tensors,
            "a sample's output depends on its batch": not self.is_splittable,
            "the model returns class indices": getattr(adapter.spec.output, "is_index", False),
            "the model has hooks": not adapter.inventory.is_stock and adapter.inventory.has_hooks(),
            "the model has a fixed batch size": adapter.inventory.batch_size_limits[1] < 2**62,
            "a randomized model cannot be compared with its rewrite": adapter.spec.is_randomized,
        }
        if reason := next(filter(reasons.get, reasons), None):
            return self.report_fallback(requested, self.precision, reason)
        options, codec = self.options, self.codec
        self.entry = entry = entry or get_cache_entry(adapter)
        signature: tuple[Any, ...] = (
            *(codec.shape_key, codec.dtype, options.mean, options.std, codec.scale is None),
            *(options.task, adapter.spec.output, self.samples.model_kwargs is None),
        )
        if codec.device.type == "cuda":
            backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
            signature += tuple(backend.fp32_precision for backend in backends)
        adapter = adapter.with_scores()
        self._candidates = [
            EngineRequest(
                adapter, codec, self.samples, entry, signature, pass_count, name, self.precision
            )
            for name in (_AUTO_ENGINES if requested == "auto" else [requested])
        ]
        return self._advance()

    def recover(self, error: Exception) -> bool:
        """Prepares to repeat the work that raised `error`. Returns False if the error is the
        caller's to see."""
        if is_out_of_memory(error) and self.shrink_chunks():
            return True
        if self.request is None or not (
            is_out_of_memory(error) or isinstance(error, UnsupportedError)
        ):
            return False
        if isinstance(error, UnsupportedError):
            self._failures[self.request.key] = str(error)
        self.report_fallback(self.request.name, self.precision, error)
        self._advance()
        return True

    def shrink_chunks(self) -> bool:
        """After running out of memory. Returns False if that is not possible."""
        if self.chunk_size == 1 or not self.is_splittable:
            return False
        self.chunk_size //= 2
        logger.info("Out of memory; continuing with %d samples at a time", self.chunk_size)
        return True

    def update_cache(self) -> None:
        """Called after the call has succeeded, which shows that the model was not at fault."""
        if self._failures:
            self.entry.failures |= self._failures

    def report_fallback(self, name: str, precision: str, reason: object) -> None:
        logger.info("engine=%r in %s gave way: %s", name, precision, reason)
        if self.options.engine != "auto" and not self._requests:
            self.warnings.append(
                f"engine={name!r} is unsupported ({reason}); falling back to 'eager'"
            )

    def _count_rows(self) -> int:
        """The number of samples in a typical pass of this call."""
        return min(self.chunk_size, len(self.samples))

    def _limit_chunk_size(self, limit: int) -> None:
        self.chunk_size = min(self.max_chunk_size, limit)

    def _advance(self) -> None:
        """Moves to the next engine that accepts the model, or else to the model itself."""
        while self._candidates or self._requests:
            if not self._requests:
                self._requests = self._plan_precisions(self._candidates.pop(0))
                continue
            request = self._requests.pop(0)
            try:
                if self.options.engine == "auto" and request.key in self.entry.failures:
                    raise UnsupportedError(self.entry.failures[request.key])
                return self._create_engine(request)
            except UnsupportedError as error:
                self._failures[request.key] = str(error)
                self.report_fallback(request.name, request.precision, error)
        self.engine, self.request, self.can_capture = self.reference, None, False
        self.precision = self.model_precision
        return None

    def _plan_precisions(self, request: EngineRequest) -> list[EngineRequest]:
        factory, device = ENGINE_FACTORIES[request.name], self.codec.device
        if factory.is_chain:
            return [request]
        profile = request.get_profile()
        self.multiply_add_count, element_count = (
            profile.multiply_add_count,
            self.codec.sample_shape.numel(),
        )
        self._limit_chunk_size(policy.get_chunk_size(device, element_count, profile))
        if not profile.is_comparable:
            self.report_fallback(request.name, request.precision, "the model has a nested output")
            return []
        work = self._count_rows(), request.pass_count, self.adapter.inventory.parameters
        if self.options.engine == "auto" and not policy.should_fuse(device, profile, *work):
            return []
        # Neither labels nor a query limit leave room to settle what 16 bits cannot resolve.
        is_exact = self.adapter.spec.is_label_only or self.options.max_queries is not None
        if is_exact or self.options.precision != "auto" or self.adapter.dtype != torch.float32:
            return [request]
        faster = policy.get_low_precisions(device, profile, self._count_rows())
        precisions = [each for each in factory.low_precisions if each in faster]
        return [*(replace(request, precision=each, weights=[]) for each in precisions), request]

    def _create_engine(self, request: EngineRequest) -> None:
        adapter, entry, key, device = self.adapter, self.entry, request.key, self.codec.device
        factory = ENGINE_FACTORIES[request.name]
        engine = factory.create(request)
        self.request, self.precision = request, request.precision
        self.can_capture = factory.is_capturable and device.type == "cuda"
        if isinstance(engine, SequentialEngine):
            self.multiply_add_count = engine.multiply_add_count
            self._limit_chunk_size(engine.chunk_size)
        elif factory.is_capturable:
            self.can_capture = policy.should_capture_graph(
                device, request.get_profile(), self.chunk_size
            )
        is_16_bit = request.dtype.itemsize == 2
        if adapter.spec.is_label_only:
            scores = create_reference_engine(request.adapter, self.codec)
            checked: CheckedEngine = LabelEngine(engine, scores, adapter.session, self.reference)
        else:
            checked = CheckedEngine(engine, self.reference, adapter.session, is_16_bit)
        self.engine = checked
        if key in adapter.session.compared:
            return
        if self.has_verdicts or key not in entry.agreements:
            agreements = entry.agreements, adapter.session.compared
            checked.on_agreement = lambda: [each.add(key) for each in agreements]
        # In 16 bits, new weights or new inputs can cost accuracy.
        may_differ = (
            is_16_bit and (entry.change_count > 0 or device.type == "cpu") and not self.is_training
        )
        checked.is_output_pending = may_differ or checked.on_agreement is not None
