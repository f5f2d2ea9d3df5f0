"""Square Attack (Andriushchenko et al., 2020), with proposals made one sample at a time."""

import math

import torch
from torch import Tensor

from .projection import compute_step
from .random import draw_splitmix64
from .search import Search
from .tensors import select_rows

_HALVING_QUERIES = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_Window = tuple[slice, slice, slice]


def run_square(search: Search) -> Tensor:
    samplers = [_ProposalSampler(search, index) for index in range(len(search.origin))]
    x = search.origin
    if search.options.random_start:
        pattern = torch.stack([sampler.draw_pattern() for sampler in samplers]).view_as(x)
        x = search.apply_step(x, pattern.to(x.dtype), search.batch.eps)
    x_accepted, accepted_loss = x, torch.full_like(search.batch.eps, -torch.inf)
    for query in range(1, search.steps + 1):
        loss, margin, _ = search.visit(x, with_gradient=False)
        if search.criterion.loss == "ce" and not search.criterion.is_targeted:
            loss = margin
        if not search.active_mask.any():
            break
        is_accepted = loss > accepted_loss
        x_accepted = select_rows(is_accepted, x, x_accepted)
        accepted_loss = loss.where(is_accepted, accepted_loss)
        proposals = (s.propose(point, query) for s, point in zip(samplers, x_accepted, strict=True))
        x = torch.stack(list(proposals)).view_as(x)
    return search.finish(x)


def _view_as_image(sample: Tensor) -> Tensor:
    has_channels = sample.dim() > 1 and len(sample) <= 4
    return sample.reshape(len(sample) if has_channels else 1, -1, sample.shape[-1])


class _ProposalSampler:
    """Sample `index` of a search, viewed as [channels, height, width]."""

    def __init__(self, search: Search, index: int) -> None:
        self.origin = _view_as_image(search.origin[index])
        self.mask = _view_as_image(search.batch.mask[index])
        self.eps, self.random_key = float(search.batch.eps[index]), search.random_keys[index]
        self.norm, self.steps = search.options.norm, search.steps
        self.bounds = search.storage.low, search.storage.high

    def draw_pattern(self) -> Tensor:
        """The direction of the start: vertical stripes, or under L2 a grid of bumps."""
        _, height, width = self.origin.shape
        tile_height, tile_width = height, 1
        if self.norm == "l2":
            side = max(
                min(height, width) // 5 if min(height, width) > 1 else height * width // 25, 3
            )
            tile_height, tile_width = min(side, height), min(side, width)
        rows, columns = height // tile_height, width // tile_width
        top, left = height % tile_height // 2, width % tile_width // 2
        delta = torch.zeros_like(self.origin, dtype=torch.float64)
        for index in range(rows * columns):
            bits = draw_splitmix64(self.random_key, -2 - index)
            y, x = top + index // columns * tile_height, left + index % columns * tile_width
            tile = self._create_bump(tile_height, tile_width, bits) if self.norm == "l2" else 1
            delta[:, y : y + tile_height, x : x + tile_width] = self._decode_signs(bits) * tile
        return delta

    def propose(self, x: Tensor, query: int) -> Tensor:
        """The point to evaluate after `query` queries, given the best one so far."""
        x = _view_as_image(x)
        return self._propose_linf(x, query) if self.norm == "linf" else self._propose_l2(x, query)

    def _propose_linf(self, x: Tensor, query: int) -> Tensor:
        proposal = x.clone()
        for attempt in range(16):
            window = self._draw_window(query, attempt, 0)
            vertex = self._shift(self._decode_signs(self._draw(query, attempt, 1)) * self.eps)
            proposal[window] = vertex.where(self.mask, x)[window]
            if not torch.equal(proposal, x):
                break
        return proposal

    def _propose_l2(self, x: Tensor, query: int) -> Tensor:
        for attempt in range(16):
            window = self._draw_window(query, attempt, 0)
            if self.mask[window].any():
                break
        donor, bits = self._draw_window(query, 0, 2), self._draw(query, 0, 1)
        delta = x.double() - self.origin.double()
        _, height, width = delta[window].shape
        bump = self._decode_signs(bits) * self._create_bump(height, width, bits)
        bump = bump * self.mask[window]
        direction = self._drop_blocked(bump + _normalize(delta[window]), window)
        bump = self._drop_blocked(bump, window)
        direction = _normalize(direction.where(_sum_squares(direction) >= 1e-4, bump))
        remainder = delta.clone()
        remainder[donor] = remainder[window] = 0
        unused_mass = max(self.eps**2 * (1 - 1e-9) - float(delta.square().sum()), 0)
        receiver_count = max(int((_sum_squares(direction) > 0).sum()), 1)
        mass = _sum_squares(delta - remainder) + unused_mass / receiver_count
        remainder[window] = direction * mass.sqrt() * (1 - 2**-22)
        proposal = x.clone()
        proposal[donor] = self.origin[donor]
        proposal[window] = self._shift(remainder)[window]
        return proposal

    def _drop_blocked(self, direction: Tensor, window: _Window) -> Tensor:
        """Zero where the origin lies at the bound toward which `direction` points."""
        (low, high), origin, tolerance = self.bounds, self.origin[window], 1e-5 * self.eps
        direction = direction.where(high - origin > tolerance, direction.clamp_max(0))
        return direction.where(origin - low > tolerance, direction.clamp_min(0))

    def _shift(self, delta: Tensor) -> Tensor:
        """origin + delta, rounded toward the origin: each element is a sample with its own eps."""
        origin, delta = self.origin.flatten(), delta.expand_as(self.origin).flatten()
        radius = delta.abs()
        shifted = compute_step(
            origin, delta.sign(), origin, radius, 2 * radius, 0.0, "linf", *self.bounds
        )
        return shifted.view_as(self.origin)

    def _draw(self, query: int, attempt: int, stream: int) -> int:
        return draw_splitmix64(self.random_key, (query * 16 + attempt) * 3 + stream)

    def _decode_signs(self, bits: int) -> Tensor:
        signs = [1 if bits >> channel & 1 else -1 for channel in range(len(self.origin))]
        return self.origin.new_tensor(signs, dtype=torch.float64).view(-1, 1, 1)

    def _draw_window(self, query: int, attempt: int, stream: int) -> _Window:
        _, height, width = self.origin.shape
        position = (query - 1) * max(5000 / self.steps, 1)
        area = height * width * 0.8 / 2 ** sum(position > limit for limit in _HALVING_QUERIES)
        short_limit, long_limit = sorted((height, width))
        short = long = round(math.sqrt(area))
        if short > short_limit:
            long = round(area / short_limit)
        short, long = (
            max(side | 1, 3) if self.norm == "l2" else max(side, 1) for side in (short, long)
        )
        short, long = min(short, short_limit), min(long, long_limit)
        rows, columns = (short, long) if height <= width else (long, short)
        bits = self._draw(query, attempt, stream)
        top = bits % 2**31 * (height - rows + 1) // 2**31
        left = bits // 2**33 * (width - columns + 1) // 2**31
        return slice(None), slice(top, top + rows), slice(left, left + columns)

    def _create_bump(self, height: int, width: int, bits: int) -> Tensor:
        is_transposed = height == 1 or (width > 1 and bits >= 2**63)
        length, breadth = (width, height) if is_transposed else (height, width)
        first, second = (_create_pyramid(n, breadth) for n in (length // 2, length - length // 2))
        bump = torch.cat([first, -second]).to(self.origin.device) / math.sqrt(2)
        return bump.T if is_transposed else bump


def _create_pyramid(height: int, width: int) -> Tensor:
    """Concentric rectangles of which the k-th adds 1 / k^2, at unit L2 norm."""
    pyramid = torch.zeros(height, width, dtype=torch.float64)
    y, x = height // 2, width // 2
    for ring in range(max(y, x) + 1):
        pyramid[max(y - ring, 0) : y + ring + 1, max(x - ring, 0) : x + ring + 1] += (
            ring + 1
        ) ** -2
    return _normalize(pyramid)


def _sum_squares(values: Tensor) -> Tensor:
    return values.square().sum((-2, -1), keepdim=True)


def _normalize(values: Tensor) -> Tensor:
    return (values / _sum_squares(values).sqrt()).nan_to_num()
