"""One run of one method from one start: its state, its executor and its outcome."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._native.private_api import pytree
from ..core.engine import Engine
from ..core.objectives import OBJECTIVES
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState, Samples
from ..engines.selection import is_out_of_memory
from ..methods import METHODS, Method
from .context import AttackContext
from .cuda_graphs import GraphExecutor
from .executor import EagerExecutor
from .outcome import Outcome


@dataclass
class Stage:
    context: AttackContext
    options: AttackOptions  # With `steps` and `random_start` resolved.
    restart: int = 0  # Selects the random numbers.
    engine: Engine | None = None  # Replaces the selected engine, and has no fallback.
    expects_early_success: bool = False  # Most samples are likely to fall at the first step.

    def __post_init__(self) -> None:
        options, context = self.options, self.context
        self.threat_model = context.codec.threat_model
        method_type = self.get_method_type()
        self.method = method_type(options, self.threat_model)
        if not context.engines.is_splittable and method_type.stays_feasible:
            self.method.early_stop = False  # Every pass must see the whole batch.
        self.expects_early_success &= method_type.stays_feasible
        self.objective = objective = context.verifier.objective
        if (loss := method_type.get_loss(options) or options.loss) != objective.loss:
            self.objective = OBJECTIVES[options.task](loss, objective.targeted, objective.criterion)

    def get_method_type(self) -> type[Method]:
        return METHODS[self.options.method].select_variant(self.options)

    @property
    def uses_fast_engine(self) -> bool:
        engines = self.context.engines
        return self.engine is None and engines.engine is not engines.reference

    def recover(self, error: Exception) -> bool:
        """Whether the work that raised `error` can be repeated."""
        return (self.engine is None or is_out_of_memory(error)) and self.context.engines.recover(
            error
        )

    def get_engine_label(self, executor: EagerExecutor) -> tuple[str, str]:
        """The name and the precision of what ran."""
        engines = self.context.engines
        precision = engines.precision if self.engine is None else engines.model_precision
        return executor.oracle.engine.name + "+graph" * executor.is_state_reused, precision

    def create_executor(self, samples: Samples) -> EagerExecutor:
        context, engines, codec = self.context, self.context.engines, self.context.codec
        engine, eot_samples = (
            self.engine or engines.engine,
            self.options.eot_samples or context.eot_samples,
        )
        oracle = LossOracle(
            engine, self.objective, codec, context.verifier.validate_output, eot_samples
        )
        wrapped = self.method.wrap_oracle(oracle)
        can_capture = (
            engines.can_capture and self.engine is None and wrapped is oracle and eot_samples == 1
            and self.objective.is_capturable and self.threat_model.bounds is not None
            and samples.model_kwargs is None and samples.labels.dim() == 1
        )  # fmt: skip
        if not can_capture or (cache := context.graphs.acquire_cache()) is None:
            return EagerExecutor(self.method, wrapped, self.threat_model)
        key = (
            *(engine.name, engines.precision, engines.signature, codec.stored_dtype),
            *(
                type(self.method),
                self.method.steps,
                self.method.early_stop,
                self.options.random_start,
            ),
            *(
                self.objective.loss,
                self.objective.targeted,
                self.options.norm,
                self.options.normalized,
            ),
            *(self.threat_model.bounds, *(value is None for value in vars(samples).values())),
        )
        return GraphExecutor(self.method, oracle, self.threat_model, context.graphs, cache, key)

    def create_state(self, samples: Samples) -> BatchState:
        codec, method, key = self.context.codec, self.method, None
        origin = codec.decode(samples.images)
        if self.options.random_start or method.uses_random_key:
            assert samples.sample_index is not None
            key = samples.sample_index + self.context.get_seed_key(self.restart)
        if samples.start is not None:
            x = codec.decode(samples.start).clone()
        elif self.options.random_start and key is not None:
            x = self.threat_model.sample_start(origin, samples.eps, samples.mask, key)
        else:
            x = origin.clone()
        if samples.mask is not None and not samples.mask.is_contiguous():
            samples = samples.select(slice(None))
            samples.mask = samples.mask.contiguous()  # type: ignore[union-attr]
        x_best = torch.empty_like(x) if method.scores_last_point else x
        state = BatchState.create(samples, origin, x, x_best, key)
        state.method_state = method.create_state(state, self.threat_model)
        return state

    def create_outcome(
        self, state: BatchState, executor: EagerExecutor, copy: bool = False
    ) -> Outcome:
        """The outcome of slots that have finished or wait for verification."""
        method, draws = self.method, executor.oracle.eot_samples
        step_count = state.iteration - 1 if method.scores_last_point else state.iteration
        gradient_passes = step_count * (method.gradient_passes_per_step * draws)
        forward_passes = step_count * (method.forward_passes_per_step * draws)
        outcome = Outcome(
            self.context.codec.encode(state.x_best, state.origin, state.samples),
            *(
                None,
                gradient_passes,
                forward_passes + draws if method.scores_last_point else forward_passes,
            ),
            *(state.has_signal, state.has_nonfinite_output, state.has_nonfinite_gradient),
            *(state.best_margin, state.best_loss, state.initial_margin),
        )
        return pytree.tree_map_only(Tensor, Tensor.clone, outcome) if copy else outcome
