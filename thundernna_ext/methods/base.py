"""What the runtime requires of a method."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossEvaluation, LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..ops.progress import track_progress_


class Method(ABC):
    """One iteration scores `state.x` and moves it. It is a fixed sequence of launches that writes
    the state in place and reads no value, so that it can be replayed as a CUDA graph. A method's
    tensors and attributes may depend only on the arguments of its constructor."""

    default_steps: ClassVar[int] = 1
    default_random_start: ClassVar[bool] = False
    gradient_passes_per_step: ClassVar[int] = 1  # 0 for a black-box method.
    forward_passes_per_step: ClassVar[int] = 1
    target_count: ClassVar[int] = 0  # It runs once toward each of this many other classes.
    uses_random_key: ClassVar[bool] = False  # It draws random numbers after the start.
    stops_early: ClassVar[bool] = False  # Whatever the option `early_stop` says.
    requires_autograd: ClassVar[bool] = False
    stays_feasible: ClassVar[bool] = True  # `state.x` is always inside the budget.
    has_step_size: ClassVar[bool] = True
    own_loss: ClassVar[str | None] = None  # The built-in loss that replaces `options.loss`.
    has_strong_first_step: ClassVar[bool] = False  # It is worth verifying on its own.
    compares_outputs: ClassVar[bool] = (
        False  # 16-bit logits would mislead it, as without gradients.
    )

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        self.steps: int = options.steps
        self.early_stop = options.early_stop or self.stops_early
        # A single step is returned unscored, which saves a forward pass.
        self.scores_last_point = self.steps > 1 or self.early_stop

    @staticmethod
    def supports_norm(threat_model: type[ThreatModel]) -> bool:
        return not threat_model.is_discrete

    @classmethod
    def validate_options(cls, options: AttackOptions) -> None:
        """Rejects options that contradict the method."""
        if not cls.supports_norm(options.threat_model_type):
            raise ValueError(
                f'method={options.method!r} does not support norm={options.norm!r}: use "apgd"'
            )
        if cls.own_loss is not None and options.loss not in ("ce", cls.own_loss):
            raise ValueError(
                f"method={options.method!r} has its own loss: leave out loss={options.loss!r}, "
                'or use method="apgd"'
            )
        if options.step_size is not None and options.threat_model_type.is_discrete:
            raise ValueError(f"norm={options.norm!r} has no step size: leave out step_size")
        if options.step_size is not None and not cls.has_step_size:
            raise ValueError(f"method={options.method!r} has no step size: leave out step_size")

    @classmethod
    def select_variant(cls, options: AttackOptions) -> type["Method"]:
        """The class that implements the method for these options."""
        return cls

    def get_result(self, state: BatchState) -> TensorBatch | None:
        """What the method finds, if that is not `state.x_best`."""
        return None

    @abstractmethod
    def create_state(self, state: BatchState, threat_model: ThreatModel) -> TensorBatch | Tensor:
        """The method's own state for new samples. It may overwrite their start, `state.x`."""

    @abstractmethod
    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        """One iteration. Only slots with `state.is_moving`, which `track_` sets, may move."""

    def finish_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        """The iteration when no slot has a step left, which needs no gradient."""
        self.track_(state, oracle, oracle.evaluate(state, with_gradient=False))
        threat_model.update_(state)

    def track_(
        self,
        state: BatchState,
        oracle: LossOracle,
        evaluation: LossEvaluation,
        is_feasible: Tensor | None = None,
    ) -> None:
        """Counts the iteration, flags improved points, and deactivates finished slots. Points
        without `is_feasible` cannot be best points or candidates."""
        track_progress_(
            *(evaluation.loss, evaluation.margin, is_feasible, state.iteration, state.active_mask),
            *(state.is_candidate, state.is_improved, state.is_moving, state.has_nonfinite_output),
            None if self.gradient_passes_per_step else state.has_signal,
            *(state.best_rank, state.best_margin, state.best_loss, state.initial_margin),
            *(self.steps, self.steps + self.scores_last_point, self.early_stop),
            oracle.objective.ranks_by_loss,
        )


def get_step_size(state: BatchState, eps_multiple: float) -> Tensor:
    """A new [N] float64 tensor: the caller's step size, or else this multiple of the budget."""
    step_size = state.samples.step_size
    return state.eps * eps_multiple if step_size is None else step_size.clone()


def get_step_keys(state: BatchState) -> Tensor | None:
    """Keys whose streams of `random_uniform` differ at each iteration; None in a run without
    random numbers. A stream's low bits are hashed, so one multiplication separates them."""
    key = state.random_key
    return None if key is None else key.add(state.iteration, alpha=0x9E3779B97F4A7C15 - 2**64)
