"""Break-even points of the optimizations: measured on the CPU, estimated on a GPU."""

from functools import cache

import torch
from torch import Tensor

from .._native import has_kernels, private_api
from .profile import ModelProfile

# Activations in one chunk: on the CPU about what the last-level cache holds, on a GPU enough to
# saturate it while bounding memory.
_CHUNK_ACTIVATION_COUNT = {"cpu": 13_000_000, "cuda": 1_000_000_000}
_CHUNK_ELEMENT_COUNT = {"cpu": 1_250_000, "cuda": 40_000_000}
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return _HAS_AVX512 and private_api.has_avx512_bfloat16()


def can_fuse(sample: Tensor) -> bool:
    library = torch.backends.cudnn if sample.is_cuda else torch.backends.mkldnn
    return has_kernels(sample) and library.is_available() and bool(library.enabled)


def get_chunk_size(
    device: torch.device, element_count: int, profile: ModelProfile | None = None
) -> int:
    """How many samples of `element_count` elements go through the model at once."""
    kind = "cpu" if device.type == "cpu" else "cuda"
    multiplier = max(torch.get_num_threads() // 2, 1) if kind == "cpu" else 1
    size = _CHUNK_ELEMENT_COUNT[kind] // max(element_count, 1)
    if profile is None:
        return max(size, 1) * multiplier
    activation_count = max(profile.activation_count, 1)
    # Under eight samples, the fixed cost of each layer outweighs the cache misses.
    cached_size = min(size, max(_CHUNK_ACTIVATION_COUNT[kind] // activation_count, 8))
    # On small images, the last layers need more samples to amortize reading their weights.
    min_size = min(size // 4, 64, 150_000_000 // activation_count)
    return max(cached_size * multiplier, min_size, multiplier)


def should_fuse(
    device: torch.device,
    profile: ModelProfile,
    chunk_size: int,
    pass_count: int,
    weights: list[Tensor],
) -> bool:
    """Each operation costs some Python, and each call folds the `weights`."""
    work = profile.multiply_add_count * chunk_size // max(profile.operation_count, 1)
    if device.type == "cuda":
        return not profile.requires_host_sync or work > 1e9
    min_reuse = 300 if has_fast_bfloat16(device) else 700
    weight_count = sum(map(Tensor.numel, weights))
    return work > 2e6 and profile.multiply_add_count * pass_count > min_reuse * weight_count


def should_run_sequentially(
    multiply_add_count: int, weight_count: int, max_element_count: int
) -> bool:
    """For one sample of a plain chain. Larger ones leave the cache, or gain more from fusion."""
    return (
        multiply_add_count <= 8_000_000
        and weight_count <= 1_000_000
        and max_element_count <= 65_536
    )


def has_onednn_kernels(x: Tensor) -> bool:
    is_fast_bfloat16 = x.dtype == torch.bfloat16 and has_fast_bfloat16(x.device)
    return x.is_cpu and (x.dtype == torch.float32 or is_fast_bfloat16)


def should_use_winograd(x: Tensor, weight: Tensor, pass_count: float, is_packed: bool) -> bool:
    """For a convolution whose stride, padding, dilation and groups are all 1. Its transformed
    weight is four times the size, and enough pixels must amortize creating and reading it."""
    if not (x.is_cpu and x.dtype == torch.float32 and weight.shape[2:] == (3, 3)):
        return False
    pixel_count = x.shape[2] * x.shape[3]
    return (
        all(channels >= 32 and channels % 16 == 0 for channels in weight.shape[:2])
        and weight.numel() <= 5_000_000  # Both directions together take 32 bytes for each.
        and min(x.shape[2:]) >= 3
        and pixel_count * x.shape[0] >= (96 if is_packed else 256)
        and pixel_count * pass_count >= 2000
    )


def should_pack_linear(x: Tensor, weight: Tensor) -> bool:
    """Whether a linear layer amortizes reordering its weight for oneDNN."""
    if not has_onednn_kernels(x):
        return False
    if x.dtype == torch.bfloat16:  # These products reach oneDNN anyway.
        return weight.shape[0] >= 256 or x.dim() > 2
    # The default BLAS keeps up with oneDNN, except that it leaves AMD's AVX-512 unused.
    return _HAS_AVX512 and x.numel() * weight.shape[0] > 1e8


def should_use_layer_norm_kernel(x: Tensor) -> bool:
    """torch's CUDA kernel leaves most threads idle on a narrow row."""
    return x.is_cuda and x.shape[-1] <= 512


def get_low_precisions(device: torch.device, profile: ModelProfile, chunk_size: int) -> set[str]:
    """The 16-bit precisions that are faster than float32 for this work."""
    if device.type != "cuda":
        return {"bfloat16", "mixed"} if has_fast_bfloat16(device) else set()
    if profile.multiply_add_count * chunk_size <= 1e9:
        return set()
    return {"float16", "bfloat16"} if has_fast_bfloat16(device) else {"float16"}


def should_capture_graph(device: torch.device, profile: ModelProfile, chunk_size: int) -> bool:
    """CUDA graphs keep their activations allocated between calls."""
    if device.type != "cuda" or profile.requires_host_sync:
        return False
    return 8 * profile.activation_count * chunk_size < _get_total_memory(device) / 8


@cache
def _get_total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory
