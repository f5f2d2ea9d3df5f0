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
from ..ops.broadcast import copy_where_, unsqueeze_like
from .exterior import ExteriorPointMethod
from .smooth_noise import SmoothNoise

# Until the first success, the amplitude grows from the first to the last of these multiples of the
# sample's range, and then starts again.
FIRST_AMPLITUDE, AMPLITUDE_GROWTH, LAST_AMPLITUDE = 0.02, 1.2, 4.0
UNBOUNDED_FACTOR = 1000  # It multiplies the last amplitude if the range is only an estimate.
SUCCESS_RATE = 0.4  # At which the amplitude is stationary.
SATURATION = 3.0  # Under L-infinity, elements beyond 1 / SATURATION have the full amplitude.
# Each is `final + excess / (1 + time / half_life)`. Time counts queries since the first success,
# except for the spread, where it is the fraction of all queries.
LEARNING_RATE = 0.012, 0.15, 100
AMPLITUDE_RATE = 0.004, 0.05, 10
SPREAD = 0.3, 1.5, 0.1
FINAL_FRACTION = 0.06  # Of the queries, during which the spread falls to zero.
# A longer streak of equal answers shows that the queries have left the boundary.
MAX_STREAK, MAX_AMPLITUDE_CHANGE = 4, 0.5
# After this many failures in a row the search returns to its best point, with half the spread. Each
# success restores some of it.
RESET_STREAK, SPREAD_RECOVERY = 12, 1.02


@dataclass
class NearestPoint(TensorBatch):
    """The nearest adversarial query. It is stored as `x` encoded within `distance`."""

    x: Tensor
    distance: Tensor  # Infinite before the first success.


@dataclass
class DecisionState(TensorBatch):
    mean: Tensor  # [N, noise size], with a root mean square of 1; zero before the first success.
    direction: Tensor  # Of the query in `state.x`.
    best_direction: Tensor
    amplitude: Tensor  # float64, like the rest.
    best_amplitude: Tensor
    best_distance: Tensor
    first_amplitude: Tensor
    last_amplitude: Tensor
    spread_factor: Tensor
    age: Tensor  # The queries since the first success.
    streak: Tensor  # Successes in a row, or minus the failures in a row.


def _decay(time: Tensor, final: float, excess: float, half_life: float) -> Tensor:
    return final + excess * half_life / (time + half_life)


def _lerp_rows_(rows: Tensor, end: Tensor, weight: Tensor) -> None:
    """With a boolean `weight` it is `copy_where_`, in a sixth of the time on the CPU."""
    rows.lerp_(end, weight.to(rows.dtype)[:, None])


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
                f'method="decision", the search on labels, does not support norm={options.norm!r}: '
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
        best_amplitude, age, streak = eps.new_zeros(3, len(x))
        return DecisionState(
            mean, direction, best_direction, amplitude.clamp(first, last), best_amplitude,
            torch.full_like(eps, torch.inf), first, last, torch.ones_like(eps), age, streak,
        )  # fmt: skip

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        is_success = self._query_(state, oracle, threat_model)
        progress = state.iteration.double() / max(self.steps, 1)
        spread = _decay(progress, *SPREAD)
        self._update_search_(
            state.method_state, is_success, state.is_moving & (state.iteration > 1), spread
        )
        self._propose_(state, oracle, spread * ((1 - progress) / FINAL_FRACTION).clamp(0, 1))

    def finish_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        self._query_(state, oracle, threat_model)

    def keep_point_(self, state: BatchState, is_nearest: Tensor) -> None:
        """May change `state.is_improved`, which selects the queries that become `state.x_best`."""

    def _query_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> Tensor:
        """Scores and records `state.x`. Returns which perturbed queries are adversarial."""
        own: DecisionState = state.method_state
        distance = _bound_distance(state, oracle)
        evaluation = self.evaluate_within(state, oracle, distance.maximum(state.eps), False)
        is_first, is_inside = state.iteration == 0, distance <= state.eps
        is_success = (evaluation.margin > 0) & (state.active_mask > is_first)
        state.has_signal |= state.active_mask
        # A non-finite output beyond the budget is only a failed query.
        evaluation = evaluation._replace(margin=evaluation.margin.where(is_inside, -torch.inf))
        self.track_feasible_(state, oracle, evaluation, is_inside & (is_success | is_first))
        is_nearest = is_success & (distance < own.best_distance)
        copy_where_(own.best_distance, distance, is_nearest)
        copy_where_(own.best_amplitude, own.amplitude, is_nearest)
        _lerp_rows_(own.best_direction, own.direction, is_nearest)
        self.keep_point_(state, is_nearest)
        threat_model.update_(state)
        return is_success

    @staticmethod
    def _update_search_(
        own: DecisionState, is_success: Tensor, is_answered: Tensor, spread: Tensor
    ) -> None:
        """Slots without `is_answered` keep every bit, since a frozen candidate may resume."""
        is_tracking = is_answered & (own.age > 0)
        streak = torch.where(is_success, own.streak.clamp_min(0) + 1, own.streak.clamp_max(0) - 1)
        should_reset = is_tracking & (streak <= -RESET_STREAK)
        copy_where_(own.streak, streak * ~should_reset, is_tracking)
        speedup = (streak.abs() - (MAX_STREAK - 1)).clamp_min(1).square()
        surprise = 2 * (is_success.double() - SUCCESS_RATE)

        weight = surprise * _decay(own.age, *LEARNING_RATE) / (spread * speedup)
        _lerp_rows_(own.mean, own.direction, weight.where(is_tracking, is_success))
        _lerp_rows_(own.mean, own.best_direction, should_reset)
        root_mean_square = own.mean.norm(dim=1) / own.mean.shape[1] ** 0.5
        own.mean /= root_mean_square.where(is_answered & (root_mean_square > 0), 1)[:, None]

        change = (_decay(own.age, *AMPLITUDE_RATE) * speedup).clamp_max(MAX_AMPLITUDE_CHANGE)
        tracked = (own.amplitude * (1 - surprise * change)).minimum(own.last_amplitude)
        grown = own.amplitude * AMPLITUDE_GROWTH
        grown = grown.where(grown <= own.last_amplitude, own.first_amplitude)
        copy_where_(own.amplitude, grown, is_answered > is_success)
        copy_where_(own.amplitude, own.best_amplitude.where(should_reset, tracked), is_tracking)

        recovered = (own.spread_factor * SPREAD_RECOVERY).clamp_max(1)
        copy_where_(own.spread_factor, recovered, is_success)
        copy_where_(own.spread_factor, own.spread_factor / 2, should_reset)
        own.age += is_tracking | is_success

    def _propose_(self, state: BatchState, oracle: LossOracle, spread: Tensor) -> None:
        """Writes the next query. For a slot that did not move, that is the one it has."""
        own: DecisionState = state.method_state
        x, threat_model = state.x, oracle.codec.threat_model
        assert state.random_key is not None
        noise = self.noise.draw(state.random_key, state.iteration)
        spread = (spread * own.spread_factor).where(own.age > 0, 1)
        torch.addcmul(own.mean, noise, spread.to(x.dtype)[:, None], out=own.direction)
        delta, amplitude = self.noise.upsample(own.direction), own.amplitude
        if threat_model.is_elementwise:
            delta, amplitude = delta.clamp(-1 / SATURATION, 1 / SATURATION), amplitude * SATURATION
        else:  # Noise along the mean would change the length, which hides the normal.
            length = (1 + spread.square()).sqrt() * self.noise.size**0.5
            amplitude = amplitude * length / own.direction.norm(dim=1).clamp_min(1e-30)
        torch.addcmul(state.origin, delta, unsqueeze_like(amplitude.to(x.dtype), x), out=x)
        if _has_whole_levels(oracle):
            # Each element rounds at its own threshold, so that the amplitude acts continuously.
            index = torch.arange(x[0].numel(), dtype=x.dtype, device=x.device).view(x.shape[1:])
            x += ((index * 37 % 64) - 31.5) / (64 * 255)
        threat_model.clamp_(x)
        if state.mask is not None:
            torch.where(state.mask, x, state.origin, out=x)


class MinNormDecision(Decision):
    """For `find_min_perturbation`, which passes a budget of 0 so that every query is made."""

    def keep_point_(self, state: BatchState, is_nearest: Tensor) -> None:
        state.is_improved.copy_(is_nearest)

    def get_result(self, state: BatchState) -> NearestPoint:
        return NearestPoint(state.x_best, state.method_state.best_distance)


def _has_whole_levels(oracle: LossOracle) -> bool:
    codec = oracle.codec
    return codec.is_uint8 and codec.threat_model.is_elementwise and codec.scale is None


def _bound_distance(state: BatchState, oracle: LossOracle) -> Tensor:
    """A float64 radius within which `state.x` can be stored."""
    threat_model, delta = oracle.codec.threat_model, (state.x - state.origin).flatten(1)
    distance = threat_model.compute_distance(
        delta if threat_model.is_elementwise else delta.double()
    )
    if _has_whole_levels(oracle):
        return oracle.codec.round_budget(distance.double() + 0.5 / 255)
    return distance.double() * (1 + 2**-22)  # The subtraction has rounded.
