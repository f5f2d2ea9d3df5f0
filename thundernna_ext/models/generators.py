"""The states of the global random number generators, in a form that can be compared."""

import random
from typing import Any

import numpy as np
import torch

from .._native.private_api import disable_torch_functions


def get_generator_states(device: torch.device) -> tuple[Any, ...]:
    name, keys, *position = np.random.get_state()
    with disable_torch_functions():
        tensors = [torch.get_rng_state()]
        tensors += [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
        torch_states = [tensor.numpy().tobytes() for tensor in tensors]
    return random.getstate(), (name, keys.tobytes(), *position), *torch_states  # type: ignore[attr-defined]


def set_generator_states(states: tuple[Any, ...], device: torch.device) -> None:
    python_state, (name, keys, *position), *torch_states = states
    random.setstate(python_state)
    np.random.set_state((name, np.frombuffer(keys, np.uint32), *position))  # type: ignore[arg-type]
    tensors = [torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in torch_states]
    torch.set_rng_state(tensors[0])
    if device.type == "cuda":
        torch.cuda.set_rng_state(tensors[1], device)
