"""Estimates how near every class is, without a gradient for each."""

import torch
from torch import Tensor

from ..core.batch import find_indices
from ..core.objectives.classification import get_classes
from ..core.state import Samples
from ..ops.broadcast import unsqueeze_like
from ..ops.random import random_uniform
from .context import AttackContext

# The change of a logit under this many random perturbations gives its slope to within 13%.
_DRAW_COUNT = 32
_AMPLITUDE = 1 / 64  # Of each sample's range of values: small, but above the rounding of a model.


def rank_by_distance(
    context: AttackContext, samples: Samples, scores: Tensor, excluded: Tensor
) -> tuple[Tensor, Tensor]:
    """All classes in ascending order of their gap to the label over its slope, and those quotients,
    which are proportional to L2 distances. The label and `excluded` [N, K] come last."""
    labels = get_classes(samples.labels)[:, None]
    gaps = (scores.gather(1, labels) - scores).double()
    squares = torch.ones_like(gaps)
    rows = find_indices(context.can_afford(samples, 4 * _DRAW_COUNT))
    if len(rows) and not context.verifier.is_randomized:  # Otherwise all slopes count as equal.
        squares[rows] = _sum_squared_changes(
            context, samples.select(rows), labels[rows], gaps[rows]
        )
    distances = (gaps / squares.clamp_min(1e-200).sqrt()).nan_to_num(1e300, 1e300)
    distances.scatter_(1, torch.cat([labels, excluded], 1), torch.inf)
    distances, classes = distances.sort(dim=1, stable=True)
    return classes, distances


def _sum_squared_changes(
    context: AttackContext, samples: Samples, labels: Tensor, gaps: Tensor
) -> Tensor:
    codec, squares = context.codec, torch.zeros_like(gaps)
    origin = codec.decode(samples.images)
    spread = origin.flatten(1).amax(1) - origin.flatten(1).amin(1)
    amplitude = unsqueeze_like(spread.where(spread > 0, 1) * _AMPLITUDE, origin)
    assert samples.sample_index is not None
    for draw in range(_DRAW_COUNT):
        key = samples.sample_index + context.get_seed_key(-1 - draw)
        noise = random_uniform(key, origin[0].numel()).view_as(origin).sign() * amplitude
        noise = noise if samples.mask is None else noise * samples.mask
        x = codec.threat_model.clamp_(origin + noise)
        moved = context.compute_scores(codec.round_to_stored(x, origin, samples.images), samples)
        squares += ((moved.gather(1, labels) - moved) - gaps).square()
    return squares
