"""Wall-clock time and peak memory of calls on one device."""

import ctypes
import gc
import re
import statistics
import time
from pathlib import Path

import torch
from torch.autograd import DeviceType

MAX_ROUND_COUNT = 500


def time_call(function, device):
    """Return the result of one call and its seconds, including all queued device work."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    result = function()
    synchronize()
    return result, time.perf_counter() - start


def time_interleaved(functions, device, seconds=1.0, warmups=None, min_round_count=1):
    """Time `functions` (name -> callable) in turns, so that drift in speed affects all alike.

    Each gets one untimed call, or its cheaper entry in `warmups`. Rounds then repeat for
    `seconds`: at least `min_round_count` times, and three unless they exceed ten times `seconds`.
    Return the last results and each function's figures, both by name.
    """
    for name, function in functions.items():
        (warmups or {}).get(name, function)()
    results, samples = {}, {name: [] for name in functions}
    start = time.perf_counter()
    for round_count in range(1, MAX_ROUND_COUNT + 1):
        for name, function in functions.items():
            results[name], duration = time_call(function, device)
            samples[name].append(duration)
        timeout = seconds if round_count >= 3 else 10 * seconds
        if round_count >= min_round_count and time.perf_counter() - start > timeout:
            break
    figures = {
        name: {"seconds": statistics.median(times), "min_seconds": min(times), "rounds": len(times)}
        for name, times in samples.items()
    }
    return results, figures


def measure_kernel_seconds(function):
    """Return how long the GPU runs kernels and copies during one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        time_call(function, "cuda")
    events = profiler.profiler.kineto_results.events()  # `profiler.events()` also builds a tree.
    return sum(e.duration_ns() for e in events if e.device_type() == DeviceType.CUDA) / 1e9


def _read_status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure_peak_megabytes(function, device):
    """Return the peak memory of one call, above what the process held before it."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        baseline = torch.cuda.memory_reserved()
        function()
        return (torch.cuda.max_memory_reserved() - baseline) / 1e6
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    baseline = _read_status_bytes("VmRSS")
    function()
    return (_read_status_bytes("VmHWM") - baseline) / 1e6
