"""One query of the search on labels, which methods/decision.py describes.

`adapt_search_` learns from each sample's answer and draws its next direction. `write_query_` turns
that direction, upsampled as `delta`, into the input `x`, and stores its norm in `distance`.

    mean            [N, size], with a root mean square of 1; zero before the first success
    direction       like mean: that of the query
    best_direction  like mean: that of the nearest success
    scalars         [N, 9] float64: the columns of `SearchScalars`
    is_nearest      [N] bool, written: the query is the nearest success so far
    is_moving       [N] bool; other rows only record their nearest success, since they may resume
    iteration       [N] int64: the answers so far, of `steps` + 1
    sequences       [levels, at least size + OFFSET_COUNT]: the noise is a window of one of them
    dither          the spacing of stored values, or 0. Each element then rounds at a threshold of
                    its own, so that the amplitude acts continuously
    is_saturated    True under L-infinity, False under L2
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._native import register_operator
from .broadcast import copy_where_
from .random import random_uniform

OFFSET_COUNT = 2**17
LEVEL_QUERIES = 150  # Level k of the noise starts after LEVEL_QUERIES * (2**k - 1) queries.
AMPLITUDE_GROWTH = 1.2  # For each query before the first success.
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


class SearchScalars(NamedTuple):
    amplitude: Tensor
    first_amplitude: Tensor  # It starts again here after passing `last_amplitude`.
    last_amplitude: Tensor
    best_distance: Tensor  # Infinite before the first success.
    spread_factor: Tensor
    best_amplitude: Tensor
    update_count: Tensor  # The queries since the first success.
    streak: Tensor  # Successes in a row, or minus the failures in a row.
    gain: Tensor  # What `write_query_` multiplies the direction by.


def _compute_decay(time: Tensor, final: float, excess: float, half_life: float) -> Tensor:
    return final + excess * half_life / (time + half_life)


def _adapt_scalars_(
    search: SearchScalars, is_success: Tensor, should_update: Tensor, spread: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the weight of the direction in the new mean, and which rows reset instead."""
    is_success, is_tracking = is_success & should_update, should_update & (search.update_count > 0)
    streak = torch.where(is_success, search.streak.clamp_min(0) + 1, search.streak.clamp_max(0) - 1)
    should_reset = is_tracking & (streak <= -RESET_STREAK)
    copy_where_(search.streak, streak * ~should_reset, is_tracking)
    speedup = (streak.abs() - (MAX_STREAK - 1)).clamp_min(1).square()
    residual = 2 * (is_success.double() - SUCCESS_RATE)
    weight = residual * _compute_decay(search.update_count, *LEARNING_RATE) / (spread * speedup)

    change = (_compute_decay(search.update_count, *AMPLITUDE_RATE) * speedup).clamp_max(
        MAX_AMPLITUDE_CHANGE
    )
    tracked = (search.amplitude * (1 - residual * change)).minimum(search.last_amplitude)
    grown = search.amplitude * AMPLITUDE_GROWTH
    grown = grown.where(grown <= search.last_amplitude, search.first_amplitude)
    copy_where_(search.amplitude, grown, should_update > is_success)
    copy_where_(search.amplitude, search.best_amplitude.where(should_reset, tracked), is_tracking)

    copy_where_(
        search.spread_factor, (search.spread_factor * SPREAD_RECOVERY).clamp_max(1), is_success
    )
    copy_where_(search.spread_factor, search.spread_factor / 2, should_reset)
    search.update_count.add_(is_tracking | is_success)
    return weight.where(is_tracking, is_success), should_reset


def _draw_noise(sequences: Tensor, size: int, random_key: Tensor, iteration: Tensor) -> Tensor:
    uniform = random_uniform(random_key + (iteration << 32), 1)[:, 0]
    starts = LEVEL_QUERIES * (2 ** torch.arange(1, len(sequences), device=sequences.device) - 1)
    level = (iteration[:, None] >= starts).sum(1)
    return sequences.unfold(1, size, 1)[level, (uniform.abs() * (OFFSET_COUNT - 1)).long()]


def adapt_search_eagerly_(
    mean: Tensor,
    direction: Tensor,
    best_direction: Tensor,
    scalars: Tensor,
    is_nearest: Tensor,
    is_success: Tensor,
    is_moving: Tensor,
    distance: Tensor,
    iteration: Tensor,
    random_key: Tensor,
    sequences: Tensor,
    steps: int,
    is_saturated: bool,
) -> None:
    search, size = SearchScalars(*scalars.unbind(1)), mean.shape[1]
    is_nearest.copy_(is_success & (distance < search.best_distance))
    copy_where_(search.best_distance, distance, is_nearest)
    copy_where_(search.best_amplitude, search.amplitude, is_nearest)
    copy_where_(best_direction, direction, is_nearest)

    progress, should_update = iteration.double() / max(steps, 1), is_moving & (iteration > 1)
    spread = _compute_decay(progress, *SPREAD)
    weight, should_reset = _adapt_scalars_(search, is_success, should_update, spread)
    mean.lerp_(direction, weight.to(mean.dtype)[:, None])
    copy_where_(mean, best_direction, should_reset)
    root_mean_square = mean.norm(dim=1) / size**0.5
    mean /= root_mean_square.where(should_update & (root_mean_square > 0), 1)[:, None]

    final_factor = ((1 - progress) / FINAL_FRACTION).clamp(0, 1)
    scale = (spread * final_factor * search.spread_factor).where(search.update_count > 0, 1)
    noise = _draw_noise(sequences, size, random_key, iteration)
    copy_where_(direction, mean + noise * scale.to(mean.dtype)[:, None], is_moving)
    # Under L2, noise along the mean would change the length, which hides the normal.
    factor = ((1 + scale.square()) * size).sqrt() / direction.norm(dim=1).clamp_min(1e-30)
    copy_where_(search.gain, search.amplitude * (SATURATION if is_saturated else factor), is_moving)


def write_query_eagerly_(
    x: Tensor,
    distance: Tensor,
    delta: Tensor,
    origin: Tensor,
    scalars: Tensor,
    is_moving: Tensor,
    low: Tensor,
    high: Tensor,
    mask: Tensor | None,
    dither: float,
    is_saturated: bool,
) -> None:
    x, delta, origin = (tensor.view(len(x), len(low)) for tensor in (x, delta, origin))
    gain = SearchScalars(*scalars.unbind(1)).gain.to(x.dtype)[:, None]
    delta = delta.clamp(-1 / SATURATION, 1 / SATURATION) if is_saturated else delta
    phases = torch.arange(len(low), device=x.device) * 37 % 64
    query = (origin + gain * delta + (phases.to(x.dtype) - 31.5) * (dither / 64)).clamp(low, high)
    copy_where_(x, query if mask is None else query.where(mask.view_as(x), origin), is_moving)
    norm = (x - origin).double().norm(torch.inf if is_saturated else 2, dim=1)
    copy_where_(distance, norm, is_moving)


adapt_search_ = register_operator("adapt_search_", eager_kernel=adapt_search_eagerly_)
write_query_ = register_operator("write_query_", eager_kernel=write_query_eagerly_)
