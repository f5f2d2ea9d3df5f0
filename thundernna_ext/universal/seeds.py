"""Random numbers that depend only on a seed."""

import torch

from ..core.options import validate_integer


def create_generator(seed: int | None) -> torch.Generator:
    """A CPU generator. Without `seed`, one number is drawn from torch's global generator."""
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    return torch.Generator().manual_seed(validate_integer("seed", seed, -(2**63)) % 2**64)


def draw_key(generator: torch.Generator) -> int:
    """A key of `random_uniform`, to which each sample's index is added."""
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))
