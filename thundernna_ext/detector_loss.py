"""A detector's training loss, for `adversarial_loss`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .core.batch import move_to_device
from .core.boxes import pack_labels, unpack_detections
from .core.options import AttackOptions
from .models import ModelAdapter
from .models.detectors import is_transformers_model
from .models.torchvision_detectors import get_family
from .runtime.context import AttackContext
from .runtime.image_lists import ImageGroup, group_by_size, restore_order
from .runtime.inputs import BatchArguments

Criterion = Callable[[Any, Any], Tensor]


def skip_next_buffer_broadcast(model: Any) -> None:
    """DistributedDataParallel overwrites the buffers before each forward pass, which would
    invalidate the batch-norm statistics that the previous pass saved for its backward pass."""
    if getattr(model, "require_forward_param_sync", False):
        model.require_forward_param_sync = False  # Each forward pass sets it again.


@dataclass
class DetectorBatch:
    adapter: ModelAdapter
    groups: list[ImageGroup]  # Their images are adversarial, and as the model takes them.
    targets: list[dict[str, Any]]  # torchvision's, on the model's device, without crowd regions.

    @classmethod
    def create(
        cls,
        model: Any,
        images: list[Tensor],
        labels: Any,
        options: AttackOptions,
        perturb: Callable[[Any, Tensor, BatchArguments], tuple[AttackContext, Tensor]],
    ) -> Self:
        groups = []
        for group in group_by_size(model, images, options, BatchArguments(labels)):
            context, adversarial = perturb(group.session, group.images, group.arguments)
            groups.append(group._replace(images=adversarial))
        parsed = unpack_detections(pack_labels("labels", labels, len(images)))
        given = labels if isinstance(labels, list | tuple) else [{}] * len(images)
        adapter, targets = context.engines.adapter, list(map(_create_target, given, parsed))
        return cls(adapter, groups, move_to_device(targets, adapter.device))

    def compute_loss(self, criterion: Criterion | None) -> tuple[Any, Any]:
        """The loss and the model's output, or a list of its outputs for several image sizes."""
        modules, groups = self.adapter.inventory.modules, self.groups
        if any(map(get_family, modules)):
            images = restore_order(groups, (each.images for each in groups))
            losses = self.adapter.model(images, self.targets)
            if not isinstance(losses, Mapping):
                raise ValueError("A torchvision detector gives its losses only after model.train()")
            return criterion(losses, self.targets) if criterion else sum(losses.values()), losses
        if criterion is None and not any(map(is_transformers_model, modules)):
            raise ValueError(
                "Only the detectors of torchvision and transformers have a training loss of their "
                "own: pass criterion=, a function of the model's output and the list of labels"
            )
        losses, outputs = zip(*(self._run_group(each, criterion) for each in groups), strict=True)
        loss = sum(each * len(group.rows) for each, group in zip(losses, groups, strict=True))
        return loss / len(self.targets), list(outputs) if len(groups) > 1 else outputs[0]

    def _run_group(self, group: ImageGroup, criterion: Criterion | None) -> tuple[Tensor, Any]:
        targets, images = [self.targets[row] for row in group.rows], group.images
        if group is not self.groups[0]:  # Ranks may differ in their number of groups.
            skip_next_buffer_broadcast(self.adapter.model)
        kwargs = group.arguments.model_kwargs
        kwargs = {} if kwargs is None else kwargs.to_dict(images.device)
        if criterion is not None:
            return criterion(output := self.adapter.model(images, **kwargs), targets), output
        labels = [_convert_for_transformers(each, images) for each in targets]
        return (output := self.adapter.model(images, labels=labels, **kwargs)).loss, output


def _create_target(given: Mapping[str, Any], parsed: dict[str, Tensor]) -> dict[str, Any]:
    """The caller's other tensors with a row for each object, such as masks, are kept."""
    is_object = parsed.pop("scores").cpu() > 0
    columns = {**given, **parsed, "boxes": parsed["boxes"].float()}
    return {
        key: value[is_object] if getattr(value, "shape", ())[:1] == is_object.shape else value
        for key, value in columns.items()
    }


def _convert_for_transformers(target: dict[str, Any], images: Tensor) -> dict[str, Tensor]:
    """Centers and extents, as fractions of the image."""
    starts, ends = target["boxes"].split(2, 1)
    size = starts.new_tensor([images.shape[3], images.shape[2]] * 2)
    boxes = torch.cat([(starts + ends) / 2, ends - starts], 1) / size
    return {"class_labels": target["labels"], "boxes": boxes}
