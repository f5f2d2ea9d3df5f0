"""What one sample costs a model, measured on one forward pass.

torch's FlopCounterMode would import the compiler, which adds seconds to the first attack.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..core.boxes import DetectorOutput

_LAYERS = {functional.conv1d, functional.conv2d, functional.conv3d, functional.linear}
_HOST_SYNC_FUNCTIONS = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.nonzero, torch.nonzero),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, torch.equal),
    *(torch.tensor, torch.as_tensor, torch.unique, torch.masked_select, torch.allclose),
    *(Tensor.new_tensor, Tensor.unique, Tensor.masked_select, Tensor.equal, Tensor.__contains__),
    *(torch.repeat_interleave, Tensor.repeat_interleave, torch.argwhere, torch.bincount),
}


@dataclass
class ModelProfile:
    multiply_add_count: int = 0  # In convolutions and linear layers.
    activation_count: int = 0  # Elements that those layers write.
    operation_count: int = 0
    requires_host_sync: bool = False  # Values reach Python, which a CUDA graph would freeze.
    is_comparable: bool = True  # The output is a tensor, or can be reduced to one.


def _is_host_sync_index(index: Any) -> bool:
    """A list is copied to the device, and a boolean mask is counted on it."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(p, list) or getattr(p, "dtype", None) == torch.bool for p in parts)


class _ProfilingMode(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.profile, self.device = ModelProfile(), device

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        profile = self.profile
        profile.operation_count += isinstance(result, Tensor)
        profile.requires_host_sync |= func in _HOST_SYNC_FUNCTIONS or any(
            isinstance(arg, Tensor) and arg.device != self.device for arg in (*args, result)
        )
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            profile.requires_host_sync |= _is_host_sync_index(args[1])
        if func in _LAYERS and len(args) > 1:
            profile.multiply_add_count += result.numel() * args[1][0].numel()
            profile.activation_count += result.numel()
        elif func is functional.multi_head_attention_forward:
            profile.multiply_add_count += 4 * args[0].numel() * args[0].shape[-1]
            profile.activation_count += 4 * args[0].numel()
        return result


def profile_model(function: Callable[[Tensor], Any], sample: Tensor) -> ModelProfile:
    with torch.no_grad(), _ProfilingMode(sample.device) as mode:
        mode.profile.is_comparable = isinstance(function(sample), Tensor | DetectorOutput)
    return mode.profile
