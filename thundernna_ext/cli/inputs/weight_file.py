"""Reads the state dict in a `--checkpoint` file without running pickled code."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .discovery import abbreviate_list

# In order of precedence. timm validates and ranks its checkpoints by their EMA weights.
STATE_DICT_ENTRIES = (
    *("state_dict_ema", "model_ema", "ema_state_dict", "model_ema_state_dict", "ema_model", "ema"),
    *("state_dict", "model", "model_state_dict", "model_state", "net", "module"),
)
TRAINING_ENTRY_PATTERN = re.compile(
    r"optim|scheduler|^(loss|criterion)|^(hyper_parameters|hparams|args|callbacks|loops)$"
)
LAYER_KEY_PATTERN = re.compile(r"weight|kernel|head|classifier|fc|linear|proj", re.IGNORECASE)
ZIP_SIGNATURE = b"PK\x03\x04"
REMEDY = "save the weights with torch.save(model.state_dict(), FILE)"


@dataclass(frozen=True)
class WeightFile:
    path: Path
    checksum: str  # SHA-256
    entry: str  # the key of the state dict in the file; empty if the file is the state dict
    state_dict: dict[str, Tensor]
    metadata: dict[str, Any]  # the top-level entries; a pickled object is a dict of its attributes


def read_weight_file(path: Path) -> WeightFile:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    content = _deserialize(path)
    candidates = dict(_iterate_state_dicts(content))
    known = (name for name in candidates if set(name.split(".")) <= set(STATE_DICT_ENTRIES))
    entry = next(known, next(iter(candidates)) if len(candidates) == 1 else None)
    if entry is None:
        found = f"several state dicts ({abbreviate_list(list(candidates))})"
        raise ValueError(f"{path} has {found if candidates else 'no state dict'}; {REMEDY}")
    if layers := list(_iterate_sibling_layers(content, entry, candidates[entry])):
        raise ValueError(
            f"{path} has weights outside {entry or 'its state dict'} ({abbreviate_list(layers)}), "
            "which may be part of the model; save one state dict of the whole model, and build "
            "it in --model file.py:factory if it has extra layers"
        )
    return WeightFile(path, checksum, entry, candidates[entry], dict(content) if entry else {})


class _Placeholder:
    """Replaces each class and function that a pickle names, so that none is imported or called."""

    def __new__(cls, *arguments: Any) -> Any:
        # A Counter is the one type on which torch's unpickler sets both items and any state.
        instance: Any = Counter()
        instance.__setstate__ = lambda state: dict.update(
            instance, state if isinstance(state, dict) else {}
        )
        return instance


# The unpickler appends to a deque, and calls what getattr returns for a method or a nested class.
REPLACEMENTS: dict[str, Any] = {
    "collections.deque": lambda *_: [],
    "builtins.getattr": lambda *_: _Placeholder,
}


def _deserialize(path: Path) -> Any:
    from safetensors.torch import load_file

    with path.open("rb") as file:
        header = file.read(9)
    is_zip = header.startswith(ZIP_SIGNATURE)
    try:
        if not is_zip and header[8:] == b"{":  # the JSON after safetensors' length field
            return load_file(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        replacements = [(REPLACEMENTS.get(name, _Placeholder), name) for name in names]
        # A file object, since torch.load selects the format of a path by its suffix.
        with torch.serialization.safe_globals([Counter, *replacements]), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A corrupt pickle can raise any type.
        raise ValueError(
            f"cannot read {path} without running pickled code: it is corrupt, is neither "
            "safetensors nor in torch.save's default format, or holds an object that cannot be "
            f"skipped (--debug shows the cause); {REMEDY}"
        ) from error


def _iterate_state_dicts(
    content: Any, keys: tuple[str, ...] = ()
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each state dict with its dotted key, those under STATE_DICT_ENTRIES first."""
    # `_modules` marks a pickled nn.Module, whose buffers alone would pass for a state dict.
    if not isinstance(content, dict) or "_modules" in content or len(keys) > 2:
        return
    names = [name for name in content if isinstance(name, str)]
    for name in dict.fromkeys([*STATE_DICT_ENTRIES, *names]):
        yield from _iterate_state_dicts(content.get(name), (*keys, name))
    tensors = {name: content[name] for name in names if isinstance(content[name], Tensor)}
    if any(tensor.dim() > 1 for tensor in tensors.values()):
        yield ".".join(keys), tensors


def _iterate_sibling_layers(
    content: Any, entry: str, state_dict: dict[str, Tensor], prefix: str = ""
) -> Iterator[str]:
    """Yield the keys of the weight matrices outside `entry`, except in copies of `state_dict`."""
    model_shapes = {matrix.shape for _, matrix in _iterate_matrices(state_dict, "", set())}
    for name, value in content.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and f"{entry}.".startswith(f"{key}."):
            yield from _iterate_sibling_layers(value, entry, state_dict, f"{key}.")
        elif state_dict.get(name) is not value and not TRAINING_ENTRY_PATTERN.search(str(name)):
            matrices = dict(_iterate_matrices(value, key, set()))
            shapes = {matrix.shape for matrix in matrices.values()}
            # An EMA copy may have other keys, and no buffers.
            if not (shapes <= model_shapes and 2 * len(shapes) > len(model_shapes)):
                yield from filter(LAYER_KEY_PATTERN.search, matrices)


def _iterate_matrices(value: Any, key: str, visited: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield the floating-point tensors of two or more dimensions, outside optimizer state."""
    if isinstance(value, Tensor) and value.dim() > 1 and value.is_floating_point():
        yield key, value
    elif isinstance(value, dict | list | tuple) and id(value) not in visited:
        visited.add(id(value))
        items = value if isinstance(value, dict) else dict(enumerate(value))
        if "param_groups" not in items:
            for name, item in items.items():
                yield from _iterate_matrices(item, f"{key}.{name}", visited)
