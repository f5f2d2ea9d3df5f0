"""The base of methods whose iterates may lie outside the budget."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.oracle import LossEvaluation, LossOracle
from ..core.state import BatchState
from ..ops.broadcast import copy_where_
from .base import Method


class ExteriorPointMethod(Method):
    """`create_state` must set `state.x_best` to the origin, which stays the result until an
    iterate lies inside the budget."""

    stays_feasible = False

    @staticmethod
    def evaluate_within(
        state: BatchState, oracle: LossOracle, radius: Tensor, with_gradient: bool
    ) -> LossEvaluation:
        """Scores `state.x`, quantized within `radius` instead of the budget."""
        relaxed = replace(state, samples=replace(state.samples, eps=radius))
        return oracle.evaluate(relaxed, with_gradient=with_gradient)

    def track_feasible_(
        self, state: BatchState, oracle: LossOracle, evaluation: LossEvaluation, is_feasible: Tensor
    ) -> None:
        """`track_`, except that only points with `is_feasible` can be best points or candidates."""
        loss, margin, _ = evaluation
        is_first = state.active_mask & (state.iteration == 0)
        ranked_margin = margin.where(is_feasible | margin.isnan(), -torch.inf)
        ranked_loss = loss.where(is_feasible, -torch.inf)
        self.track_(state, oracle, LossEvaluation(ranked_loss, ranked_margin, None))
        copy_where_(state.initial_margin, margin, is_first)
        state.is_improved.logical_and_(is_feasible)
