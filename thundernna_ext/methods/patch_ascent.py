"""Gradient ascent on a patch, together with a search for its position.

One gradient ranks positions poorly, but the gain of a first try predicts that of many steps, and
varies smoothly. So a run first explores: it tries the position whose gain, estimated from its tried
neighbors and the linearized loss, is highest after a bonus for distance from them. It then spends
its remaining steps on the positions that have gained most, until each stalls.

The content lies on one tensor of the image's size, so overlapping positions share their progress.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..core.threat_models.patch import PatchThreatModel
from ..ops.box import compute_slack
from ..ops.broadcast import copy_where_
from ..ops.l0 import perturb_gradient
from .base import Method, get_step_keys

PIXELS_PER_TRIAL_STEP = 4  # A position is tried for one step for each of these in the side.
# The fraction of the steps that explore is `minimum + excess / the steps of a trial`.
EXPLORATION = 0.3, 0.5
PRIOR_WEIGHT, EXPLORATION_BONUS, STALL_BONUS = 0.1, 3.0, 0.5
MOMENTUM = 0.6
# Step k at a position moves 1 / (1 + k * side * STEP_DECAY) of the range, and at least MIN_STEP.
STEP_DECAY, MIN_STEP = 0.05, 0.04
STALL_DECAY = 8  # Each step without a gain adds this to k * side, so that values can settle midway.


@dataclass
class PatchState(TensorBatch):
    content: Tensor  # [N, C, H, W], like the next.
    momentum: Tensor
    prior: Tensor  # [N, positions], like the next five: the linearized gain; negative if invalid.
    gain_sums: Tensor  # Of the trials nearby, weighted by their distance.
    weight_sums: Tensor
    gains: Tensor  # The best at each position.
    step_counts: Tensor
    stall_counts: Tensor  # The steps that did not raise the gain.
    initial_loss: Tensor  # [N], like the rest.
    total_gain: Tensor  # Of all trials. Its quotient with the next calibrates the prior.
    total_prior: Tensor
    position: Tensor


class PatchAscent(Method):
    """Gains are relative to the first point: the origin, or a random start. Given `start`, it
    keeps the position of that."""

    has_strong_first_step = True

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> PatchState:
        assert isinstance(threat_model, PatchThreatModel)
        count, (_, height, width) = len(state), threat_model.grid_shape
        content = state.x.view(count, *threat_model.grid_shape).clone()
        side = threat_model.get_side(state.eps).clamp_min(1)
        top, left = threat_model.find_bounding_box(state.x - state.origin)[0]
        position = top.minimum(height - side) * width + left.minimum(width - side)
        if state.samples.start is not None:
            state.x.copy_(state.origin)
        maps, scalars = state.x.new_zeros(6, count, height * width), state.eps.new_zeros(3, count)
        return PatchState(content, torch.zeros_like(content), *maps, *scalars, position)  # type: ignore[call-arg]

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        assert isinstance(threat_model, PatchThreatModel)
        own: PatchState = state.method_state
        evaluation = oracle.evaluate(state)
        assert evaluation.grad is not None
        self.track_(state, oracle, evaluation)
        threat_model.update_(state, evaluation.grad)
        shape, side = own.content.shape, threat_model.get_side(state.eps)
        low, high = (bound.view(shape[1:]) for bound in (threat_model.low, threat_model.high))
        origin, grad = (
            state.origin.view(shape),
            perturb_gradient(evaluation.grad, get_step_keys(state)).view(shape),
        )
        is_first = state.is_moving & (state.iteration == 1)
        is_later = state.is_moving > is_first

        linear_gains = (grad.abs() * compute_slack(origin, grad, low, high)).sum(1)
        prior = threat_model.sum_squares(linear_gains, side).flatten(1)
        copy_where_(own.prior, prior.to(grad.dtype), is_first)
        copy_where_(own.initial_loss, evaluation.loss, is_first)
        copy_where_(own.momentum, grad, is_first)

        step_count = self._record_gain_(own, evaluation.loss, is_later, side, threat_model)
        window = threat_model.create_window(*threat_model.split_position(own.position), side)
        weight = (window & is_later.view(-1, 1, 1, 1)).to(grad.dtype)
        own.momentum.lerp_(grad, weight * (1 - MOMENTUM))
        stall_count = own.stall_counts.gather(1, own.position[:, None])[:, 0]
        step_size = (
            1 / (1 + (step_count * side + STALL_DECAY * stall_count) * STEP_DECAY)
        ).clamp_min(MIN_STEP)
        own.content.addcmul_(
            own.momentum.sign() * (high - low), weight * step_size.view(-1, 1, 1, 1)
        )

        if state.samples.start is None:
            self._select_position_(state, step_count, side)
            window = threat_model.create_window(*threat_model.split_position(own.position), side)
            is_new = state.is_moving & (own.step_counts.gather(1, own.position[:, None])[:, 0] == 0)
            vertex = origin + own.momentum.sign() * (2 * (high - low))
            torch.where(window & is_new.view(-1, 1, 1, 1), vertex, own.content, out=own.content)
        own.content.clamp_(low, high)
        window = window if state.mask is None else window & state.mask.view(shape)
        copy_where_(state.x, own.content.where(window, origin).view_as(state.x), state.is_moving)

    @staticmethod
    def _record_gain_(
        own: PatchState,
        loss: Tensor,
        is_scored: Tensor,
        side: Tensor,
        threat_model: PatchThreatModel,
    ) -> Tensor:
        """Returns the steps so far at each sample's position."""
        index, dtype, is_scored = own.position[:, None], own.gains.dtype, is_scored[:, None]
        gain = (loss - own.initial_loss)[:, None].to(dtype).nan_to_num(0).clamp(0, 1e15) * is_scored
        best_gain = own.gains.gather(1, index)
        own.gains.scatter_(1, index, gain.maximum(best_gain))
        own.stall_counts.scatter_add_(1, index, (is_scored & (gain <= best_gain)).to(dtype))
        step_count = own.step_counts.scatter_add_(1, index, is_scored.to(dtype)).gather(1, index)

        is_trial_end = (is_scored & (step_count == _count_trial_steps(side)[:, None])).to(dtype)
        offsets = threat_model.compute_offsets(*threat_model.split_position(own.position))
        radius = side.clamp_min(1).to(dtype)[:, None, None]
        # The limit keeps the product of the two from being denormal, which is slow.
        rows, columns = ((each / radius).square_().clamp_max_(20).neg_().exp_() for each in offsets)
        weights, gain = (rows * columns).flatten(1) * is_trial_end, gain.maximum(best_gain)
        own.gain_sums.addcmul_(weights, gain)
        own.weight_sums += weights
        own.total_gain += (gain * is_trial_end)[:, 0]
        own.total_prior += (own.prior.gather(1, index) * is_trial_end)[:, 0]
        return step_count[:, 0]

    def _select_position_(self, state: BatchState, step_count: Tensor, side: Tensor) -> None:
        own: PatchState = state.method_state
        trial_steps, is_tried = _count_trial_steps(side), own.step_counts > 0
        scale = ((own.total_gain + 1e-9) / (own.total_prior + 1e-9)).to(own.prior.dtype)[:, None]
        weights = own.weight_sums + PRIOR_WEIGHT
        estimates = own.gain_sums.addcmul(own.prior, PRIOR_WEIGHT * scale) / weights
        estimates *= 1 + EXPLORATION_BONUS * (PRIOR_WEIGHT / weights).sqrt()
        # Beyond the first step, a position without a gradient has no content to try.
        estimates.masked_fill_(is_tried | (own.prior <= 0), -1)
        estimate, untried = estimates.max(1)
        bonuses = 1 + STALL_BONUS / (1 + own.stall_counts / trial_steps[:, None])
        best = (own.gains * bonuses).masked_fill_(~is_tried, -1).argmax(1)
        fraction = EXPLORATION[0] + EXPLORATION[1] / trial_steps
        should_explore = (state.iteration <= (self.steps * fraction).clamp_min(1)) & (estimate >= 0)
        is_in_trial = (step_count > 0) & (step_count < trial_steps)
        copy_where_(
            own.position, untried.where(should_explore, best), state.is_moving > is_in_trial
        )


def _count_trial_steps(side: Tensor) -> Tensor:
    return (side // PIXELS_PER_TRIAL_STEP).clamp_min(1)
