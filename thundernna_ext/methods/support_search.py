"""Random searches under L0 and for a patch, after Sparse-RS and Patch-RS (Croce et al., 2022).
Each query changes a part of the best point, and is kept if the loss rises."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..core.threat_models.l0 import L0ThreatModel
from ..core.threat_models.patch import PatchThreatModel
from ..ops.broadcast import copy_where_
from ..ops.random import random_uniform
from ..ops.square import draw_bits
from .square import RandomSearch

# A query changes the fraction `initial / (1 + SHRINK_RATE * sqrt(progress))` of the perturbation.
SPARSE_FRACTION, PATCH_FRACTION, SHRINK_RATE = 0.3, 0.4, 20
MOVE_PERIOD = 4  # Every fourth query moves the patch.
_KEPT_SCALE = 1e9  # It outweighs any random move in the projection.


@dataclass
class SearchState(TensorBatch):
    proposal: Any  # What `state.x` was made from.
    accepted: Any
    accepted_loss: Tensor


class _SupportSearch(RandomSearch):
    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: SearchState = state.method_state
        loss = self.query_(state, oracle, own.accepted_loss)
        is_accepted = state.is_moving & (loss > own.accepted_loss)
        copy_where_(own.accepted_loss, loss, is_accepted)
        for accepted, proposal in zip(own.accepted, own.proposal, strict=True):
            copy_where_(accepted, proposal, is_accepted)
        assert state.random_key is not None
        key = draw_bits(state.random_key, state.iteration)
        x = self.propose_(state, threat_model, key, state.iteration.to(state.x.dtype) / self.steps)
        copy_where_(state.x, x, state.is_moving)

    @abstractmethod
    def propose_(
        self, state: BatchState, threat_model: Any, key: Tensor, progress: Tensor
    ) -> Tensor:
        """Returns the next point, and records its proposal in the moving slots."""


class SparseSearch(_SupportSearch):
    """A query restores some changed positions, at least one, and moves as many others to random
    bounds."""

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SearchState:
        return SearchState([state.x], [state.x.clone()], torch.full_like(state.eps, -torch.inf))

    def propose_(
        self, state: BatchState, threat_model: L0ThreatModel, key: Tensor, progress: Tensor
    ) -> Tensor:
        shape = len(state), threat_model.channel_count, threat_model.max_distance
        delta = state.method_state.accepted[0] - state.origin
        uniform = random_uniform(key, threat_model.low.numel()).to(delta.dtype)
        # A restored position's random move is the shortest, so another one replaces it.
        priorities = uniform[:, : shape[2]].abs() * threat_model.find_changes(delta)
        limit = 1 - SPARSE_FRACTION / (1 + SHRINK_RATE * progress.sqrt())
        is_kept = (priorities > 0) & (priorities < priorities.amax(1).minimum(limit)[:, None])
        moves = threat_model.convert_to_moves(uniform, state.mask).view(shape)
        kept = (
            delta.view(shape).sign_().mul_((threat_model.high - threat_model.low).view(shape[1:]))
        )
        x = torch.where(is_kept[:, None], kept.mul_(_KEPT_SCALE), moves).view_as(delta)
        return threat_model.project_(x.add_(state.origin), state.origin, state.eps)


class PatchSearch(_SupportSearch):
    """A query moves the patch, or paints a square of it in one color. A proposal is the content,
    as fractions of the range with its corner at the first pixel, and its top and left."""

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        self.low, self.high = threat_model.low, threat_model.high

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SearchState:
        assert isinstance(threat_model, PatchThreatModel)
        side, sizes = threat_model.get_side(state.eps), threat_model.grid_shape[1:]
        starts = threat_model.find_bounding_box(state.x - state.origin)[0]
        top, left = (each.minimum(size - side) for each, size in zip(starts, sizes, strict=True))
        fractions = ((state.x.flatten(1) - self.low) / (self.high - self.low)).nan_to_num_(0, 0, 0)
        proposal = [_shift(fractions, -top, -left, threat_model), top, left]
        accepted_loss = torch.full_like(state.eps, -torch.inf)
        return SearchState(proposal, [each.clone() for each in proposal], accepted_loss)

    def propose_(
        self, state: BatchState, threat_model: PatchThreatModel, key: Tensor, progress: Tensor
    ) -> Tensor:
        own: SearchState = state.method_state
        (content, *corner), side = own.accepted, threat_model.get_side(state.eps)
        channel_count, *sizes = threat_model.grid_shape
        uniform = random_uniform(key, 2 + channel_count).to(content.dtype)
        should_move = state.iteration % MOVE_PERIOD == 0

        area = PATCH_FRACTION / (1 + SHRINK_RATE * progress.sqrt()) ** 2
        size = (side * area.sqrt()).round().long().clamp_min(1)
        offsets = (uniform[:, :2].abs().T * (side - size + 1)).long().minimum(side - size)
        window = threat_model.create_window(offsets[0], offsets[1], size * ~should_move)
        color = (uniform[:, 2:, None, None] > 0).to(content.dtype)
        content = color.where(window, content)

        reach = 0.75 * (1 - progress) * should_move
        top, left = (
            (start + (step * (reach * size + should_move)).round().long())
            .clamp_min(0)
            .minimum(size - side)
            for start, step, size in zip(corner, uniform.T, sizes, strict=False)
        )
        for destination, source in zip(own.proposal, (content, top, left), strict=True):
            copy_where_(destination, source, state.is_moving)
        fractions = _shift(content, top, left, threat_model).flatten(1)
        values = self.low.lerp(self.high, fractions).clamp_(self.low, self.high).view_as(state.x)
        window = (
            threat_model.create_window(top, left, side).expand_as(content).reshape(state.x.shape)
        )
        return values.where(window if state.mask is None else window & state.mask, state.origin)


def _shift(values: Tensor, down: Tensor, right: Tensor, threat_model: PatchThreatModel) -> Tensor:
    """`values` as [N, C, H, W], moved by these offsets. The edge repeats."""
    values = values.view(len(values), *threat_model.grid_shape)
    for dim, index in enumerate(threat_model.compute_offsets(down, right), 2):
        values = values.gather(
            dim, index.clamp(0, values.shape[dim] - 1)[:, None].expand_as(values)
        )
    return values
