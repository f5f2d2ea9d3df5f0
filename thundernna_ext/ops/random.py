"""`random_uniform`: random numbers that depend only on each sample's key."""

import torch
from torch import Tensor

from .._native import register_operator


def _mix_bits_(bits: Tensor) -> Tensor:
    """Scrambles int32 values. The products wrap around."""
    for factor in (0x7FEB352D, 0x2C1B3C6D):
        bits.bitwise_xor_((bits >> 15).bitwise_and_(0x1FFFF)).mul_(factor)
    return bits


def random_uniform_eagerly(keys: Tensor, size: int) -> Tensor:
    columns = (torch.arange(size, device=keys.device) + (keys[:, None] >> 32)).int()
    bits = (_mix_bits_(keys.int())[:, None] + _mix_bits_(columns)).mul_(0x297A2D39)
    return bits.bitwise_xor_(bits >> 14).mul_(0x2C1B3C6D).float() * 2.0**-31


# (keys [N] int64, size) -> [N, size] float32 in [-1, 1]. A key's low 32 bits select the sample's
# stream, and its high 32 bits are an offset into that stream.
random_uniform = register_operator(
    "random_uniform",
    lambda keys, size: keys.new_empty(keys.shape[0], size, dtype=torch.float32),
    random_uniform_eagerly,
)


def sample_gaussian(origin: Tensor, mask: Tensor | None, keys: Tensor) -> Tensor:
    """Standard normal numbers like `origin`, zero outside `mask`."""
    uniform = random_uniform(keys, origin.shape[1:].numel()).view_as(origin).to(origin.dtype)
    noise = uniform.mul_(1 - 1e-6).erfinv_().mul_(2**0.5)
    return noise if mask is None else noise.mul_(mask)
