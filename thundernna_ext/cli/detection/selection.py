"""Decides whether a command is about a detector, and rejects the options that then do not apply."""

from argparse import Namespace
from contextlib import suppress

from thundernna_ext.core.objectives.detection import DetectionObjective

from ..storage.layout import RESULTS, read_json

_REMEDY_BY_CLASSIFIER_OPTION = {
    "threat": "AP has no worst case for each image, so run once for each --norm",
    "split": "pass a directory of images",
    "resize": "a crop would remove objects, so pass --size alone",
    "model_output": "leave it out",
}


def is_detection_command(arguments: Namespace) -> bool:
    """Raise if the options, or the two runs of `diff`, mix detection with classification."""
    if arguments.command == "diff":
        summaries = [read_json(path / RESULTS) for path in (arguments.before, arguments.after)]
        return any(each.get("task") == "detection" for each in summaries)
    if arguments.labels and arguments.labels.suffix.lower() == ".json":
        _validate_detection_options(arguments)
        return True
    remedy = "pass its COCO annotations as `thundernna evaluate --labels instances.json`"
    for name in DetectionObjective.settings:
        if getattr(arguments, name) is not None:
            raise ValueError(f"{_format_flag(name)} applies to a detector; {remedy}")
    if _names_detector(arguments.model):
        raise ValueError(f"{arguments.model} is an object detector; {remedy}")
    return False


def _validate_detection_options(arguments: Namespace) -> None:
    if arguments.command != "evaluate":
        raise ValueError(
            f"the COCO annotations in --labels select a detector, and `{arguments.command}` takes "
            "classifiers only; use `evaluate`, whose --save-images keeps the adversarial images"
        )
    for name, remedy in _REMEDY_BY_CLASSIFIER_OPTION.items():
        if getattr(arguments, name):
            raise ValueError(f"{_format_flag(name)} does not apply to a detector; {remedy}")
    if arguments.images.suffix.lower() == ".npz":
        raise ValueError("COCO annotations name image files; pass their directory, not an array")
    if len(arguments.surrogate) > 1:
        raise ValueError(
            "a detector takes one --surrogate, since their candidates cannot be averaged"
        )
    if arguments.method == "decision":
        raise ValueError("--method decision does not aim at AP; use --method square for queries")
    if not arguments.eps:
        raise ValueError("a detector requires --eps, as in --eps 1/255 4/255")


def _names_detector(spec: str) -> bool:
    source, _, name = spec.partition(":")
    if source == "torchvision":
        from torchvision import models

        return name.partition(".")[0] in models.list_models(models.detection)
    if source == "hf":
        from transformers import AutoConfig

        with suppress(OSError, ValueError):  # The classifier's loader reports these.
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            return any(each.endswith("ObjectDetection") for each in config.architectures or ())
    return False


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
