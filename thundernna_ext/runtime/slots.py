"""Takes one method's samples through a fixed number of slots.

Without early stopping all slots finish together, and nothing is read from the device. With it,
every few iterations the stage verifies the candidates and refills the free slots. A candidate is
frozen until then, so the interval does not change any result.
"""

from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..core.batch import concatenate
from ..core.options import AttackOptions
from ..core.oracle import LossOracle, LossVariant
from ..core.state import BatchState, Samples
from ..methods import Method
from .context import AttackContext
from .cuda_graphs import StaleGraphError, create_executor
from .executor import Executor
from .outcome import Outcome
from .queries import QueryBudget

# The multiply-adds that amortize one read of the slots and the bookkeeping after it.
_WORK_PER_SYNC = {"cpu": 2e8, "cuda": 5e11}
_FREE = -1


@dataclass
class SlotLoop:
    """The fields are those of `Stage`."""

    context: AttackContext
    options: AttackOptions
    samples: Samples
    restart: int
    expects_early_success: bool
    method_type: type[Method]
    losses: tuple[LossVariant, ...]

    def __post_init__(self) -> None:
        options, context, method_type = self.options, self.context, self.method_type
        self.eot_samples = options.eot_samples or context.eot_samples
        self.queries = context.verifier.queries
        if self.queries is not None:
            self.rows = self.queries.get_rows(self.samples)
            self.options = options = replace(options, steps=self._limit_steps(self.queries))
            self.expects_early_success = False
        self.method = method_type(options, context.codec.threat_model)
        if not context.engines.is_splittable and method_type.stays_feasible:
            self.method.early_stop = False  # Every pass must see the whole batch.
        self.expects_early_success &= method_type.stays_feasible
        self.objective = objective = context.verifier.objective
        if (loss := method_type.own_loss or options.loss) != objective.loss:
            self.objective = options.create_objective(objective.targeted, loss)
        if self.samples.clean_output is not None:  # No slot needs it.
            self.samples = replace(self.samples, clean_output=None)
        self.parts: list[Outcome] = []
        self.finished_indices: list[np.ndarray] = []
        self.waiting = deque([np.arange(len(self.samples))])
        self.owners = np.empty(0, dtype=np.int64)  # The index of each slot's sample, or _FREE.
        self.is_exhausted = np.zeros(len(self.samples), dtype=bool)  # Of `max_queries`.
        self.engine_labels: dict[tuple[str, str], None] = {}

    def _limit_steps(self, queries: QueryBudget) -> int:
        """Compresses the schedule to `max_queries`. With early stopping each sample stops when its
        own passes are spent, so its schedule need not depend on another's."""
        options, method_type, engines = self.options, self.method_type, self.context.engines
        self.step_cost = method_type.forward_passes_per_step * self.eot_samples
        self.step_cost *= self.context.runs_model
        available = queries.count_available(self.rows).min()
        stops_early = method_type(options, self.context.codec.threat_model).early_stop
        if stops_early and engines.is_splittable:
            available = (options.max_queries or 0) - queries.reserve
        steps = int(available - self.eot_samples) // max(self.step_cost, 1)
        if steps < options.steps and self.step_cost:
            self.context.note_query_limit()
            return max(steps, 1)
        return options.steps

    def _charge_slots(self) -> AbstractContextManager[None]:
        if self.queries is None:
            return nullcontext()
        return self.queries.charge(self.rows[self.owners[self.owners != _FREE]])

    def _stop_exhausted(self, executor: Executor, queries: QueryBudget) -> None:
        """Leaves a sample that is out of passes no step, whether it runs or awaits its verdict."""
        available = queries.count_available(self.rows[self.owners])
        is_exhausted = (available < max(self.step_cost, 1)) & (self.owners != _FREE)
        self.is_exhausted[self.owners[is_exhausted]] = True
        if is_exhausted.any():
            self.context.note_query_limit()
            executor.state.active_mask[self._to_device(np.flatnonzero(is_exhausted))] = False

    def run(self) -> Outcome:
        """If an engine gives way, the samples in flight are requeued for the next one."""
        while self.waiting:
            try:
                run = self._run_refilling if self.method.early_stop else self._run_in_blocks
                run(self._create_executor())
            except (RuntimeError, MemoryError) as error:
                if not (isinstance(error, StaleGraphError) or self.context.engines.recover(error)):
                    raise
                self.waiting.appendleft(self.owners[self.owners != _FREE])
                self.owners = self.owners[:0]
        outcome, order = concatenate(self.parts), np.concatenate(self.finished_indices)
        is_sorted = (order[1:] > order[:-1]).all()
        return outcome if is_sorted else outcome.select(self._to_device(order.argsort()))

    def _create_executor(self) -> Executor:
        context, options = self.context, self.options
        engine, validate = context.engines.engine, context.verifier.validate_output
        variants = {
            loss: options.create_objective(self.objective.targeted, loss.name)
            for loss in self.losses
        }
        oracle = LossOracle(
            engine, self.objective, context.codec, validate, self.eot_samples, variants
        )
        arguments = self.method, oracle, options, context.get_seed_key(self.restart)
        return create_executor(context.graphs, context.engines, self.samples, *arguments)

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
            with self._charge_slots():
                executor.run_steps(method.steps)
                if method.scores_last_point:
                    executor.finish()
            outcome = self._create_outcome(executor, executor.state, executor.is_state_reused)
            self._collect(outcome, np.arange(len(indices)), executor)

    def _run_refilling(self, executor: Executor) -> None:
        steps, max_interval = self.method.steps, self._get_max_interval()
        self.owners = self._take_waiting(self.context.engines.chunk_size)
        self._load(executor, executor.create_state(self._select_samples(self.owners)))
        interval, remaining_steps = 1, steps
        while True:
            with self._charge_slots():
                if remaining_steps:
                    executor.run_steps(min(interval, remaining_steps))
                else:
                    executor.finish()
            if self.queries is not None:
                self._stop_exhausted(executor, self.queries)
            state = executor.state
            status = torch.stack([state.iteration, state.active_mask, state.is_candidate])
            iterations, is_active, is_candidate = status.cpu().numpy()
            is_live = self.owners != _FREE
            is_running, live_count = is_live & (is_active > 0), int(is_live.sum())
            if max_interval == 1 and self.expects_early_success:
                self._verify_first_steps(executor, np.flatnonzero(is_running & (iterations == 1)))
            stopped = np.flatnonzero(is_live & (is_active == 0))
            resumed = stopped[:0]
            # A few frozen slots cost less than a pass of the caller's model does on a GPU.
            if len(stopped) and (max_interval == 1 or 8 * len(stopped) >= live_count):
                can_resume = (iterations[stopped] <= steps) > self.is_exhausted[
                    self.owners[stopped]
                ]
                flags = is_candidate[stopped] > 0, can_resume
                resumed = self._retire(executor, stopped, *flags)
                is_running[resumed] = True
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
            # A slot that resumes may freeze again at once, as it does on tied scores.
            interval = min(2 * interval, max(interval, int(iterations.max()) // 2), max_interval)
            interval = 1 if len(resumed) else interval

    def _get_max_interval(self) -> int:
        engines, steps = self.context.engines, self.method.steps
        if engines.options.engine == "eager" or self.queries or not engines.multiply_add_count:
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
        outcome, samples = self._create_outcome(executor, state), state.samples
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
        outcome = self._create_outcome(executor, state)
        outcome.verdict = verifier.verify(outcome.adversarial, state.samples)
        successful_slots = np.flatnonzero(outcome.success.cpu().numpy())
        executor.state.active_mask[self._to_device(slots[successful_slots])] = False
        self._collect(
            outcome.select(self._to_device(successful_slots)), slots[successful_slots], executor
        )

    def _create_outcome(self, executor: Executor, state: BatchState, copy: bool = False) -> Outcome:
        outcome = executor.create_outcome(state, copy)
        if not self.context.runs_model:
            outcome.forward_passes = torch.zeros_like(outcome.forward_passes)
        return outcome

    def _collect(self, outcome: Outcome, slots: np.ndarray, executor: Executor) -> None:
        if len(slots):
            self.parts.append(outcome)
            self.finished_indices.append(self.owners[slots])
            self.owners[slots] = _FREE
            name = executor.oracle.engine.name + "+graph" * executor.is_state_reused
            self.engine_labels[name, self.context.engines.precision] = None
