"""Builds the timm or torchvision architecture that fits a `--checkpoint`. Downloads no weights."""

import re
from typing import Any

from torch import nn

from .weight_file import WeightFile
from .weight_loading import select_weights

PROBE_CLASS_COUNT = 2
# create_model's own options, which read or download other files.
TIMM_LOADER_OPTIONS = "pretrained", "checkpoint_path", "cache_dir", "model_name", "device", "dtype"
# torchvision's pretrained weights of these rescale their inputs, and so do models tuned from them.
INPUT_TRANSFORMING_MODELS = "googlenet", "inception_v3"
# The repositories of timm's own Hub organization have the names of its registry.
TIMM_HUB_PATTERN = re.compile(r"^hf[-_]hub:timm/|@.*")


def get_timm_arguments(file: WeightFile) -> dict[str, Any]:
    """Return the arguments that timm's train.py recorded, if it wrote the file."""
    arguments = file.metadata.get("args")
    if not (isinstance(arguments, dict) and "arch" in file.metadata and "crop_pct" in arguments):
        return {}
    arguments = dict(arguments)
    size = arguments.get("img_size") or (arguments.get("model_kwargs") or {}).get("img_size")
    if size and not arguments.get("input_size"):
        sides = (size, size) if isinstance(size, int) else size
        arguments["input_size"] = arguments.get("in_chans") or 3, *sides
    return arguments


def get_torchvision_arguments(file: WeightFile) -> dict[str, Any]:
    """Return the arguments that torchvision's reference train.py recorded, if it wrote the file."""
    arguments = file.metadata.get("args")
    return dict(arguments) if isinstance(arguments, dict) and "val_crop_size" in arguments else {}


def resolve_model_name(source: str, name: str, file: WeightFile, has_mean: bool) -> str:
    """Return `name`, with the recorded tag if it has none. Refuse another architecture than the
    recorded one: efficientnet_b0 and tf_efficientnet_b0 have the same keys, but differ in padding.
    `has_mean` is whether --mean and --std replace the normalization of the recorded configuration.
    """
    import timm

    arguments = get_timm_arguments(file)
    recorded = str(arguments.get("model", ""))
    if (source, name) == ("timm", recorded):
        return name
    requested, trained = (TIMM_HUB_PATTERN.sub("", each) for each in (name, recorded))
    has_mean = has_mean or bool(arguments.get("mean") and arguments.get("std"))
    if ":" in trained or not timm.is_model(trained):
        if ":" in recorded and not has_mean:
            raise ValueError(
                f"{file.path} was trained with the normalization of timm:{recorded}; pass "
                f"--model timm:{recorded}, or its --mean and --std"
            )
        return name
    architecture, _, tag = requested.partition(".")
    trained_architecture, _, trained_tag = trained.partition(".")
    has_other_tag = tag and trained_tag and tag != trained_tag
    if source != "timm" or architecture != trained_architecture or has_other_tag:
        raise ValueError(
            f"{file.path} was trained as timm:{trained}, not {source}:{name}; pass "
            f"--model timm:{trained}"
        )
    return name if tag else trained


def create_timm_network(name: str, file: WeightFile, size: int | None) -> Any:
    import timm

    recorded = get_timm_arguments(file)
    options = {"global_pool": recorded.get("gp"), "bn_eps": recorded.get("bn_eps")} | {
        key: value
        for key, value in (recorded.get("model_kwargs") or {}).items()
        if not key.startswith(TIMM_LOADER_OPTIONS)
    }

    def create_network(**changes: Any) -> Any:
        return timm.create_model(name, pretrained=False, **options | changes)

    probe = create_network(num_classes=PROBE_CLASS_COUNT, in_chans=3)
    head = probe.get_classifier()
    class_count, is_gray = _read_dimensions(
        probe, head[0] if isinstance(head, tuple) else head, file
    )
    trained_size = tuple(recorded.get("input_size") or ())[1:] or size
    if probe.pretrained_cfg.get("fixed_input_size") and trained_size:
        options.setdefault("img_size", trained_size)
    return create_network(num_classes=class_count, in_chans=1 if is_gray else 3)


def create_torchvision_network(architecture: str, file: WeightFile, size: int) -> nn.Module:
    from torchvision import models

    options: dict[str, Any] = {"image_size": size} if architecture.startswith("vit_") else {}
    if architecture in INPUT_TRANSFORMING_MODELS:
        options = {"aux_logits": False, "init_weights": False, "transform_input": True}
    probe = models.get_model(architecture, num_classes=PROBE_CLASS_COUNT, **options)
    class_count, is_gray = _read_dimensions(probe, probe, file)
    network = models.get_model(architecture, num_classes=class_count, **options)
    if is_gray and (stem := find_stem(network)):
        stem.in_channels, stem.weight = 1, nn.Parameter(stem.weight[:, :1].clone())
    return network


def find_stem(network: nn.Module) -> nn.Conv2d | None:
    return next((layer for layer in network.modules() if isinstance(layer, nn.Conv2d)), None)


def _read_dimensions(probe: nn.Module, head: nn.Module, file: WeightFile) -> tuple[int, bool]:
    """Return the file's class count and whether its input is gray. `probe` takes RGB, and the last
    matrix of `head` yields its logits. Where a key is missing, `load_weights` reports it."""
    state = select_weights(file, probe.state_dict())[1]
    saved = {id(value): state.get(key, value) for key, value in probe.named_parameters()}
    matrix = [parameter for parameter in head.parameters() if parameter.dim() > 1][-1]
    stem = find_stem(probe)
    is_gray = bool(stem and saved[id(stem.weight)].shape[1:2] == (stem.in_channels / 3,))
    return len(saved[id(matrix)]), is_gray
