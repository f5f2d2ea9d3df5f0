"""One query of Square Attack: accept or revert the last proposal, then write the next one.

    square_step_(x, x_accepted, accepted_loss, windows, loss, origin, eps, low, high, mask,
                 active_mask, iteration, random_key, window_sizes, ring_sums,
                 channels, height, width, power)

    x, x_accepted   [N, ...] float32 or float64, mutated: the proposal and the best accepted point
    accepted_loss   [N] float64, mutated: the loss at x_accepted
    windows         [N, 4] int32, mutated under L-infinity: (top, left, height, width) of the region
                    outside which x equals x_accepted
    loss            [N] float32 or float64: the loss at x
    origin, mask    like x; mask is bool or None
    eps             [N] float64
    low, high       flat, one bound for each element of a sample
    active_mask     [N] bool; other rows are not written
    iteration       [N] int64: the row of window_sizes and, with random_key [N], the random counter
    window_sizes    [T, 2] int32: (height, width)
    ring_sums       from `create_ring_sums`
    channels, height, width     how a sample is viewed; at most MAX_CHANNELS channels
    power           0 for L-infinity, 2 for L2, 1 for L1

Under L-infinity and L2 a proposal is inside the budget and the bounds, exactly, if x_accepted is.
Under L1 the caller projects it.
"""

import torch
from torch import Tensor

from .._native import register_operator
from .box import add_toward, round_down

MAX_CHANNELS = 4
_MAX_ATTEMPTS = 16
_WINDOW, _SIGNS, _DONOR_WINDOW, _STREAM_COUNT = range(4)


def draw_bits(random_key: Tensor, counter: Tensor) -> Tensor:
    """SplitMix64's output number `counter` for the seed `random_key`. Both are int64, and
    broadcast. Products wrap around."""
    bits = random_key + (counter + 1) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (
        (30, 0xBF58476D1CE4E5B9 - 2**64),
        (27, 0x94D049BB133111EB - 2**64),
        (31, 1),
    ):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return bits


def create_ring_sums(height: int, width: int, power: int, device: torch.device) -> Tensor:
    """Entry k is the total weight of the k innermost rectangles of a bump."""
    rings = torch.arange(1, max(height, width) // 2 + 2, dtype=torch.float64)
    sums = rings.pow(-4 if power == 1 else -2).cumsum(0)
    return torch.cat([sums.new_zeros(1), sums]).to(device)


def compute_bump(
    y: Tensor,
    x: Tensor,
    height: Tensor,
    width: Tensor,
    is_transposed: Tensor,
    ring_sums: Tensor,
    power: int,
) -> Tensor:
    """The bump of a `height` x `width` window at coordinates relative to its corner, with unit norm
    over the last two dimensions, and zero outside the window. The arguments broadcast."""
    along, across = x.where(is_transposed, y), y.where(is_transposed, x)
    length, breadth = width.where(is_transposed, height), height.where(is_transposed, width)
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    middle = length // 2
    halves = []
    for start, size in ((0, middle), (middle, length - middle)):
        is_member = is_inside & (along >= start) & (along < start + size)
        ring = torch.maximum((along - start - size // 2).abs(), (across - breadth // 2).abs())
        value = (
            ring_sums[size.maximum(breadth) // 2 + 1] - ring_sums[ring * is_member]
        ) * is_member
        halves.append(value * _invert_norm(2 * _sum_mass(value, power), power))
    return halves[0] - halves[1]


def _sum_mass(values: Tensor, power: int) -> Tensor:
    return values.abs().pow(power).sum((-2, -1), keepdim=True)


def _invert_norm(mass: Tensor, power: int) -> Tensor:
    return mass.pow(-1 / power).where(mass > 0, 0)


def eager_square_step_(
    x: Tensor,
    x_accepted: Tensor,
    accepted_loss: Tensor,
    windows: Tensor,
    loss: Tensor,
    origin: Tensor,
    eps: Tensor,
    low: Tensor,
    high: Tensor,
    mask: Tensor | None,
    active_mask: Tensor,
    iteration: Tensor,
    random_key: Tensor,
    window_sizes: Tensor,
    ring_sums: Tensor,
    channels: int,
    height: int,
    width: int,
    power: int,
) -> None:
    """The eager equivalent of `square_step_`. It processes whole samples."""
    shape = (len(x), channels, height, width)
    x, x_accepted, origin = x.view(shape), x_accepted.view(shape), origin.view(shape)
    low, high = low.view(shape[1:]), high.view(shape[1:])
    mask = torch.ones_like(x, dtype=torch.bool) if mask is None else mask.view(shape)
    is_accepted = active_mask & (loss > accepted_loss)
    accepted_loss.copy_(loss.where(is_accepted, accepted_loss))
    is_accepted, active_mask, eps, iteration, random_key = (
        tensor.view(-1, 1, 1, 1)
        for tensor in (is_accepted, active_mask, eps, iteration, random_key)
    )
    x_accepted.copy_(x.where(is_accepted, x_accepted))

    sizes = window_sizes[iteration.clamp(0, len(window_sizes) - 1)].long()
    window_height, window_width = sizes[..., 0].clamp(1, height), sizes[..., 1].clamp(1, width)
    rows, columns = torch.arange(height, device=x.device), torch.arange(width, device=x.device)
    channel_indices = torch.arange(channels, device=x.device).view(-1, 1, 1)

    def draw(attempt: int | Tensor, stream: int) -> Tensor:
        return draw_bits(random_key, (iteration * _MAX_ATTEMPTS + attempt) * _STREAM_COUNT + stream)

    def draw_window(attempt: int | Tensor, stream: int) -> tuple[Tensor, Tensor, Tensor]:
        bits = draw(attempt, stream)
        top = (bits & 0x7FFFFFFF) * (height - window_height + 1) >> 31
        left = (bits >> 33 & 0x7FFFFFFF) * (width - window_width + 1) >> 31
        in_rows = (rows[:, None] >= top) & (rows[:, None] < top + window_height)
        return top, left, in_rows & (columns >= left) & (columns < left + window_width) & mask

    def draw_signs(attempt: int | Tensor) -> Tensor:
        return (draw(attempt, _SIGNS) >> channel_indices & 1) * 2 - 1

    radius = round_down(eps, x.dtype)
    attempt, proposal = torch.zeros_like(iteration), x_accepted
    for _ in range(_MAX_ATTEMPTS):
        top, left, in_window = draw_window(attempt, _WINDOW)
        is_changed = in_window
        if power == 0:
            vertex = add_toward(origin, draw_signs(attempt) * radius, x.dtype).clamp(low, high)
            proposal = vertex.where(in_window, x_accepted)
            is_changed = proposal != x_accepted
        needs_redraw = ~is_changed.flatten(1).any(1).view_as(attempt) & active_mask
        if not needs_redraw.any():
            break
        attempt = attempt + needs_redraw

    if power == 0:
        window = torch.cat([top, left, window_height, window_width], 1).flatten(1)
        windows.copy_(window.where(active_mask.view(-1, 1), windows))
    else:
        in_donor = draw_window(0, _DONOR_WINDOW)[2]
        is_transposed = (window_height == 1) | ((window_width > 1) & (draw(0, _SIGNS) < 0))
        coordinates = rows[:, None] - top, columns - left
        bump = compute_bump(
            *coordinates, window_height, window_width, is_transposed, ring_sums, power
        )
        delta = x_accepted.double() - origin.double()
        old_scale = _invert_norm(_sum_mass(delta * in_window, power), power)
        bump = draw_signs(0) * bump * in_window
        direction = bump + delta * old_scale * in_window
        bump, direction = (  # Mass that pushes against a bound would be lost.
            each * ((high.where(each > 0, low) - origin).abs() > 1e-5 * eps)
            for each in (bump, direction)
        )
        direction = direction.where(_sum_mass(direction, power) >= 0.01**power, bump)
        new_scale = _invert_norm(_sum_mass(direction, power), power)
        total_mass = _sum_mass(delta, power).sum(1, keepdim=True)
        unused_mass = (eps**power * (1 - 1e-9) - total_mass).clamp_min(0)
        receiver_count = (new_scale > 0).sum(1, keepdim=True).clamp_min(1)
        mass = _sum_mass(delta * (in_window | in_donor), power) + unused_mass / receiver_count
        gain = 1 - 2**-22 if power == 2 else channels
        shift = (direction * (new_scale * mass ** (1 / power) * gain)).to(x.dtype)
        moved = (
            add_toward(origin, shift, x.dtype).clamp(low, high) if power == 2 else origin + shift
        )
        proposal = moved.where(in_window, origin.where(in_donor, x_accepted))
    x.copy_(proposal.where(active_mask, x))


square_step_ = register_operator("square_step_", eager_kernel=eager_square_step_)
