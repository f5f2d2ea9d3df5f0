"""3x3 float32 convolutions of [N, H, W, C] tensors on the CPU, in a quarter of the products."""

from torch import Tensor

from .._native import register_operator

winograd = register_operator("winograd")
winograd_pack = register_operator("winograd_pack")


def pack_winograd_weight(weight: Tensor, is_backward: bool) -> Tensor:
    """Transforms [O, I, 3, 3] for the forward pass, or for the input gradient."""
    depth, width = weight.shape[not is_backward], weight.shape[is_backward]
    packed = weight.new_empty(36, depth * (width + -width % 32))
    winograd_pack(weight.contiguous(), is_backward, packed)
    return packed
