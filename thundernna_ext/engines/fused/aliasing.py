"""Detects in-place writes whose effect could differ between the fused and the eager pass.

Fused layers return channels-last tensors, possibly in a narrower dtype. Whether `reshape` or `to`
returns an alias or a copy depends on both, so a later write to its operand or its result could
reach the other in one pass and not in the other. Version counters count every write, whichever
function or view makes it, so the guard compares them at the end of each pass.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._native import private_api
from ...core.errors import UnsupportedError

# These return an alias or a copy, depending on the operand's layout or dtype.
CONDITIONAL_ALIASES = {
    *(Tensor.reshape, Tensor.reshape_as, Tensor.flatten, Tensor.ravel),
    *(Tensor.contiguous, Tensor.to, Tensor.type, Tensor.type_as, Tensor.cpu, Tensor.cuda),
    *(Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.resize, Tensor.resize_as),
    *(torch.reshape, torch.flatten, torch.ravel, torch.as_tensor, torch.asarray),
}
# These expose the layout, allow writes that bypass the version counter, or need the eager graph.
UNTRACKED_ACCESSES = {
    *(Tensor.data.__get__, Tensor.data.__set__),  # type: ignore[attr-defined]
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr),
    *(Tensor.storage, Tensor.untyped_storage, Tensor.set_, Tensor.resize_, Tensor.resize_as_),
    *(Tensor.as_strided, Tensor.as_strided_, torch.as_strided, torch.as_strided_),
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook),
}


class WriteGuard:
    """Tensors that must not be written to during the rest of one forward pass."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.versions: list[int] = []

    def watch_weights(self, tensors: Iterable[Tensor]) -> None:
        """For tensors that outlive the pass, and that the engine has folded or cast."""
        start = len(self.tensors)
        self.tensors += tensors
        self.versions += map(private_api.get_version, self.tensors[start:])

    def watch(self, *values: Any) -> None:
        """For activations, whose memory the guard does not retain."""
        self.watch_weights(
            private_api.create_version_handle(value)
            for value in values
            if isinstance(value, Tensor) and not value.is_inference()
        )

    def check(self) -> None:
        if list(map(private_api.get_version, self.tensors)) != self.versions:
            raise UnsupportedError(
                "the model writes in place to a weight, or to a tensor whose aliases depend on "
                "its memory layout or dtype"
            )
