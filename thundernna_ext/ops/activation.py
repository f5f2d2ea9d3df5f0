"""activation(x * scale + shift) in one pass over channels-last data, and its input gradient."""

from enum import IntEnum

from .._native import register_operator

activate = register_operator("activate")
CHANNEL_ALIGNMENT = 16


class Activation(IntEnum):
    """Matches csrc/ops/activation/element.h."""

    IDENTITY = 0
    RELU = 1
    SILU = 2
    GELU = 3
    GELU_TANH = 4
