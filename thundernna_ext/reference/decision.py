"""The search on labels, one sample at a time, with its scalars as Python numbers."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .random import draw_uniform
from .search import Search

_OFFSET_COUNT, _MAX_AREA = 2**17, 4096


def run_decision(search: Search) -> Tensor:
    search.early_stop = True
    eps, noise = search.batch.eps, _Noise(search.origin[0].shape)
    samples = [_SampleSearch(search, index, noise) for index in range(len(eps))]
    for query in range(search.steps):
        x = torch.stack([sample.propose(query) for sample in samples]) if query else search.origin
        delta = (x.double() - search.origin.double()).flatten(1)
        distance = delta.norm(2 if search.options.norm == "l2" else math.inf, dim=1)
        if search.storage.is_uint8 and search.options.norm == "linf":
            distance = search.storage.round_budget(distance + 0.5 / 255)
        loss, margin, _ = search.evaluate_within(x, distance.maximum(eps), with_gradient=False)
        is_result = (distance <= eps) & ((margin > 0) | (query == 0))
        search.record(x, loss, margin.where(is_result, math.nan))
        if not search.active_mask.any():
            break
        for index, sample in enumerate(samples if query else []):
            sample.update(query, bool(margin[index] > 0), float(distance[index]))
    return search.x_best


class _Noise:
    """Low-pass noise with a variance of 1, on a grid of at most `_MAX_AREA` positions."""

    def __init__(self, shape: torch.Size) -> None:
        self.is_image = len(shape) > 1
        channels = shape[0] if self.is_image and shape[0] <= 4 else 1
        height, width = shape.numel() // (channels * shape[-1]), shape[-1]
        self.full_size = height, width
        if self.is_image and height * width > _MAX_AREA:
            height = min(max(round(math.sqrt(_MAX_AREA * height / width)), 1), _MAX_AREA)
            width = min(width, _MAX_AREA // height)
        self.shape = channels, height, width
        self.sequences: dict[int, np.ndarray] = {}

    def draw(self, uniform: Tensor, query: int) -> Tensor:
        _, height, width = self.shape
        last_level = (2 * height * width // 24).bit_length() if self.is_image else 0
        level = min(int(math.log2(query // 150 + 1)), last_level)
        if level not in self.sequences:
            minimum = min(math.prod(self.full_size) * 24 / 1024, 2048)
            self.sequences[level] = self._create_sequence(max(24 * 2**level, minimum))
        offset = int(uniform.abs() * (_OFFSET_COUNT - 1))
        window = self.sequences[level][offset : offset + math.prod(self.shape)]
        return torch.from_numpy(window).view(self.shape)

    def _create_sequence(self, bandwidth: float) -> np.ndarray:
        channels, height, width = self.shape
        length = _OFFSET_COUNT + 2 ** math.ceil(math.log2(math.prod(self.shape)))
        values = draw_uniform([1], length)[0].double().numpy()
        if self.is_image:
            if channels == 3:
                values = np.sum([np.roll(values, k * height * width) for k in range(4)], 0)
            across = np.fft.fftfreq(length)
            down = across * width - np.round(across * width)
            share = np.pi * np.hypot(across, down) ** 2 if min(height, width) > 1 else 2 * across
            attenuation = np.sqrt(1 + (share * height * width / bandwidth) ** 4)
            values = np.fft.ifft(np.fft.fft(values) / attenuation).real
        return values / values.std(ddof=1)


class _SampleSearch:
    """Sample `index` of a search. `mean` is None until its first success."""

    def __init__(self, search: Search, index: int, noise: _Noise) -> None:
        self.origin, self.mask, self.noise = search.origin[index], search.batch.mask[index], noise
        self.storage, self.is_l2 = search.storage, search.options.norm == "l2"
        self.uniforms = draw_uniform([search.random_keys[index]], search.steps)[0]
        self.last_query = max(search.steps - 1, 1)
        lowest, highest = float(self.origin.min()), float(self.origin.max())
        reach = max(self.storage.high - lowest, highest - self.storage.low)
        extent = reach if reach < 1e30 else max(highest, -lowest) or 1.0
        self.limits = 0.02 * extent, (4 if reach < 1e30 else 4000) * extent
        budget = float(search.batch.eps[index]) / (self.origin.numel() ** 0.5 if self.is_l2 else 1)
        self.amplitude = min(max(0.99 * budget, self.limits[0]), self.limits[1])
        self.mean: Tensor | None = None
        self.best_distance, self.spread_factor, self.update_count, self.streak = math.inf, 1.0, 0, 0

    def propose(self, query: int) -> Tensor:
        self.direction = self.noise.draw(self.uniforms[query], query).to(self.origin)
        spread = 1.0
        if self.mean is not None:
            final_factor = min((1 - query / self.last_query) / 0.06, 1)
            spread = self._get_spread(query) * final_factor * self.spread_factor
            self.direction = self.mean + spread * self.direction
        delta = functional.interpolate(self.direction[None], self.noise.full_size, mode="bilinear")
        if self.is_l2:
            delta = delta * math.hypot(1, spread) / self.direction.square().mean().sqrt()
        else:
            delta = (3 * delta).clamp(-1, 1)
        x = self.origin + self.amplitude * delta.reshape(self.origin.shape)
        if self.storage.is_uint8 and not self.is_l2:
            thresholds = (torch.arange(x.numel()) * 37 % 64 + 0.5) / 64 - 0.5
            x = x + thresholds.to(x).view_as(x) / 255
        return x.clamp(self.storage.low, self.storage.high).where(self.mask, self.origin)

    def update(self, query: int, is_success: bool, distance: float) -> None:
        if is_success and distance < self.best_distance:
            self.best_distance, self.best = distance, (self.direction, self.amplitude)
        if self.mean is not None:
            self.mean = self._move(self.mean, query + 1, is_success)
        elif is_success:
            self.mean = self.direction
        else:
            self.amplitude *= 1.2
            self.amplitude = self.amplitude if self.amplitude <= self.limits[1] else self.limits[0]
            return
        self.mean, self.update_count = (
            self.mean / self.mean.square().mean().sqrt(),
            self.update_count + 1,
        )

    def _move(self, mean: Tensor, query_count: int, is_success: bool) -> Tensor:
        """Adapts the amplitude and the spread, and returns the new mean."""
        self.streak = max(self.streak, 0) + 1 if is_success else min(self.streak, 0) - 1
        if self.streak == -12:
            self.streak, self.spread_factor = 0, self.spread_factor / 2
            mean, self.amplitude = self.best
            return mean
        if is_success:
            self.spread_factor = min(1.02 * self.spread_factor, 1)
        speedup, residual = max(abs(self.streak) - 3, 1) ** 2, 1.2 if is_success else -0.8
        change = min((0.004 + 0.05 / (1 + self.update_count / 10)) * speedup, 0.5)
        self.amplitude = min(self.amplitude * (1 - residual * change), self.limits[1])
        rate = (0.012 + 0.15 / (1 + self.update_count / 100)) / speedup
        return mean + residual * rate / self._get_spread(query_count) * (self.direction - mean)

    def _get_spread(self, query_count: int) -> float:
        return 0.3 + 1.5 / (1 + 10 * query_count / self.last_query)
