"""Counter-based random numbers, in unsigned integer arithmetic."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from .tensors import broadcast_rows


def create_keys(seed: int, restart: int, sample_indices: list[int]) -> list[int]:
    digest = hashlib.blake2s(f"{seed} {restart}".encode(), digest_size=8).digest()
    low, high = int.from_bytes(digest[:4]), int.from_bytes(digest[4:])
    return [(high * 2**32 + low + index) % 2**64 for index in sample_indices]


def draw_splitmix64(key: int, counter: int) -> int:
    bits = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def draw_uniform(keys: list[int], count: int) -> Tensor:
    """[len(keys), count] float32 in [-1, 1]."""
    high, low = np.array([divmod(key, 2**32) for key in keys], dtype=np.uint32).T[:, :, None]
    bits = (_mix_bits(low) + _mix_bits(high + np.arange(count, dtype=np.uint32))) * 0x297A2D39
    bits = (bits ^ (bits.view(np.int32) >> 14).view(np.uint32)) * 0x2C1B3C6D
    return torch.from_numpy(bits.view(np.int32).astype(np.float32)) / 2**31


def draw_from_unit_ball(keys: list[int], mask: Tensor, norm: str, dtype: torch.dtype) -> Tensor:
    """Like `mask`, and zero outside it. Under L2 and L1 direction and radius are uniform."""
    size = mask[0].numel()
    numbers = draw_uniform(keys, size + 1).to(mask.device, dtype)
    points = numbers[:, :size] * mask.flatten(1)
    if norm == "l2":
        gaussian = (points * (1 - 1e-6)).erfinv()
        length = gaussian.norm(dim=1, keepdim=True).clamp_min(1e-30)
        points = gaussian * (numbers[:, size:].abs() / length)
    elif norm == "l1":
        laplace = -(points.abs() * (1e-6 - 1)).log1p() * points.sign()
        length = laplace.abs().sum(1, keepdim=True).clamp_min(1e-30)
        points = laplace * (numbers[:, size:].abs() / length)
    return points.reshape(mask.shape)


def draw_gaussian(keys: list[int], mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Standard normal numbers like `mask`, and zero outside it."""
    numbers = draw_uniform(keys, mask[0].numel()).to(mask.device, dtype).view(mask.shape)
    return torch.special.ndtri((1 + numbers.double() * (1 - 1e-6)) / 2).to(dtype) * mask


def draw_from_unit_sphere(keys: list[int], mask: Tensor, norm: str, dtype: torch.dtype) -> Tensor:
    """Uniform noise under L-infinity, and otherwise Gaussian noise, scaled to a norm of 1."""
    if norm == "linf":
        noise, order = draw_from_unit_ball(keys, mask, norm, dtype), torch.inf
    else:
        noise, order = draw_gaussian(keys, mask, dtype), 2 if norm == "l2" else 1
    return noise / broadcast_rows(noise.flatten(1).norm(order, dim=1).clamp_min(1e-30), noise)


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    bits = (bits ^ bits >> 15) * 0x7FEB352D
    return (bits ^ bits >> 15) * 0x2C1B3C6D
