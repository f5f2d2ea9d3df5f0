"""Gives a classifier the weights of a `--checkpoint`, and lists what the file leaves open."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from . import architectures
from .classes import UNKNOWN_ORDER, ClassOrder
from .classifier import Classifier
from .discovery import abbreviate_list
from .weight_file import WeightFile
from .weight_loading import load_weights

MISMATCH_REMEDY = (
    "Check --model and, for a position embedding, --size. For a modified architecture, pass "
    "--model file.py:factory with this --checkpoint."
)


def apply_weights[C: Classifier](
    classifier: C, weights: WeightFile, remedy: str = MISMATCH_REMEDY
) -> C:
    if not isinstance(classifier.network, nn.Module):
        raise ValueError("--checkpoint needs a factory that returns an nn.Module")
    source = load_weights(classifier.network, weights, remedy)
    order = _read_class_order(weights, has_imagenet_head=bool(classifier.class_ids))
    return replace(classifier, weight_source=source, class_order=order)


def _read_class_order(weights: WeightFile, has_imagenet_head: bool) -> ClassOrder:
    if architectures.get_torchvision_arguments(weights):
        return ClassOrder("lexicographic")
    if not (recorded := architectures.get_timm_arguments(weights)):
        return UNKNOWN_ORDER
    if recorded.get("class_map"):
        return ClassOrder("class_map", has_imagenet_head)
    match recorded.get("dataset"):
        case None | "" | "folder":
            return ClassOrder("natural", has_imagenet_head)
        case "torch/image_folder":
            return ClassOrder("lexicographic", has_imagenet_head)
    return ClassOrder("dataset", has_imagenet_head)


def list_caveats(classifier: Classifier, has_mean_override: bool) -> Iterator[str]:
    if classifier.weight_source and (keys := classifier.weight_source.ignored_keys):
        yield f"The checkpoint's tensors outside the model are not used: {abbreviate_list(keys)}."
    if classifier.mean and not (classifier.specified_resize or has_mean_override):
        yield (
            "The normalization is the architecture's default, and not from the checkpoint. If "
            "training used other preprocessing, pass --mean, --std, --size and --resize."
        )
    if getattr(classifier.network, "transform_input", False):
        yield (
            "The model has transform_input=True, as torchvision's pretrained one does. If it was "
            "trained without, build it in --model file.py:factory."
        )
