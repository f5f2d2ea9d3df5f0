"""Reads the output of any detector as a `DetectorOutput`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .._native.private_api import get_version, pytree
from ..core.boxes import CLASS_COLUMN, DetectorOutput, pack_detections
from ..core.errors import call_foreign
from . import torchvision_detectors
from .outputs import convert_arrays
from .scores import ABSENT_LOGIT, convert_class_logits, convert_scores

MAX_CLASS_COUNT = 2048  # Of a model that returns only its detections.
_STEERING_DETECTION_COUNT = 128  # Of such a model: the highest.
# The post-processing of transformers keeps this many sigmoid scores, or one for each query.
_SIGMOID_DETECTION_COUNT, _UNLIMITED_MODEL_TYPES = 100, ("rt_detr", "d_fine", "deimv2")
_REMEDY = (
    "pass as output= a function of that value that returns boxes [N, Q, 4] as x1, y1, x2, y2 in "
    "pixels and class scores [N, Q, C] in 0..1"
)


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(vars(module).get("config"), "num_labels")


class _CallRecorder:
    """Keeps the arguments and outputs of a known detector and of its parts, in this thread only."""

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.detectors: list[nn.Module] = []
        self.calls: dict[nn.Module, Any] = {}
        self.snapshots: dict[nn.Module, list[tuple[Tensor, Any]]] = {}

    def __enter__(self) -> None:
        self.hooks = (
            register_module_forward_pre_hook(self._watch_detector),
            register_module_forward_hook(self._record_call),
        )

    def __exit__(self, *_: object) -> None:
        for hook in self.hooks:
            hook.remove()

    def _watch_detector(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() != self.thread_id:
            return
        parts = torchvision_detectors.list_parts(module)
        if parts or (is_transformers_model(module) and "Detection" in str(type(module).mro())):
            self.detectors.append(module)
            self.calls |= dict.fromkeys([module, *parts])

    def _record_call(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if threading.get_ident() == self.thread_id and module in self.calls:
            self.calls[module] = arguments, output
            if torchvision_detectors.get_family(module):
                self.snapshots[module] = _take_snapshot(output)

    def find_detector(self, output: Any) -> nn.Module | None:
        """The detector whose own output the model has passed on, if there is one."""
        calls = ((each, self.calls[each]) for each in reversed(self.detectors))
        detector = next((each for each, call in calls if call and call[1] is output), None)
        if detector not in self.snapshots:
            return detector
        before, after = self.snapshots[detector], _take_snapshot(output)
        states = [[(id(tensor), version) for tensor, version in each] for each in (before, after)]
        return detector if states[0] == states[1] else None  # A wrapper may have moved the boxes.


def _take_snapshot(output: Any) -> list[tuple[Tensor, Any]]:
    """Of the boxes, labels and scores. In inference mode, values replace the version counter."""
    leaves = (e for e in pytree.tree_leaves(output) if isinstance(e, Tensor) and e.dim() <= 2)
    return [(e, e.tolist() if e.is_inference() else get_version(e)) for e in leaves]


def run_detector(run: Callable[[], Any], x: Tensor, transform: Any) -> DetectorOutput:
    """`run` passes `x` through the model, and `transform` is the option `output`."""
    if x.dim() != 4:
        raise ValueError(f'task="detection" requires images [N, C, H, W], got {tuple(x.shape)}')
    sizes = torch.tensor([x.shape[3], x.shape[2]], device=x.device).expand(len(x), 2)
    with (recorder := _CallRecorder()):
        output = run()
    output = call_foreign(transform, output) if callable(transform) else output
    detector = recorder.find_detector(output)
    if detector is not None and is_transformers_model(detector):
        return _read_queries(output, vars(detector)["config"], sizes)
    output = convert_arrays(output, x.device) if detector is None else output
    if not _is_detection_list(output, len(x)):
        return _read_candidates(output, sizes)
    detections = torch.stack(
        [pack_detections(each["boxes"], each["labels"], each["scores"]) for each in output]
    )
    if detector is None:
        return DetectorOutput(*_convert_to_candidates(output, detections), sizes, detections)
    candidates = torchvision_detectors.read_candidates(detector, recorder.calls)
    return DetectorOutput(*candidates, sizes, detections)


def _is_detection_list(output: Any, image_count: int) -> bool:
    return (
        isinstance(output, list | tuple)
        and len(output) == image_count
        and all(
            isinstance(e, Mapping) and {"boxes", "labels", "scores"} <= e.keys() for e in output
        )
    )


def _read_queries(output: Any, config: Any, sizes: Tensor) -> DetectorOutput:
    """A detector of transformers. A further logit for no object means that it uses a softmax."""
    logits, boxes = (getattr(output, name, None) for name in ("logits", "pred_boxes"))
    class_count, has_text_queries = config.num_labels, hasattr(config, "text_config")
    if (
        has_text_queries
        or logits is None
        or boxes is None
        or logits.shape[2] - class_count not in (0, 1)
    ):
        raise ValueError(f"The model returned a {type(output).__name__}: {_REMEDY}")
    logits, centers, extents = logits.float(), boxes[..., :2].float(), boxes[..., 2:].float()
    boxes = (
        torch.cat([centers - extents / 2, centers + extents / 2], 2) * sizes.repeat(1, 2)[:, None]
    )
    if logits.shape[2] > class_count:
        scores, classes = logits.softmax(2)[..., :-1].max(2)
        logits, kept_boxes = convert_class_logits(logits)[..., :-1], boxes
    else:
        is_unlimited = config.model_type.startswith(_UNLIMITED_MODEL_TYPES)
        count = (
            logits.shape[1] if is_unlimited else min(_SIGMOID_DETECTION_COUNT, logits[0].numel())
        )
        scores, indices = logits.sigmoid().flatten(1).topk(count)
        classes = indices % class_count
        kept_boxes = boxes.take_along_dim((indices // class_count)[..., None], 1)
    detections = torch.stack(list(map(pack_detections, kept_boxes, classes, scores)))
    return DetectorOutput(logits, boxes, sizes, detections)


def _read_candidates(output: Any, sizes: Tensor) -> DetectorOutput:
    items = output if isinstance(output, tuple | list) else [output]
    shapes = [tuple(each.shape) for each in items if isinstance(each, Tensor)]
    is_pair = len(items) == 2 and list(map(len, shapes)) == [3, 3]
    if not is_pair or shapes[0] != (len(sizes), shapes[1][1], 4) or shapes[1][0] != len(sizes):
        found = f"{type(output).__name__}{f' of shapes {shapes}' * bool(shapes)}"
        raise ValueError(f"The model returned a {found:.80} for {len(sizes)} images: {_REMEDY}")
    boxes, scores = (each.float() for each in items)
    is_inverted = (boxes[..., 2:] < boxes[..., :2]).any(2)
    faults = {
        "scores outside 0..1, which may be logits": ((scores < 0) | (scores > 1.001)).any(),
        "boxes whose x2 or y2 is below x1 or y1": is_inverted.float().mean() > 0.25,
        "boxes that are too small to be in pixels": boxes.max() < sizes.min().clamp_max(32) / 8,
    }
    if fault := next(filter(faults.get, faults), None):  # type: ignore[arg-type]
        raise ValueError(f"The model returned {fault}: {_REMEDY}")
    return DetectorOutput(convert_scores(scores), boxes, sizes, None)


def _convert_to_candidates(output: Sequence[Any], detections: Tensor) -> tuple[Tensor, Tensor]:
    """The detections themselves, for a model that shows nothing from before its suppression."""
    classes = detections[:, :_STEERING_DETECTION_COUNT, CLASS_COLUMN, None].long()
    if classes.max() >= MAX_CLASS_COUNT:
        raise ValueError(f"The model returned a class above {MAX_CLASS_COUNT - 1}: {_REMEDY}")
    rows = []
    for each in output:
        scores, order = each["scores"].float().sort(descending=True, stable=True)
        columns = torch.cat([convert_scores(scores)[:, None], each["boxes"].float()[order]], 1)
        rows.append(functional.pad(columns, (0, 0, 0, _STEERING_DETECTION_COUNT - len(order))))
    values, boxes = torch.stack(rows).split([1, 4], 2)
    logits = values.new_full((*classes.shape[:2], MAX_CLASS_COUNT), ABSENT_LOGIT)
    return logits.scatter(2, classes.clamp_min(0), values.where(classes >= 0, ABSENT_LOGIT)), boxes
