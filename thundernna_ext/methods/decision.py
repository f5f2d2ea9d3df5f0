"""A search that needs only to know whether each query is adversarial.

A query is `origin + amplitude * (mean + spread * noise)`, saturated under L-infinity. The amplitude
falls after a success and rises after a failure, so the queries straddle the decision boundary, and
each answer gives the sign of the noise along its normal. The mean moves toward a success and away
from a failure, so it turns toward that normal. Unlike in HopSkipJump and RayS, no query is spent on
a bisection.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..core.threat_models.l2 import L2ThreatModel
from ..core.threat_models.linf import LinfThreatModel
from ..ops.decision import SearchScalars, adapt_search_, write_query_
from .exterior import ExteriorPointMethod
from .smooth_noise import SmoothNoise

# Until the first success, the amplitude grows from the first to the last of these multiples of the
# sample's range, and then starts again.
FIRST_AMPLITUDE, LAST_AMPLITUDE = 0.02, 4.0
UNBOUNDED_FACTOR = 1000  # It multiplies the last amplitude if the range is only an estimate.


@dataclass
class NearestPoint(TensorBatch):
    """The nearest adversarial query. It is stored as `x` encoded within `distance`."""

    x: Tensor
    distance: Tensor  # Infinite before the first success.


@dataclass
class DecisionState(TensorBatch):
    """ops/decision.py describes the fields."""

    mean: Tensor
    direction: Tensor
    best_direction: Tensor
    scalars: Tensor
    is_nearest: Tensor
    distance: Tensor


class Decision(ExteriorPointMethod):
    """The first query is the origin, which stays the result until a success lies within `eps`."""

    default_steps = 2500
    gradient_passes_per_step = 0
    uses_random_key = True
    stops_early = True
    has_step_size = False

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        self.steps -= 1  # `finish_` makes the last query.

    @staticmethod
    def supports_norm(threat_model: type[ThreatModel]) -> bool:
        return issubclass(threat_model, LinfThreatModel | L2ThreatModel)

    @classmethod
    def validate_options(cls, options: AttackOptions) -> None:
        if not cls.supports_norm(options.threat_model_type):
            raise ValueError(
                f'The search on labels (method="decision") does not support norm={options.norm!r}: '
                'use norm="linf" or norm="l2"'
            )
        if not options.objective_type.has_criterion and options.is_adversarial is None:
            raise ValueError(
                f'method="decision" requires is_adversarial=, since task={options.task!r} does not '
                "define a success"
            )
        super().validate_options(options)

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> DecisionState:
        x, eps = state.x.copy_(state.origin), state.eps
        state.x_best.copy_(x)
        self.noise = SmoothNoise(x.shape[1:], x.dtype, x.device)
        origin = x.flatten(1).double()
        reach = (threat_model.high - origin).maximum(origin - threat_model.low).amax(1)
        is_bounded, magnitude = reach < 1e30, origin.abs().amax(1)
        reach = reach.where(is_bounded, magnitude.where(magnitude > 0, 1))
        first, last = FIRST_AMPLITUDE * reach, LAST_AMPLITUDE * reach
        last = last.where(is_bounded, UNBOUNDED_FACTOR * last)
        # A large budget is tried at once.
        amplitude = (eps / threat_model.compute_distance(torch.ones_like(origin[:1]))) * 0.99
        mean, direction, best_direction = x.new_zeros(3, len(x), self.noise.size)
        scalars = SearchScalars(
            amplitude.clamp(first, last), first, last, torch.full_like(eps, torch.inf),
            torch.ones_like(eps), *eps.new_zeros(4, len(x)),
        )  # fmt: skip
        return DecisionState(
            mean, direction, best_direction, torch.stack(scalars, 1),
            torch.zeros_like(state.active_mask), torch.zeros_like(eps),
        )  # fmt: skip

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: DecisionState = state.method_state
        codec, is_saturated = oracle.codec, threat_model.is_elementwise
        dither = 1 / 255 if codec.has_whole_levels else 0.0
        # A radius within which the query can be stored. The subtraction has rounded.
        distance = (
            codec.round_budget(own.distance + dither / 2) if dither else own.distance * (1 + 2**-22)
        )
        evaluation = self.evaluate_within(state, oracle, distance.maximum(state.eps), False)
        is_first, is_inside = state.iteration == 0, distance <= state.eps
        is_success = (evaluation.margin > 0) & (state.active_mask > is_first)
        state.has_signal |= state.active_mask
        # A non-finite output beyond the budget is only a failed query.
        evaluation = evaluation._replace(margin=evaluation.margin.where(is_inside, -torch.inf))
        self.track_(state, oracle, evaluation, is_inside & (is_success | is_first))
        adapt_search_(
            *(own.mean, own.direction, own.best_direction, own.scalars, own.is_nearest, is_success),
            *(state.is_moving, distance, state.iteration, state.random_key, self.noise.sequences),
            *(self.steps, is_saturated),
        )
        self.select_points_(state)
        threat_model.update_(state)
        write_query_(
            *(state.x, own.distance, self.noise.upsample(own.direction), state.origin, own.scalars),
            *(state.is_moving, threat_model.low, threat_model.high, state.mask, dither),
            is_saturated,
        )

    def finish_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        self.step_(state, oracle, threat_model)

    def select_points_(self, state: BatchState) -> None:
        """May change `state.is_improved`, which selects the queries that become `state.x_best`."""


class MinNormDecision(Decision):
    """For `find_min_perturbation`, which passes a budget of 0 so that every query is made."""

    def select_points_(self, state: BatchState) -> None:
        state.is_improved.copy_(state.method_state.is_nearest)

    def get_result(self, state: BatchState) -> NearestPoint:
        scalars = SearchScalars(*state.method_state.scalars.unbind(1))
        return NearestPoint(state.x_best, scalars.best_distance.contiguous())
