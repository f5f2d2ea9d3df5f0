"""Random searches under L0 and for a patch, after Sparse-RS and Patch-RS (Croce et al., 2022).
Each query changes a part of the best point, and is kept if the loss rises."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..core.threat_models.l0 import L0ThreatModel
from ..core.threat_models.patch import PatchThreatModel
from ..ops.broadcast import copy_where_
from ..ops.l0 import INTERIOR_FRACTION, search_l0_
from ..ops.random import random_uniform
from .base import get_step_keys
from .square import RandomSearch

# A query changes the fraction `initial / (1 + SHRINK_RATE * sqrt(progress))` of the perturbation.
SPARSE_FRACTION, PATCH_FRACTION, SHRINK_RATE = 0.3, 0.4, 20
MOVE_PERIOD = 4  # Every fourth query moves the patch, and every second move may go anywhere.


@dataclass
class SparseSearchState(TensorBatch):
    accepted: Tensor
    accepted_loss: Tensor


class PatchProposal(NamedTuple):
    content: Tensor  # [N, C, H, W]: fractions of the range, with its corner at the first pixel.
    top: Tensor
    left: Tensor


@dataclass
class PatchSearchState(TensorBatch):
    proposal: PatchProposal  # Of `state.x`.
    accepted: PatchProposal
    accepted_loss: Tensor
    first_corner: Tensor  # [N, 2], like the next: the range of positions within the mask.
    last_corner: Tensor
    position_counts: Tensor  # [N, H * W] int32: the running count of the positions in the mask.


class _SupportSearch(RandomSearch):
    is_acceptable = staticmethod(torch.gt)  # Of a query's loss and the accepted one.

    def score_proposal_(self, state: BatchState, oracle: LossOracle) -> tuple[Tensor, Tensor]:
        """Makes a query. Returns whether it is the best so far, and the fraction of steps done."""
        accepted_loss = state.method_state.accepted_loss
        loss = self.make_query_(state, oracle, accepted_loss)
        is_accepted = state.is_moving & self.is_acceptable(loss, accepted_loss)
        copy_where_(accepted_loss, loss, is_accepted)
        return is_accepted, state.iteration.double() / self.steps


class SparseSearch(_SupportSearch):
    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SparseSearchState:
        return SparseSearchState(state.x.clone(), torch.full_like(state.eps, -torch.inf))

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        assert isinstance(threat_model, L0ThreatModel)
        is_accepted, progress = self.score_proposal_(state, oracle)
        search_l0_(
            *(state.x, state.method_state.accepted, is_accepted, state.is_moving),
            *(get_step_keys(state), SPARSE_FRACTION / (1 + SHRINK_RATE * progress.sqrt())),
            *(state.mask, state.origin, state.eps, threat_model.low, threat_model.high),
            threat_model.channel_count,
        )


class PatchSearch(_SupportSearch):
    """A query moves the patch, or sets a square of it to one color."""

    is_acceptable = staticmethod(torch.ge)  # On a plateau, position and content change together.

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> PatchSearchState:
        assert isinstance(threat_model, PatchThreatModel)
        low, high = threat_model.low, threat_model.high
        side = threat_model.get_side(state.eps)[:, None]
        region = torch.ones_like(state.x) if state.mask is None else state.mask
        first, size = (torch.stack(each, 1) for each in threat_model.find_bounding_box(region))
        last = (first + size - side).clamp_min(0)
        first = first.minimum(last)
        corner = torch.stack(threat_model.find_bounding_box(state.x - state.origin)[0], 1)
        top, left = corner.clamp(first, last).T.contiguous()
        fractions = ((state.x.flatten(1) - low) / (high - low)).nan_to_num_(0, 0, 0)
        proposal = PatchProposal(_shift_content(fractions, -top, -left, threat_model), top, left)
        accepted = PatchProposal._make(map(Tensor.clone, proposal))
        is_allowed = region.expand_as(state.x).reshape(proposal.content.shape).any(1).flatten(1)
        counts, loss = (
            is_allowed.cumsum(1, dtype=torch.int32),
            torch.full_like(state.eps, -torch.inf),
        )
        return PatchSearchState(proposal, accepted, loss, first, last, counts)

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        assert isinstance(threat_model, PatchThreatModel)
        own: PatchSearchState = state.method_state
        is_accepted, progress = self.score_proposal_(state, oracle)
        for accepted, latest in zip(own.accepted, own.proposal, strict=True):
            copy_where_(accepted, latest, is_accepted)
        proposal = self._draw_proposal(state, threat_model, progress)
        for latest, drawn in zip(own.proposal, proposal, strict=True):
            copy_where_(latest, drawn, state.is_moving)
        (content, top, left), low, high = proposal, threat_model.low, threat_model.high
        values = low.lerp(high, _shift_content(content, top, left, threat_model).flatten(1))
        window = threat_model.create_window(top, left, threat_model.get_side(state.eps))
        window = window.expand_as(content).reshape(state.x.shape)
        window = window if state.mask is None else window & state.mask
        x = values.clamp_(low, high).view_as(state.x).where(window, state.origin)
        copy_where_(state.x, x, state.is_moving)

    @staticmethod
    def _draw_proposal(
        state: BatchState, threat_model: PatchThreatModel, progress: Tensor
    ) -> PatchProposal:
        own: PatchSearchState = state.method_state
        (content, *corner), side = own.accepted, threat_model.get_side(state.eps)
        uniform = random_uniform(get_step_keys(state), 3 + content.shape[1]).to(content.dtype)
        should_move = state.iteration % MOVE_PERIOD == 0

        area = PATCH_FRACTION / (1 + SHRINK_RATE * progress.sqrt()) ** 2
        size = (side * area.sqrt()).round().long().clamp_min(1)
        offsets = (uniform[:, :2].abs().T * (side - size + 1)).long().minimum(side - size)
        window = threat_model.create_window(offsets[0], offsets[1], size * ~should_move)
        is_interior = uniform[:, 2:3].abs() < INTERIOR_FRACTION
        color = uniform[:, 3:].abs().where(is_interior, uniform[:, 3:] > 0)
        content = color[:, :, None, None].where(window, content)

        span = 0.75 * (1 - progress[:, None]) * (own.last_corner - own.first_corner) + 1
        moves = (uniform[:, :2] * span).round().long() * should_move[:, None]
        ranks = (uniform[:, :1].abs() * own.position_counts[:, -1:]).int() + 1
        center, width = torch.searchsorted(own.position_counts, ranks), content.shape[3]
        distant = torch.cat([center // width, center % width], 1) - side[:, None] // 2
        is_distant = state.iteration[:, None] % (2 * MOVE_PERIOD) == 0
        moved = distant.where(is_distant, torch.stack(corner, 1) + moves)
        moved = moved.clamp(own.first_corner, own.last_corner)
        return PatchProposal(content, *moved.unbind(1))


def _shift_content(
    values: Tensor, down: Tensor, right: Tensor, threat_model: PatchThreatModel
) -> Tensor:
    """`values` as [N, C, H, W], moved by these offsets. The edge repeats."""
    values = values.view(len(values), *threat_model.grid_shape)
    for dim, index in enumerate(threat_model.compute_offsets(down, right), 2):
        values = values.gather(
            dim, index.clamp(0, values.shape[dim] - 1)[:, None].expand_as(values)
        )
    return values
