"""Validates one call's per-sample arguments."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.codec import InputCodec
from ..core.model_kwargs import ModelKwargs
from ..core.objectives import Objective
from ..core.objectives.labels import is_one_hot, parse_class_labels
from ..core.ranges import validate_ranges
from ..core.state import Samples
from ..ops.validation import validate_amount, validate_mask


class BatchArguments(NamedTuple):
    """What may change between calls of one `Attack`. None takes the option of the same name."""

    labels: Any = None
    eps: Any = None
    targets: Any = None
    mask: Any = None
    indices: Any = None
    model_kwargs: Any = None
    clean_output: Any = None
    spent_passes: Tensor | None = None  # Of `max_queries`, in an evaluation's earlier calls.


class ValidatedInputs(NamedTuple):
    samples: Samples  # On the device of the images. Its labels may be None.
    unchecked_labels: dict[str, Any]  # They can be checked only against the model's output.
    max_eps: float
    has_zero_eps: bool


def validate_inputs(
    images: Tensor,
    arguments: BatchArguments,
    codec: InputCodec,
    objective: Objective,
    requires_eps: bool = True,
) -> ValidatedInputs:
    options, count = codec.options, images.shape[0]
    images = images.detach()
    eps = options.eps if arguments.eps is None else arguments.eps
    is_unlimited = eps is None and not requires_eps
    if eps is None and requires_eps:
        raise TypeError("eps is missing: pass a budget such as eps=4/255")
    eps, values = _validate_amounts("eps", 0.0 if is_unlimited else eps, images)
    codec.threat_model.validate_budgets(values)
    min_eps, max_eps = min(filter(None, values), default=math.inf), max(values, default=0.0)
    samples = Samples(images, None, codec.round_budget(eps), clean_output=arguments.clean_output)
    if options.step_size is not None:
        samples.step_size = _validate_amounts("step_size", options.step_size, images)[0]
    samples.mask = _create_mask(
        options.mask if arguments.mask is None else arguments.mask, images, codec
    )
    targets = options.targets if arguments.targets is None else arguments.targets
    unchecked = {}
    for name, labels in ("labels", arguments.labels), ("targets", targets):
        if labels is not None:
            labels = objective.parse_labels(name, labels, count, options.ignore_index)
            samples.labels = unchecked[name] = labels
    if objective.is_classifier and unchecked and is_one_hot(samples.labels):
        samples.labels = samples.labels.argmax(1)
    if arguments.indices is None:
        samples.sample_index = torch.arange(count, device=images.device)
    else:
        samples.sample_index = parse_class_labels("indices", arguments.indices, count)
    model_kwargs = (
        options.model_kwargs if arguments.model_kwargs is None else arguments.model_kwargs
    )
    samples.model_kwargs = ModelKwargs.create(model_kwargs, count, images.device)
    validate_ranges(codec, images, min_eps, max_eps)
    if is_unlimited:
        samples.eps.fill_(math.inf)
        return ValidatedInputs(samples, unchecked, math.inf, False)
    return ValidatedInputs(samples, unchecked, max_eps, 0 in values)


def _validate_amounts(name: str, value: Any, images: Tensor) -> tuple[Tensor, list[float]]:
    """One float64 for each sample, and the values that occur."""
    amount = validate_amount(name, value, images)
    if isinstance(amount, float):
        return images.new_full(images.shape[:1], amount, dtype=torch.float64), [amount]
    amount = amount.detach().to(torch.float64, copy=True).contiguous()
    host_amount = amount.cpu()
    validate_amount(name, host_amount, host_amount)
    return amount, host_amount.tolist()


def _create_mask(mask: Any, images: Tensor, codec: InputCodec) -> Tensor | None:
    if mask is not None:
        mask = torch.as_tensor(mask)
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise ValueError("mask holds values other than 0 and 1: pass mask > threshold")
        mask = validate_mask(mask.clone() if mask.is_inference() else mask, images)
    scale = codec.options.eps_scale
    if scale is None or scale.all():
        return mask
    is_movable = validate_mask(codec.align_features("eps_scale", scale) > 0, images)
    return is_movable if mask is None else mask & is_movable
