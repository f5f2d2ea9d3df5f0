"""Moves a predicted boundary point onto the boundary of the caller's own model, in the stored
dtype. Only points that this model confirms become results."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.batch import TensorBatch, find_indices
from ...core.state import Samples, Verification
from ...ops.broadcast import copy_where_, unsqueeze_like
from ..context import AttackContext
from ..outcome import Outcome

_MAX_ITERATIONS = 40
_SECANT_ITERATIONS = 5  # Later iterations bisect.
# A result's margin exceeds this many float32 spacings of its logits, so that the order of a sum,
# which changes with the batch size, does not decide its verdict.
_SPACING_COUNT = 16


@dataclass
class _Bracket(TensorBatch):
    """Scale 0 is the origin and scale 1 is `origin + delta`."""

    index: Tensor  # Into the pool.
    samples: Samples
    delta: Tensor
    normal: Tensor
    gain: Tensor  # <normal, delta>: the predicted change of the margin for each unit of scale.
    failed_images: Tensor  # At `low`.
    scale: Tensor
    low: Tensor
    high: Tensor
    slope: Tensor
    last_scale: Tensor
    last_margin: Tensor


class LineSearch:
    """Updates `outcome` and `distance`, which cover the pool `samples`, in place. No result is
    further than `samples.eps`."""

    def __init__(
        self, context: AttackContext, samples: Samples, outcome: Outcome, distance: Tensor
    ) -> None:
        self.codec, self.verifier = context.codec, context.verifier
        self.samples, self.outcome, self.distance = samples, outcome, distance
        self.tolerance = 2e-3 if self.codec.is_quantized else 1e-4
        if self.verifier.is_randomized:
            self.tolerance = 2e-2
        dtype = context.engines.adapter.dtype
        self.roundoff = torch.finfo(dtype).eps * (_SPACING_COUNT if dtype.itemsize > 2 else 0.5)

    def run(self, index: Tensor, delta: Tensor, normal: Tensor, attack_index: Tensor) -> None:
        """Searches the samples at `index`. `attack_index` names the source of each `delta`."""
        if not len(index):
            return
        samples, outcome = self.samples.select(index), self.outcome
        previous_distance = self.distance[index]
        gain = torch.linalg.vecdot(normal.flatten(1), delta.flatten(1)).double().abs()
        scale, low, high, unknown = (
            torch.full_like(gain, value) for value in (1, 0, torch.inf, torch.nan)
        )
        bracket = _Bracket(
            *(index, samples, delta, normal, gain, samples.images.clone()),
            *(scale + self.tolerance / 2, low, high, gain, unknown, unknown),
        )
        for iteration in range(_MAX_ITERATIONS):
            margin, is_upper_bound = self._try_scale_(bracket)
            is_done = self._advance_(bracket, margin, is_upper_bound, iteration)
            if (queries := self.verifier.queries) is not None:
                is_done |= ~queries.can_afford(bracket.samples, 0)
            if not len(rows := find_indices(~is_done)):
                break
            bracket = bracket if len(rows) == len(is_done) else bracket.select(rows)
        assert outcome.attack_index is not None
        is_improved = self.distance[index] < previous_distance
        outcome.attack_index[index[is_improved]] = attack_index[is_improved]

    def _create_images(self, bracket: _Bracket) -> Tensor:
        """Beyond scale 1 the path follows the normal, since scaling cannot move an element that is
        at its bound."""
        codec, samples, threat_model = self.codec, bracket.samples, self.codec.threat_model
        origin, scale = codec.decode(samples.images), bracket.scale
        delta = bracket.delta * unsqueeze_like(scale.clamp_max(1).to(origin.dtype), origin)
        offset = (scale - 1).clamp_min(0) * bracket.gain
        mask = None if samples.mask is None else samples.mask.contiguous()
        delta += threat_model.move_to_hyperplane(origin + delta, bracket.normal, offset, mask)
        x = threat_model.clamp_(delta.add_(origin))
        images = codec.round_to_stored(x, origin, samples.images)
        return images if samples.mask is None else images.where(samples.mask, samples.images)

    def _try_scale_(self, bracket: _Bracket) -> tuple[Tensor, Tensor]:
        """Returns the margin, NaN where it is unknown, and whether no larger scale is of use."""
        images, samples = self._create_images(bracket), bracket.samples
        distance = self.codec.compute_distance(images, samples.images)
        is_upper_bound = ~((distance < self.distance[bracket.index]) & (distance <= samples.eps))
        is_new = (images != bracket.failed_images).flatten(1).any(1)
        margin = torch.full_like(distance, torch.nan)
        if len(rows := find_indices(is_new & ~is_upper_bound)):
            verdict, margin[rows] = self._verify(images[rows], samples.select(rows))
            self.outcome.forward_passes[bracket.index[rows]] += self.verifier.passes_per_verdict
            is_success = verdict.success & ~(margin[rows] < 0)
            is_upper_bound[rows] = is_success | verdict.loss.isneginf()
            rows, index = rows[is_success], bracket.index[rows[is_success]]
            self.outcome.adversarial[index], self.distance[index] = images[rows], distance[rows]
            assert self.outcome.verdict is not None
            self.outcome.verdict.assign_(index, verdict.select(find_indices(is_success)))
        copy_where_(bracket.failed_images, images, ~is_upper_bound)
        return margin, is_upper_bound

    def _verify(self, images: Tensor, samples: Samples) -> tuple[Verification, Tensor | float]:
        """The verdict, and the margin less its rounding error."""
        verifier = self.verifier
        if verifier.is_randomized:
            return verifier.verify(images, samples), torch.nan
        logits = verifier.compute_reference_output(images, samples)
        margin = verifier.objective.compute_margin(logits, samples.labels).double()
        # Only the two largest logits decide. Others may be huge, as those of excluded classes are.
        magnitude = logits.topk(2).values.abs().amax(1).double()
        return verifier.verify(images, samples, logits), margin - self.roundoff * magnitude

    def _advance_(
        self, bracket: _Bracket, margin: Tensor, is_upper_bound: Tensor, iteration: int
    ) -> Tensor:
        """Narrows the bracket and selects the next scale. Returns which samples have converged."""
        scale, tolerance = bracket.scale, self.tolerance
        low = bracket.low = bracket.low.where(is_upper_bound, scale)
        high = bracket.high = scale.where(is_upper_bound, bracket.high)
        secant = (margin - bracket.last_margin) / (scale - bracket.last_scale)
        bracket.slope = secant.where(secant > 0, bracket.slope)
        bracket.last_scale, bracket.last_margin = scale, margin

        excess = margin / bracket.slope
        predicted = (scale - excess) * (1 + tolerance / 2)
        expanded = scale * (1 + min(2.0 ** (iteration - _SECANT_ITERATIONS), 3))
        fallback = torch.where(high.isinf(), expanded, (low + high) / 2)
        is_usable = (low < predicted) & (predicted < high.minimum(4 * scale))
        bracket.scale = predicted.where(is_usable & (iteration < _SECANT_ITERATIONS), fallback)
        is_on_boundary = is_upper_bound & (excess <= tolerance * scale)
        return is_on_boundary | (high - low <= tolerance * low)
