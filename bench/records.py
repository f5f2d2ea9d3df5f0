"""The JSON Lines file to which every benchmark appends its figures."""

import json
import os
import platform
import re
from datetime import UTC, datetime
from pathlib import Path

OUTPUT_VARIABLE = "THUNDERNNA_BENCH_OUTPUT"
DEFAULT_OUTPUT = "benchmarks.jsonl"


def read_cpu_field(name):
    path = Path("/proc/cpuinfo")
    match = path.exists() and re.search(rf"^{name}\s*: (.*)", path.read_text(), re.M)
    return match[1] if match else ""


def has_fast_bfloat16(device):
    return device == "cuda" or "bf16" in read_cpu_field("flags")


def describe_machine(device):
    import torch

    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = read_cpu_field("model name") or platform.machine()
    features = torch.backends.cpu.get_cpu_capability()
    features += " with bfloat16" if has_fast_bfloat16(device) else ""
    return f"{name}, {features}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def append_record(**fields):
    """Append one line in one write, so that concurrent or killed writers lose no record."""
    line = json.dumps({**fields, "time": datetime.now(UTC).isoformat(timespec="seconds")})
    with open(os.environ.get(OUTPUT_VARIABLE, DEFAULT_OUTPUT), "ab", buffering=0) as file:
        file.write(f"{line}\n".encode())


def _format_fields(fields):
    return ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
        for key, value in fields.items()
    )


def record_figures(benchmark, device, case, contenders):
    """Append and print the figures (name -> metric -> value) of one case.

    Every timed contender after the first gains `speedup`: its seconds over the first one's.
    """
    first, *others = contenders.values()
    for figures in others:
        if "seconds" in first and "seconds" in figures:
            figures["speedup"] = figures["seconds"] / first["seconds"]
    machine = describe_machine(device)
    append_record(benchmark=benchmark, machine=machine, case=case, contenders=contenders)
    lines = [f"{benchmark} on {device}: {_format_fields(case)}"]
    for name, figures in contenders.items():
        shown = {key: figures[key] for key in figures if key not in ("min_seconds", "rounds")}
        lines.append(f"  {name}: {_format_fields(shown)}")
    print("\n".join(lines), flush=True)
