"""Checks that every rank evaluates the same model on the same data."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._native.private_api import pytree
from .distributed import DistributedContext

RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
DIFFERENT_MODELS = (
    "model has different weights on different ranks, so the totals would describe no single "
    "model; load the same checkpoint on every rank, or pass distributed=False to evaluate each "
    "rank's model separately"
)


def compute_checksum(tensors: Iterable[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        data = tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8)
        checksum = zlib.crc32(data.numpy().data, checksum)
    return checksum


def validate_same_data(images: Iterable[Tensor], context: DistributedContext) -> None:
    if not context.all_equal(compute_checksum(images)):
        raise ValueError(
            "loader has different data on different ranks, so samples would be missed or "
            "counted twice; give every rank the whole data set, in the same order, or pass "
            "distributed=False to evaluate each rank's data separately"
        )


@contextmanager
def synchronize_replicas(model: Any, context: DistributedContext) -> Iterator[None]:
    """Require equal weights on all ranks, and use rank 0's batch-norm statistics in the block.

    DistributedDataParallel broadcasts the statistics before each forward pass, so after a training
    step they differ between ranks. Rank 0's are the ones that a checkpoint holds.
    """
    if context.world_size == 1 or not isinstance(model, nn.Module):
        yield
        return
    weights, statistics = list[Tensor](), list[Tensor]()
    for name, tensor in model.state_dict().items():
        if type(tensor) is Tensor and not tensor.is_quantized:
            (statistics if name.endswith(RUNNING_STATISTICS) else weights).append(tensor)
    if not context.all_equal((compute_checksum(weights), [each.shape for each in statistics])):
        raise ValueError(DIFFERENT_MODELS)
    if context.all_equal(compute_checksum(statistics)):
        yield
        return
    local_values = [tensor.to("cpu", copy=True) for tensor in statistics]
    try:
        _copy_tensors_(statistics, context.all_gather(local_values)[0])
        yield
    finally:
        _copy_tensors_(statistics, local_values)


def validate_same_output(compute_output: Callable[[], Any], context: DistributedContext) -> None:
    """Compare the ranks on one input, which also covers weights that no state dict lists."""
    first, second = (_flatten_output(compute_output()) for _ in range(2))
    outputs, repeatable = zip(
        *context.all_gather((first, _is_close(first, second, 1e-4))), strict=True
    )
    # The tolerance allows for different accelerators; a randomized model cannot be compared.
    if all(repeatable) and not all(_is_close(outputs[0], output, 2e-2) for output in outputs):
        raise ValueError(DIFFERENT_MODELS)


def _flatten_output(output: Any) -> Tensor:
    tensors = (leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor))
    return torch.cat([tensor.flatten()[:4096].float().cpu() for tensor in tensors])


def _is_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return first.shape == second.shape and bool(
        (first - second).abs().max() <= tolerance * first.abs().max()
    )


def _copy_tensors_(destinations: list[Tensor], sources: list[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.data.copy_(source)  # .data keeps a pending backward pass valid.
