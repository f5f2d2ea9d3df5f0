"""A model's weights in the form that the fused layers read: cast, with batch norm folded in."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._native import private_api


class BatchNorm(NamedTuple):
    mean: Tensor
    variance: Tensor
    weight: Tensor
    bias: Tensor
    eps: float

    def get_key(self) -> tuple[Any, ...]:
        return *map(id, self[:4]), self.eps


@dataclass
class FoldedLayer:
    """A layer's `weight` and `bias`, derived from the model's live tensors."""

    source_weight: Tensor
    source_bias: Tensor | None
    batch_norm: BatchNorm | None
    patch_size: int  # The stride that space-to-depth removes from the kernel, or 0.
    weight: Tensor
    bias: Tensor | None
    pass_count: float  # The expected number of samples that pass through it in this call.
    packed_weights: dict[Any, Tensor] = field(default_factory=dict)

    def get_packed_weight(self, key: Any, pack: Callable[..., Tensor], *args: Any) -> Tensor:
        """`weight` in the layout of one CPU kernel. The first use calls `pack(*args)`."""
        if key not in self.packed_weights:
            self.packed_weights[key] = pack(*args)
        return self.packed_weights[key]


class FoldedWeights:
    """Created for each call, or kept for a CUDA graph and refreshed in place on each call."""

    def __init__(
        self, tensors: Iterable[Tensor], dtype: torch.dtype, pass_count: float = math.inf
    ) -> None:
        self.sources = {id(tensor): tensor for tensor in tensors}
        self.dtype, self.pass_count = dtype, pass_count
        self.casts: dict[int, Tensor] = {}
        self.layers: dict[Any, FoldedLayer] = {}
        self.affines: dict[Any, tuple[BatchNorm, Tensor]] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.layers or self.casts or self.affines)

    def get_watched_tensors(self) -> list[Tensor]:
        """The tensors that a forward pass must not write to."""
        return [tensor for tensor in self.sources.values() if not tensor.is_inference()]

    def get_folded_tensors(self) -> list[Tensor]:
        """Every tensor allocated here that a pass or `refresh_` reads. None is the model's own."""
        tensors = [
            cast for key, cast in self.casts.items() if self.sources[key].dtype != cast.dtype
        ]
        tensors += [affine for _, affine in self.affines.values()]
        for layer in self.layers.values():
            tensors += [] if layer.weight is layer.source_weight else [layer.weight]
            tensors += [] if layer.bias is None else [layer.bias]
        return tensors

    def owns(self, *tensors: Tensor | None) -> bool:
        """Whether these are the model's own tensors, and not values computed during the pass."""
        return all(tensor is None or id(tensor) in self.sources for tensor in tensors)

    def cast(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.sources:
            return tensor.to(self.dtype)
        if id(tensor) not in self.casts:
            self.casts[id(tensor)] = tensor.detach().to(self.dtype)
        return self.casts[id(tensor)]

    def get_layer(
        self, weight: Tensor, bias: Tensor | None, batch_norm: BatchNorm | None, patch_size: int
    ) -> FoldedLayer:
        key = id(weight), id(bias), batch_norm and batch_norm.get_key(), patch_size
        if key not in self.layers:
            source = weight.detach()
            source = source.unsqueeze(2) if source.dim() == 3 else source
            shape = _patchify_weight(source, patch_size).shape if patch_size else source.shape
            # oneDNN reorders weights itself, and is fastest at that from the plain layout.
            is_channels_last = source.is_cuda and source.dim() == 4
            layout = torch.channels_last if is_channels_last else torch.contiguous_format
            is_unchanged = source.dtype == self.dtype and not (batch_norm or patch_size)
            if is_unchanged and source.is_contiguous(memory_format=layout):
                folded = source
            else:
                folded = torch.empty(
                    shape, dtype=self.dtype, device=source.device, memory_format=layout
                )
            folded_bias = None if bias is None and not batch_norm else folded.new_empty(shape[0])
            self.layers[key] = FoldedLayer(
                source, bias, batch_norm, patch_size, folded, folded_bias, self.pass_count
            )
            _fold_layers_([self.layers[key]])
        return self.layers[key]

    def get_affine(self, batch_norm: BatchNorm) -> Tensor:
        """Float32 [2, C]: the scale and the shift that equal `batch_norm`."""
        key = batch_norm.get_key()
        if key not in self.affines:
            affine = batch_norm.mean.new_empty(2, len(batch_norm.mean), dtype=torch.float32)
            self.affines[key] = batch_norm, affine
            _fold_affines_([self.affines[key]])
        return self.affines[key][1]

    def refresh_(self) -> None:
        """Folds the live weights again, in place. It can be captured in a CUDA graph."""
        _fold_layers_(list(self.layers.values()))
        _fold_affines_(list(self.affines.values()))
        _copy_pairs_([(cast, self.sources[key]) for key, cast in self.casts.items()])
        for layer in self.layers.values():
            layer.packed_weights.clear()


@torch.no_grad()
def _fold_layers_(layers: Sequence[FoldedLayer]) -> None:
    """Folds all layers at once, since on a GPU each launch costs more than its arithmetic."""
    copies: list[tuple[Any, Any]] = [
        (layer.bias, layer.source_bias)
        for layer in layers
        if not layer.batch_norm and layer.bias is not None
    ]
    scales: dict[int, Tensor] = {}
    if normalized := [(layer, layer.batch_norm) for layer in layers if layer.batch_norm]:
        batch_norms = [
            norm if layer.source_bias is None else norm._replace(mean=norm.mean - layer.source_bias)
            for layer, norm in normalized
        ]
        affines = zip(normalized, *private_api.fold_batch_norms(batch_norms), strict=True)
        for (layer, _), scale, shift in affines:
            scales[id(layer)] = scale
            copies.append((layer.bias, shift))
    for layer in layers:
        source = layer.source_weight
        source = _patchify_weight(source, layer.patch_size) if layer.patch_size else source
        if layer.batch_norm:
            scale = scales[id(layer)].view(-1, *[1] * (source.dim() - 1))
            torch.mul(source, scale, out=layer.weight)
        elif source.stride() == layer.weight.stride():
            copies.append((layer.weight, source))
        else:
            layer.weight.copy_(source)
    _copy_pairs_(copies)


@torch.no_grad()
def _fold_affines_(entries: Sequence[tuple[BatchNorm, Tensor]]) -> None:
    if entries:
        scales, shifts = private_api.fold_batch_norms([batch_norm for batch_norm, _ in entries])
        rows = [affine[row] for row in (0, 1) for _, affine in entries]
        private_api.copy_all_(rows, [*scales, *shifts])


@torch.no_grad()
def _copy_pairs_(pairs: Sequence[tuple[Any, Any]]) -> None:
    if pairs := [pair for pair in pairs if pair[0].data_ptr() != pair[1].data_ptr()]:
        private_api.copy_all_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def _patchify_weight(weight: Tensor, patch_size: int) -> Tensor:
    """The stride-1 kernel over patches that equals `weight` at stride `patch_size`."""
    height, width = weight.shape[2:]
    weight = functional.pad(weight, (0, -width % patch_size, 0, -height % patch_size))
    weight = weight.unflatten(3, (-1, patch_size)).unflatten(2, (-1, patch_size))
    weight = weight.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)
    alignment = 8 if weight.is_cuda else 2  # The channels that a matrix instruction consumes.
    return functional.pad(weight, (0, 0, 0, 0, 0, -weight.shape[1] % alignment))
