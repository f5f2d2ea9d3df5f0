"""Loads a state dict into any module, strictly, after removing its wrappers' prefix."""

import re
from collections import Counter, OrderedDict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .discovery import abbreviate_list
from .weight_file import WeightFile

# Wrappers that can enclose a submodule, so that their names occur anywhere in a key.
WRAPPER_PATTERN = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
# State that inference never reads: losses, auxiliary layers and the counter of an AveragedModel.
TRAINING_STATE_PATTERN = re.compile(
    r"(^|[._])(loss|criterion)(_\w+)?\.|(^|\.)((AuxLogits|aux[12]|aux_bn)\.|n_averaged$)"
)
EMA_PATTERN = re.compile(r"(?<![a-z])ema(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class WeightSource:
    """Which weights a module was given."""

    file_name: str
    checksum: str
    location: str  # the file's entry and the removed prefix, as in "state_dict.model"
    ignored_keys: list[str]

    def describe(self) -> str:
        kind = "EMA weights" if EMA_PATTERN.search(self.location) else "weights"
        return f"{kind} from {self.file_name}" + f" ({self.location})" * bool(self.location)


def select_weights(
    file: WeightFile, expected_keys: Collection[str]
) -> tuple[str, dict[str, Tensor], dict[str, Tensor]]:
    """Return the prefix that matches most of `expected_keys`, the tensors under it without the
    prefix, and the tensors that belong to no copy of the model."""
    state = {WRAPPER_PATTERN.sub("", key): tensor for key, tensor in file.state_dict.items()}
    match_counts = Counter(
        key[: start.end()]
        for key in state
        for start in re.finditer(r"^|\.", key)
        if key[start.end() :] in expected_keys
    )
    best_count = max(match_counts.values(), default=0)
    copies = tuple(key for key, count in match_counts.items() if count == best_count) or ("",)
    preferred = [prefix for prefix in copies if EMA_PATTERN.search(prefix)] or copies
    if len(preferred) > 1 and best_count > len(expected_keys) / 2:
        raise ValueError(
            f"{file.path} holds several models, under {abbreviate_list(preferred)}; save the "
            "state dict of one"
        )
    prefix = preferred[0]
    other_copies = tuple(each for each in copies if each and each != prefix)
    state = {
        key: tensor
        for key, tensor in state.items()
        if not any(key.startswith(each) and not prefix.startswith(each) for each in other_copies)
    }
    selected = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    return prefix, selected, {key: state[key] for key in state if not key.startswith(copies)}


def load_weights(network: nn.Module, file: WeightFile, remedy: str = "") -> WeightSource:
    """Copy the weights in `network`'s dtype. Raise ValueError with the keys that do not match."""
    expected = network.state_dict()
    prefix, selected, others = select_weights(file, expected)
    resized = {
        key: f"{prefix}{key} is {list(tensor.shape)}, not {list(expected[key].shape)}"
        for key, tensor in selected.items()
        if key in expected and tensor.shape != expected[key].shape
    }
    weights: Any = OrderedDict((key, selected[key]) for key in selected if key not in resized)
    # Without a version, layers convert their legacy keys. MNASNet requires one for the root.
    weights._metadata = {"": getattr(expected, "_metadata", {}).get("", {})}
    missing, unexpected = network.load_state_dict(weights, strict=False)
    ignored = [key for key in others if not TRAINING_STATE_PATTERN.search(key)]
    # A layer beside the model, such as another head, would change its outputs.
    layers = [key for key in ignored if key.endswith("weight") and others[key].dim() > 1]
    unexpected = [prefix + key for key in unexpected if not TRAINING_STATE_PATTERN.search(key)]
    mismatches = {
        "missing": [prefix + key for key in missing if key not in resized],
        "unexpected": unexpected + layers,
        "of another shape": list(resized.values()),
    }
    if details := "".join(
        f"\n  {len(keys)} {kind}: {'; '.join(keys[:8])}{'; ...' * (len(keys) > 8)}"
        for kind, keys in mismatches.items()
        if keys
    ):
        raise ValueError(
            f"the keys of {file.path} do not match the model:{details}\n{remedy}".strip()
        )
    location = f"{file.entry}.{prefix}".strip(".")
    return WeightSource(file.path.name, file.checksum, location, ignored)
