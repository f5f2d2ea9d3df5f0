"""The base of methods whose iterates may lie outside the budget."""

from dataclasses import replace

from torch import Tensor

from ..core.oracle import LossEvaluation, LossOracle
from ..core.state import BatchState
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
