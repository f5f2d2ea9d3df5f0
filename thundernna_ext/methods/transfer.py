"""An attack whose perturbation also fools other models: momentum (Dong et al., 2018), random input
transforms (Xie et al., 2019) and a smoothed gradient (Dong et al., 2019)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossEvaluation, LossOracle, apply_mask
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..ops.broadcast import unsqueeze_like
from ..ops.square import draw_bits
from .base import Method, get_step_size
from .transforms import AffineTransform, is_image_batch, smooth_gradient

IDENTITY_PERIOD = 5  # Every fifth gradient is taken at the point itself.
# Wider transforms transfer better but take more gradients to average out. Their range is 1 for
# this many gradients, and grows with the square root up to MAX_TRANSFORM_RANGE.
UNIT_RANGE_GRADIENTS, MAX_TRANSFORM_RANGE = 40, 1.2


@dataclass
class TransferState(TensorBatch):
    momentum: Tensor  # The sum of the gradients so far, each at unit mean magnitude.
    step_size: Tensor


class Transfer(Method):
    """Each step takes `eot_samples` gradients: for images on randomly warped copies, and for other
    inputs at random points of a ball around `x`. The result is the last point, because the margin
    on the source model does not predict transfer."""

    default_steps = 100
    uses_random_key = True

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        self.scores_last_point = self.early_stop
        self.may_warp = options.objective_type.is_warp_invariant

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> TransferState:
        eps_multiple = min(max(2.5 / self.steps, 0.25), 1)
        return TransferState(torch.zeros_like(state.x), get_step_size(state, eps_multiple))

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: TransferState = state.method_state
        x = oracle.codec.quantize(state.x, state.origin, state.samples)
        draw_count = oracle.eot_samples
        warps = self.may_warp and is_image_batch(x)
        direction, loss, margin, grad_total = x.new_zeros(()), *state.eps.new_zeros(3, len(x))
        for draw in range(draw_count):
            counter = state.iteration * draw_count + draw
            evaluation = self._evaluate_transformed(state, oracle, x, counter, warps)
            assert evaluation.grad is not None
            grad, total = _normalize(apply_mask(evaluation.grad, state))
            direction, grad_total = direction + grad, grad_total + total
            loss, margin = loss + evaluation.loss, margin + evaluation.margin
        self.track_(state, oracle, LossEvaluation(loss / draw_count, margin / draw_count, None))
        state.has_nonfinite_gradient |= state.is_moving & ~grad_total.isfinite()
        if warps:
            direction = apply_mask(smooth_gradient(direction), state)
        own.momentum.addcmul_(direction, unsqueeze_like(state.is_moving.to(x.dtype), x))
        threat_model.update_(state, own.momentum, own.step_size)

    def _evaluate_transformed(
        self, state: BatchState, oracle: LossOracle, x: Tensor, counter: Tensor, warps: bool
    ) -> LossEvaluation:
        """Scores a random transform of `x`. The gradient is with respect to `x`."""
        assert state.random_key is not None
        key, is_transformed = draw_bits(state.random_key, counter), counter % IDENTITY_PERIOD != 0
        if not warps:
            threat_model, radius = oracle.codec.threat_model, state.eps * is_transformed
            return oracle.evaluate_once(
                state, threat_model.sample_start(x, radius, state.mask, key), True
            )
        extent = math.sqrt(self.steps * oracle.eot_samples / UNIT_RANGE_GRADIENTS)
        extents = is_transformed.double() * min(extent, MAX_TRANSFORM_RANGE)
        transform = AffineTransform.draw(key, extents, x.shape[2:])
        # Under `eps_scale` each feature of `x` has its own unit, so the pixels are warped instead.
        scale = None if oracle.codec.scale is None else oracle.codec.scale.to(x.dtype)
        warped = transform.apply(x) if scale is None else transform.apply(x * scale) / scale
        loss, margin, grad = oracle.evaluate_once(state, warped, True)
        assert grad is not None
        grad = transform.invert(grad) if scale is None else transform.invert(grad / scale) * scale
        return LossEvaluation(loss, margin, grad)


def _normalize(grad: Tensor) -> tuple[Tensor, Tensor]:
    """`grad` at unit mean magnitude, with NaN as 0; and its sum, which shows NaN and inf."""
    total = grad.flatten(1).sum(1)
    grad = grad.nan_to_num()
    # The long reduction is in float64, so that its order, which depends on N, does not matter.
    mean = grad.abs().mean(-1, keepdim=True).flatten(1).double().mean(1).to(grad.dtype)
    return grad.div_(unsqueeze_like(mean.where(mean > 0, 1), grad)), total
