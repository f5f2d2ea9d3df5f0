"""Replays a whole iteration, model included, as one CUDA graph."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._native.private_api import copy_all_, pytree
from ..core.errors import UnsupportedError, is_out_of_memory, logger
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState, Samples
from ..engines.checked import CheckedEngine, PassRecord
from ..engines.fused import FoldedWeights
from ..engines.selection import EngineSelector
from ..methods import Method
from .executor import Executor

_MIN_ITERATION_COUNT = 4  # A capture costs about as much as this many iterations.
_MIN_PADDED_SIZE = 16
_MAX_CAPTURE_COUNT = 48
_MAX_STATE_FRACTION = 1 / 16  # Of the device's memory, for the slots that one model's graphs keep.


class StaleGraphError(RuntimeError):
    """The graphs no longer matched the model and were dropped. The engine itself is unaffected."""


@dataclass(eq=False)
class _Capture:
    state: BatchState
    step: torch.cuda.CUDAGraph
    finish: torch.cuda.CUDAGraph | None
    refresh: torch.cuda.CUDAGraph | None  # Folds the live weights into what the others read.
    records: list[PassRecord]  # The engine's last pass in the last `step`.
    pass_count: int  # In one `step`, over all slots.
    resources: Any  # What the graphs read and nothing else keeps alive.
    byte_count: int


@dataclass
class _GraphCache:
    """One model's graphs. They share a memory pool, so one call uses them at a time."""

    capture_stream: torch.cuda.Stream
    last_stream: torch.cuda.Stream
    pool: Any = field(default_factory=torch.cuda.graph_pool_handle)
    captures: dict[Any, _Capture] = field(default_factory=dict)  # Least recently used first.
    iteration_counts: Counter[Any] = field(default_factory=Counter)
    is_disabled: bool = False

    def clear(self) -> None:
        self.captures.clear()
        self.pool = torch.cuda.graph_pool_handle()  # A pool without graphs cannot be used again.


class GraphSession:
    """One call's exclusive use of its model's graphs."""

    def __init__(self, engines: EngineSelector) -> None:
        self.engines = engines  # An executor may run another selector of the same model.
        self.cache: _GraphCache | None = None
        self.refreshed: set[_Capture] = set()

    def acquire_cache(self) -> _GraphCache | None:
        entry, device = self.engines.entry, self.engines.adapter.device
        if self.cache is None and entry.lock.acquire(blocking=False):
            stream = torch.cuda.current_stream(device)
            if "graphs" not in entry.programs:
                entry.programs["graphs"] = _GraphCache(torch.cuda.Stream(device), stream)
            self.cache = cache = entry.programs["graphs"]
            if stream != cache.last_stream:
                stream.wait_stream(cache.last_stream)
                cache.last_stream = stream
        return None if self.cache is None or self.cache.is_disabled else self.cache

    def close(self) -> None:
        if self.cache is not None:
            self.engines.entry.lock.release()


def create_executor(
    session: GraphSession,
    engines: EngineSelector,
    samples: Samples,
    method: Method,
    oracle: LossOracle,
    options: AttackOptions,
    seed_key: int,
) -> Executor:
    """One that replays graphs, if an iteration reads nothing that a graph would freeze."""
    objective, bounds = oracle.objective, oracle.codec.threat_model.bounds
    can_capture = (
        engines.can_capture and options.max_queries is None and oracle.eot_samples == 1
        and objective.is_capturable and bounds is not None
        and samples.model_kwargs is None and samples.labels.dim() == 1
    )  # fmt: skip
    if not can_capture or engines.request is None or (cache := session.acquire_cache()) is None:
        return Executor(method, oracle, options, seed_key)
    executor = GraphExecutor(method, oracle, options, seed_key)
    executor.session, executor.engines, executor.cache = session, engines, cache
    executor.key = (
        *(engines.request.key, oracle.codec.stored_dtype, options.norm, options.normalized, bounds),
        *(type(method), method.steps, method.early_stop, options.random_start),
        *(objective.loss, objective.targeted, *oracle.variants),
        *(value is None for value in vars(samples).values()),
    )
    return executor


class GraphExecutor(Executor):
    session: GraphSession
    engines: EngineSelector
    cache: _GraphCache
    key: tuple  # Everything that an iteration reads, apart from its state and the weights.
    capture: _Capture | None = None

    def should_shrink(self, live_count: int) -> bool:
        return self._get_size(live_count) < len(self.state)

    def load(self, state: BatchState) -> None:
        cache, size = self.cache, self._get_size(len(state))
        key = *self.key, size
        capture = cache.captures.pop(key, None)
        if capture is None:
            cache.iteration_counts[key] += self.method.steps
            if cache.iteration_counts[key] >= _MIN_ITERATION_COUNT and not cache.is_disabled:
                capture = self._capture(_copy_padded(state, size))
        self.capture, self.is_state_reused = capture, capture is not None
        if capture is None:
            self.state = state
            return
        cache.captures[key], self.state = capture, capture.state
        _load_state_(capture.state, state)
        if capture not in self.session.refreshed and capture.refresh is not None:
            capture.refresh.replay()
        self.session.refreshed.add(capture)

    def run_steps(self, count: int) -> None:
        if self.capture is None:
            return super().run_steps(count)
        for index in range(count):
            self.capture.step.replay()
            if not index:
                self._compare_replay(self.capture)
        self.engines.adapter.session.pass_count += count * self.capture.pass_count
        return None

    def finish(self) -> None:
        if self.capture is None or self.capture.finish is None:
            super().finish()
        else:
            self.capture.finish.replay()
            self.engines.adapter.session.pass_count += len(self.state)

    def _get_size(self, count: int) -> int:
        """A batch that will shrink is padded to a power of two, so that few graphs serve it."""
        if not self.method.early_stop:
            return count
        padded = max(1 << (count - 1).bit_length(), _MIN_PADDED_SIZE)
        return max(min(padded, self.engines.chunk_size), count)

    def _compare_replay(self, capture: _Capture) -> None:
        """A graph from an earlier call has frozen the model's Python as it was then."""
        engines, engine = self.engines, self.oracle.engine
        assert isinstance(engine, CheckedEngine)
        compared = engines.adapter.session.compared
        is_trusted = engines.adapter.inventory.is_stock or id(capture) in compared
        if is_trusted and not engine.is_output_pending:
            return
        try:
            engine.compare(capture.records[0], with_gradient=engines.has_verdicts)
        except UnsupportedError as error:
            logger.info("The model's CUDA graphs are stale: %s", error)
            self.cache.clear()
            raise StaleGraphError from error
        compared.add(id(capture))

    def _capture(self, state: BatchState) -> _Capture | None:
        """Returns None, and disables the model's graphs, unless a replay equals the launches."""
        cache, request, tensors = self.cache, self.engines.request, state.get_tensors()
        engine, model_session = self.oracle.engine, self.engines.adapter.session
        records: list[PassRecord] = []
        assert request is not None and isinstance(engine, CheckedEngine)
        weights = request.weights

        def record_step() -> None:
            engine.records = records
            try:
                self.method.step_(state, self.oracle, self.threat_model)
            finally:
                engine.records = None

        initial = [tensor.clone() for tensor in tensors]
        self.state, initial_x = state, state.x.clone()
        self._evict(sum(tensor.nbytes for tensor in tensors))
        cache.capture_stream.wait_stream(cache.last_stream)
        try:
            with torch.cuda.device(state.x.device), torch.cuda.stream(cache.capture_stream):
                Executor.run_steps(self, 1)  # Lets the libraries plan and allocate first.
                expected_x = state.x.clone()
                if self.method.scores_last_point:
                    Executor.finish(self)
                try:
                    finish = refresh = None
                    if not all(one.is_empty for one in weights):
                        refresh = self._record(lambda: list(map(FoldedWeights.refresh_, weights)))
                    if self.method.scores_last_point:
                        finish = self._record(
                            lambda: self.method.finish_(state, self.oracle, self.threat_model)
                        )
                    pass_count = -model_session.pass_count
                    step = self._record(record_step)
                    pass_count += model_session.pass_count
                except RuntimeError as error:
                    if is_out_of_memory(error) or isinstance(error, UnsupportedError):
                        cache.clear()
                        raise
                    self._disable_graphs(error)
                    return None
        finally:
            cache.last_stream.wait_stream(cache.capture_stream)
        copy_all_(tensors, initial)
        step.replay()
        error_size, move_size = ((x - expected_x).abs().sum() for x in (state.x, initial_x))
        if not error_size <= 0.1 * move_size:
            self._disable_graphs("a replay differs from its own launches")
            return None
        owned = [one.get_folded_tensors() for one in weights] or engine.engine
        resources = self.method, self.threat_model, self.oracle.codec.get_constants(), owned
        byte_count = sum(tensor.nbytes for tensor in tensors)
        capture = _Capture(state, step, finish, refresh, records, pass_count, resources, byte_count)
        model_session.compared.add(id(capture))
        return capture

    def _disable_graphs(self, reason: object) -> None:
        logger.info("CUDA graphs gave way to plain launches: %s", reason)
        self.cache.is_disabled = True
        self.cache.clear()

    def _record(self, work: Callable[[], Any]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()  # torch.cuda.graph would also empty the allocator's cache.
        graph.capture_begin(self.cache.pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        return graph

    def _evict(self, byte_count: int) -> None:
        captures = self.cache.captures
        limit = (
            _MAX_STATE_FRACTION * torch.cuda.get_device_properties(self.state.x.device).total_memory
        )
        while len(captures) >= _MAX_CAPTURE_COUNT or (
            captures and byte_count + sum(one.byte_count for one in captures.values()) > limit
        ):
            self.session.refreshed.discard(captures.pop(next(iter(captures))))
        if not captures:
            self.cache.clear()


def _copy_padded(state: BatchState, size: int) -> BatchState:
    """A copy with `size` slots, in which fields that are one tensor remain one."""
    rows = torch.arange(size, device=state.x.device).clamp_(max=len(state) - 1)
    copies = {id(tensor): tensor.index_select(0, rows) for tensor in state.get_tensors()}
    return pytree.tree_map_only(Tensor, lambda tensor: copies[id(tensor)], state)


def _load_state_(slots: BatchState, state: BatchState) -> None:
    pairs = zip(slots.get_tensors(), state.get_tensors(), strict=True)
    destinations, sources = zip(*{id(pair[0]): pair for pair in pairs}.values(), strict=True)
    count = len(state)
    if count < len(slots):
        destinations = tuple(tensor[:count] for tensor in destinations)
        slots.active_mask[count:] = False
        slots.is_candidate[count:] = False
    copy_all_(list(destinations), list(sources))
