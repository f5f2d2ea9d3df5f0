"""One run of one method: takes its samples through a fixed number of slots.

Without early stopping all slots finish together, and nothing is read from the device. With it,
every few iterations the stage verifies the candidates and refills the free slots. A candidate is
frozen until then, so the interval does not change any result.
"""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..core.batch import concatenate, find_indices
from ..core.engine import Engine
from ..core.errors import is_out_of_memory, logger
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState, Samples
from ..methods import METHODS, Method
from .context import AttackContext
from .cuda_graphs import StaleGraphError, create_executor
from .executor import Executor
from .outcome import Outcome

# The multiply-adds that amortize one read of the slots and the bookkeeping after it.
_WORK_PER_SYNC = {"cpu": 2e8, "cuda": 5e11}
_FREE = -1


@dataclass
class Stage:
    """With early stopping every outcome has a verdict. A sample that ran out of steps has that of
    its best point if `samples.clean_verdict` is None, and else that clean verdict."""

    context: AttackContext
    options: AttackOptions  # With `steps` and `random_start` resolved.
    samples: Samples
    restart: int = 0  # Selects the random numbers.
    engine: Engine | None = None  # Replaces the selected engine, and has no fallback.
    expects_early_success: bool = False  # Most samples are likely to be fooled by the first step.
    method_type: type[Method] | None = None  # Replaces the one that `options` names.

    def __post_init__(self) -> None:
        options, context = self.options, self.context
        method_type = self.method_type or METHODS[options.method].select_variant(options)
        self.method = method_type(options, context.codec.threat_model)
        if not context.engines.is_splittable and method_type.stays_feasible:
            self.method.early_stop = False  # Every pass must see the whole batch.
        self.expects_early_success &= method_type.stays_feasible
        self.objective = objective = context.verifier.objective
        if (loss := method_type.own_loss or options.loss) != objective.loss:
            self.objective = options.objective_type(loss, objective.targeted, objective.criterion)
        if self.samples.clean_output is not None:  # No slot needs it.
            self.samples = replace(self.samples, clean_output=None)
        self.parts: list[Outcome] = []
        self.finished_indices: list[np.ndarray] = []
        self.waiting = deque([np.arange(len(self.samples))])
        self.owners = np.empty(0, dtype=np.int64)  # The index of each slot's sample, or _FREE.
        self.engine_labels: dict[tuple[str, str], None] = {}

    def run(self) -> Outcome:
        """Samples for which a fast engine overflowed or found no gradient are attacked again on the
        caller's own model, so that only the model itself can make a sample look masked."""
        engines, samples = self.context.engines, self.samples
        uses_fast_engine = self.engine is None and engines.engine is not engines.reference
        outcome, retry = self._run_all(), None
        if uses_fast_engine:
            is_sound = outcome.has_signal > (
                outcome.has_nonfinite_output | outcome.has_nonfinite_gradient
            )
            if not is_sound.all():
                if outcome.verdict is not None:
                    outcome.has_nonfinite_gradient &= ~outcome.success
                    is_sound |= outcome.success
                if len(index := find_indices(~is_sound & (samples.eps > 0))):
                    retry = replace(self, samples=samples.select(index), engine=engines.reference)
        if retry is None or len(index) < len(samples):
            for name, precision in self.engine_labels:
                self.context.engine_names[name] = self.context.precisions[precision] = None
        if retry is not None:
            logger.info("%d samples had no finite gradient on a fast engine; retrying", len(index))
            outcome.assign_(index, retry.run())
        return outcome

    def _run_all(self) -> Outcome:
        """If an engine gives way, the samples in flight are requeued for the next one."""
        while self.waiting:
            try:
                run = self._run_refilling if self.method.early_stop else self._run_in_blocks
                run(self._create_executor())
            except (RuntimeError, MemoryError) as error:
                may_recover = self.engine is None or is_out_of_memory(error)
                is_stale = isinstance(error, StaleGraphError)
                if not (is_stale or (may_recover and self.context.engines.recover(error))):
                    raise
                self.waiting.appendleft(self.owners[self.owners != _FREE])
                self.owners = self.owners[:0]
        outcome, order = concatenate(self.parts), np.concatenate(self.finished_indices)
        is_sorted = (order[1:] > order[:-1]).all()
        return outcome if is_sorted else outcome.select(self._to_device(order.argsort()))

    def _create_executor(self) -> Executor:
        context, options = self.context, self.options
        engine, eot_samples = (
            self.engine or context.engines.engine,
            options.eot_samples or context.eot_samples,
        )
        oracle = LossOracle(
            engine, self.objective, context.codec, context.verifier.validate_output, eot_samples
        )
        arguments = self.method, oracle, options, context.get_seed_key(self.restart)
        return create_executor(context.graphs, self.samples, *arguments)

    def _run_in_blocks(self, executor: Executor) -> None:
        method = self.method
        while self.waiting:
            indices = self._take_waiting(self.context.engines.chunk_size)
            self.owners = indices.copy()
            is_whole = len(indices) == len(self.samples)
            samples = (
                self.samples
                if is_whole
                else self.samples.select(slice(indices[0], indices[-1] + 1))
            )
            executor.load(executor.create_state(samples))
            executor.run_steps(method.steps)
            if method.scores_last_point:
                executor.finish()
            outcome = executor.create_outcome(executor.state, executor.is_state_reused)
            self._collect(outcome, np.arange(len(indices)), executor)

    def _run_refilling(self, executor: Executor) -> None:
        steps, max_interval = self.method.steps, self._get_max_interval()
        self.owners = self._take_waiting(self.context.engines.chunk_size)
        self._load(executor, executor.create_state(self._select_samples(self.owners)))
        interval, remaining_steps = 1, steps
        while True:
            if remaining_steps:
                executor.run_steps(min(interval, remaining_steps))
            else:
                executor.finish()
            state = executor.state
            status = torch.stack([state.iteration, state.active_mask, state.is_candidate])
            iterations, is_active, is_candidate = status.cpu().numpy()
            is_live = self.owners != _FREE
            is_running, live_count = is_live & (is_active > 0), int(is_live.sum())
            if max_interval == 1 and self.expects_early_success:
                self._verify_first_steps(executor, np.flatnonzero(is_running & (iterations == 1)))
            stopped = np.flatnonzero(is_live & (is_active == 0))
            # A few frozen slots cost less than a pass of the caller's model does on a GPU.
            if len(stopped) and (max_interval == 1 or 8 * len(stopped) >= live_count):
                flags = is_candidate[stopped] > 0, iterations[stopped] <= steps
                is_running[self._retire(executor, stopped, *flags)] = True
            is_running &= self.owners != _FREE
            remaining_steps = steps - int(iterations[is_running].min(initial=steps))
            if self._refill(executor):
                remaining_steps = steps
            live = np.flatnonzero(self.owners != _FREE)
            if not len(live):
                return
            is_worthwhile = max_interval == 1 and not executor.is_state_reused
            if len(live) < len(state) and (is_worthwhile or executor.should_shrink(len(live))):
                self.owners = self.owners[live]
                self._load(executor, state.select(self._to_device(live)))
            interval = min(max(interval, int(iterations.max()) // 2), max_interval)

    def _get_max_interval(self) -> int:
        engines, steps = self.context.engines, self.method.steps
        if engines.options.engine == "eager" or not engines.multiply_add_count:
            return 1
        work = engines.multiply_add_count * min(engines.chunk_size, len(self.samples))
        amortizing = int(_WORK_PER_SYNC["cpu" if self.samples.images.is_cpu else "cuda"] // work)
        return max(1, min(amortizing, max(8, steps // 100)))

    def _take_waiting(self, count: int) -> np.ndarray:
        indices = np.concatenate(self.waiting) if len(self.waiting) > 1 else self.waiting[0]
        self.waiting = deque([indices[count:]] if len(indices) > count else [])
        return indices[:count].copy()

    def _to_device(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(indices).to(self.samples.images.device)

    def _select_samples(self, indices: np.ndarray) -> Samples:
        return self.samples.select(self._to_device(indices))

    def _load(self, executor: Executor, state: BatchState) -> None:
        executor.load(state)
        self.owners = np.append(self.owners, np.full(len(executor.state) - len(state), _FREE))

    def _refill(self, executor: Executor) -> bool:
        slots = np.flatnonzero(self.owners == _FREE)
        if not self.waiting or not len(slots):
            return False
        indices = self._take_waiting(len(slots))
        slots = slots[: len(indices)]
        self.owners[slots] = indices
        executor.state.assign_(
            self._to_device(slots), executor.create_state(self._select_samples(indices))
        )
        return True

    def _retire(
        self,
        executor: Executor,
        slots: np.ndarray,
        is_candidate: np.ndarray,
        has_steps_left: np.ndarray,
    ) -> np.ndarray:
        """Frees the stopped `slots`, and returns those that resume: unconfirmed candidates."""
        verifier = self.context.verifier
        state = executor.state.select(self._to_device(slots))
        outcome, samples = executor.create_outcome(state), state.samples
        if samples.clean_verdict is None or is_candidate.all():
            outcome.verdict = verifier.verify(outcome.adversarial, samples)
            outcome.forward_passes += verifier.passes_per_verdict
        else:
            outcome.verdict = samples.clean_verdict
            if is_candidate.any():
                rows = self._to_device(np.flatnonzero(is_candidate))
                outcome.verdict.assign_(
                    rows, verifier.verify(outcome.adversarial[rows], samples.select(rows))
                )
                outcome.forward_passes[rows] += verifier.passes_per_verdict
        resumes = is_candidate & has_steps_left
        if resumes.any():
            resumes &= ~outcome.success.cpu().numpy()
        if resumes.any():
            resumed = self._to_device(slots[resumes])
            executor.state.active_mask[resumed] = True
            executor.state.is_candidate[resumed] = False
            outcome = outcome.select(self._to_device(np.flatnonzero(~resumes)))
        self._collect(outcome, slots[~resumes], executor)
        return slots[resumes]

    def _verify_first_steps(self, executor: Executor, slots: np.ndarray) -> None:
        """Verifies the points after one step directly, which saves the successes a gradient."""
        if not len(slots):
            return
        state, verifier = executor.state.select(self._to_device(slots)), self.context.verifier
        state.x_best, state.iteration = state.x, state.iteration + 1
        outcome = executor.create_outcome(state)
        outcome.verdict = verifier.verify(outcome.adversarial, state.samples)
        successful_slots = np.flatnonzero(outcome.success.cpu().numpy())
        executor.state.active_mask[self._to_device(slots[successful_slots])] = False
        self._collect(
            outcome.select(self._to_device(successful_slots)), slots[successful_slots], executor
        )

    def _collect(self, outcome: Outcome, slots: np.ndarray, executor: Executor) -> None:
        if len(slots):
            self.parts.append(outcome)
            self.finished_indices.append(self.owners[slots])
            self.owners[slots] = _FREE
            engines = self.context.engines
            name = executor.oracle.engine.name + "+graph" * executor.is_state_reused
            self.engine_labels[
                name, engines.model_precision if self.engine else engines.precision
            ] = None
