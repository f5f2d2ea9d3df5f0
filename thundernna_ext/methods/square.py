"""Square Attack (Andriushchenko et al., 2020): a random search that needs no gradient."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from ..core.batch import TensorBatch
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..ops.broadcast import copy_where_
from ..ops.square import MAX_CHANNELS, compute_bump, create_ring_sums, draw_bits, square_step_
from .base import Method

INITIAL_AREA = 0.8  # The fraction of a channel that the first windows cover.
# The area halves after each of these queries. With fewer than PUBLISHED_STEPS they are scaled down.
HALVING_QUERIES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
PUBLISHED_STEPS = 5000


def get_image_shape(sample_shape: torch.Size) -> tuple[int, int, int]:
    """A sample as (channels, height, width). A window covers every channel, so a long first
    dimension is treated as spatial. A feature vector is a single row."""
    has_channels = len(sample_shape) > 1 and sample_shape[0] <= MAX_CHANNELS
    channels, width = sample_shape[0] if has_channels else 1, sample_shape[-1]
    return channels, sample_shape.numel() // (channels * width), width


def compute_window_size(fraction: float, height: int, width: int, power: int) -> tuple[int, int]:
    """A square of about this fraction of the area, or a rectangle where the square does not fit."""
    area = height * width * fraction
    side = round(math.sqrt(area))
    rows = round(area / width) if side > width else side
    columns = round(area / height) if side > height else side
    if power:  # A bump needs a center and two halves.
        rows, columns = max(rows | 1, 3), max(columns | 1, 3)
    return min(max(rows, 1), height), min(max(columns, 1), width)


@cache  # Never evicted, because captured CUDA graphs read these tensors.
def _create_tables(
    steps: int, height: int, width: int, power: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """`window_sizes` and `ring_sums` for `square_step_`."""
    fractions = (INITIAL_AREA / 2**level for level in range(len(HALVING_QUERIES) + 1))
    sizes = [compute_window_size(fraction, height, width, power) for fraction in fractions]
    queries = torch.arange(-1, min(steps, HALVING_QUERIES[-1] + 2), dtype=torch.float64)
    levels = torch.bucketize(
        queries * max(PUBLISHED_STEPS / steps, 1), torch.tensor(HALVING_QUERIES)
    )
    window_sizes = torch.tensor(sizes, dtype=torch.int32)[levels]
    return window_sizes.to(device), create_ring_sums(height, width, power, device)


@dataclass
class SquareState(TensorBatch):
    x_accepted: Tensor
    accepted_loss: Tensor
    windows: Tensor


class RandomSearch(Method):
    """Each step changes a part of the perturbation, and keeps it if the loss rises."""

    default_steps = PUBLISHED_STEPS
    default_random_start = True
    gradient_passes_per_step = 0
    uses_random_key = True
    stops_early = True
    has_step_size = False

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        if not options.objective_type.is_classifier:  # The loss matters beyond the first error.
            self.early_stop = options.early_stop

    def make_query_(self, state: BatchState, oracle: LossOracle, accepted_loss: Tensor) -> Tensor:
        """Scores and records `state.x`, and returns its loss. In an untargeted attack on a
        classifier, the margin replaces the default loss."""
        evaluation = oracle.evaluate(state, with_gradient=False)
        self.track_(state, oracle, evaluation)
        oracle.codec.threat_model.update_(state)
        objective, loss = oracle.objective, evaluation.loss
        if objective.is_classifier and objective.loss == "ce" and not objective.targeted:
            # As published: the log-odds spread the queries over classes that cannot all win.
            loss = evaluation.margin if objective.criterion is None else loss
        if objective.ranks_by_loss:  # Such a task's margin may be constant.
            is_comparable = state.is_moving & (state.iteration > 1)
            state.has_signal |= is_comparable & ((loss - accepted_loss).abs() > 0)
        return loss


class Square(RandomSearch):
    """Each step redraws the perturbation in one window."""

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        assert threat_model.square_power is not None
        self.power, self.random_start = threat_model.square_power, options.random_start

    @staticmethod
    def supports_norm(threat_model: type[ThreatModel]) -> bool:
        return threat_model.square_power is not None or threat_model.is_discrete

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> SquareState:
        shape = get_image_shape(state.x.shape[1:])
        _, ring_sums = _create_tables(self.steps, *shape[1:], self.power, state.x.device)
        if self.random_start and state.samples.start is None:
            assert state.random_key is not None
            pattern = self._draw_pattern(state.random_key, shape, ring_sums).to(state.x.dtype)
            pattern = pattern.reshape(state.x.shape)
            pattern = pattern if state.mask is None else pattern * state.mask
            x = state.x.copy_(state.origin)
            if self.power == 1:
                threat_model.project_(x.add_(pattern), state.origin, state.eps)
            else:
                threat_model.apply_step_(x, pattern, state.origin, state.eps, state.eps)
        windows = state.x.new_zeros((len(state), 4), dtype=torch.int32)
        return SquareState(state.x.clone(), torch.full_like(state.eps, -torch.inf), windows)

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        own: SquareState = state.method_state
        loss = self.make_query_(state, oracle, own.accepted_loss)
        shape = get_image_shape(state.x.shape[1:])
        square_step_(
            *(state.x, own.x_accepted, own.accepted_loss, own.windows, loss),
            *(state.origin, state.eps, threat_model.low, threat_model.high, state.mask),
            *(state.is_moving, state.iteration, state.random_key),
            *_create_tables(self.steps, *shape[1:], self.power, state.x.device),
            *(*shape, self.power),
        )
        if self.power == 1:
            projected = threat_model.project_(state.x.clone(), state.origin, state.eps)
            copy_where_(state.x, projected, state.is_moving)

    def _draw_pattern(self, key: Tensor, shape: tuple[int, int, int], ring_sums: Tensor) -> Tensor:
        """The start's direction [N, *shape]: a centered grid of tiles, each with a random sign for
        each channel. A tile is a column under L-infinity, and otherwise a bump."""
        channels, height, width = shape
        tile_height, tile_width = height, 1
        if self.power:
            side = min(height, width) // 5 if min(height, width) > 1 else height * width // 25
            tile_height, tile_width = min(max(side, 3), height), min(max(side, 3), width)
        rows, columns = height // tile_height, width // tile_width

        def create_range(count: int) -> Tensor:
            return torch.arange(count, device=key.device)

        # Negative counters keep the start independent of the steps. [N, 1, rows, columns, 1, 1]
        counters = -2 - create_range(rows * columns).view(rows, columns, 1, 1)
        bits = draw_bits(key.view(-1, 1, 1, 1, 1, 1), counters)
        tiles = (bits >> create_range(channels).view(-1, 1, 1, 1, 1) & 1) * 2 - 1
        if not self.power:
            return tiles.view(-1, channels, 1, width).expand(-1, -1, height, -1)
        is_transposed = ((bits < 0) & (tile_width > 1)) | (tile_height == 1)
        coordinates = create_range(tile_height)[:, None], create_range(tile_width)
        sizes = key.new_full((), tile_height), key.new_full((), tile_width)
        tiles = tiles * compute_bump(*coordinates, *sizes, is_transposed, ring_sums, self.power)
        grid = tiles.transpose(3, 4).reshape(-1, channels, rows * tile_height, columns * tile_width)
        extra_rows, extra_columns = height % tile_height, width % tile_width
        top, left = extra_rows // 2, extra_columns // 2
        return functional.pad(grid, (left, extra_columns - left, top, extra_rows - top))
