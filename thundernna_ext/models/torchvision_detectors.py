"""The candidates of torchvision's detectors, which in eval mode return only their detections."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .scores import ABSENT_LOGIT, convert_class_logits, convert_scores

_FAMILIES = "FasterRCNN", "RetinaNet", "FCOS", "SSD"  # Mask and Keypoint R-CNN extend the first.


def get_family(module: nn.Module) -> str | None:
    classes = type(module).__mro__
    names = (cls.__name__ for cls in classes if cls.__module__.startswith("torchvision.models."))
    return next((name for name in names if name in _FAMILIES), None)


def list_parts(module: Any) -> list[nn.Module]:
    """The layers whose calls `read_candidates` needs: none unless `module` is such a detector."""
    if (family := get_family(module)) is None:
        return []
    if family == "FasterRCNN":
        return [module.transform, module.rpn, module.roi_heads.box_predictor]
    return [module.transform, module.anchor_generator, module.head]


def read_candidates(detector: Any, calls: Mapping[nn.Module, Any]) -> tuple[Tensor, Tensor]:
    """Log-odds [N, Q, C] and boxes [N, Q, 4], from each part's arguments and output."""
    ((images, *_), (resized, _)), (_, anchors), (_, head) = (calls[p] for p in list_parts(detector))
    family = get_family(detector)
    if family == "FasterRCNN":
        logits, boxes = _read_regions(detector, anchors[0], *head)
    else:
        logits = head["cls_logits"].float()
        coder = detector.box_coder
        decode = coder.decode if family == "FCOS" else coder.decode_single
        boxes = torch.stack(list(map(decode, head["bbox_regression"].float(), anchors))).float()
        if family == "FCOS":
            log_scores = functional.logsigmoid(logits) + functional.logsigmoid(head["bbox_ctrness"])
            logits = convert_scores((log_scores / 2).exp())
        elif family == "SSD":
            logits = _remove_background(logits)
    limits, sizes = (
        boxes.new_tensor([[width, height] * 2 for height, width in each])[:, None]
        for each in (resized.image_sizes, [image.shape[-2:] for image in images])
    )
    return logits, (boxes / limits).clamp(0, 1) * sizes


def _read_regions(
    detector: Any, proposals: list[Tensor], class_logits: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each proposal has a box for every class; that of its best class stands for it."""
    logits = _remove_background(class_logits.float())
    own_offsets = offsets.unflatten(1, (-1, 4))[torch.arange(len(logits)), logits.argmax(1)]
    boxes = detector.roi_heads.box_coder.decode_single(own_offsets.float(), torch.cat(proposals))

    def pad_rows(rows: Tensor, value: float) -> Tensor:
        parts, count = rows.split(list(map(len, proposals))), detector.rpn.post_nms_top_n()
        return torch.stack(
            [functional.pad(e, (0, 0, 0, count - len(e)), value=value) for e in parts]
        )

    return pad_rows(logits, ABSENT_LOGIT), pad_rows(boxes, 0)


def _remove_background(class_logits: Tensor) -> Tensor:
    return functional.pad(convert_class_logits(class_logits)[..., 1:], (1, 0), value=ABSENT_LOGIT)
