"""The files that hold the zoo's trained weights and the peer's results between runs."""

import hashlib
import os
from pathlib import Path

import torch

CACHE_DIRECTORY = Path(__file__).resolve().parents[1] / ".benchmarks" / "zoo"


def compute_digest(*values):
    """Return a hash of the bytes of each tensor and the `repr` of every other value."""
    digest = hashlib.sha256()
    for value in values:
        is_tensor = isinstance(value, torch.Tensor)
        digest.update(value.cpu().numpy().tobytes() if is_tensor else repr(value).encode())
    return digest.hexdigest()[:16]


def write_atomically(path, content):
    """Write the bytes `content`, so that an interrupted run leaves no partial file at `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)
