"""Validates the budget and the options of a universal perturbation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

from torch import Tensor

from ..core.objectives.labels import convert_to_tensor, parse_class_labels
from ..core.options import AttackOptions
from ..ops.validation import validate_choice
from .patch import TransformRanges

NORMS = ("linf", "l2", "patch")
# The options of `attack` that have no meaning here, each with its remedy.
_UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(["steps", "max_queries"], "set the amount of work with epochs"),
    **dict.fromkeys(["method", "random_start", "restarts"], "it has one algorithm"),
    **dict.fromkeys(["early_stop", "is_adversarial"], "it gives no verdicts"),
    "eot_samples": "its steps average over passes already",
    "eps_scale": "every feature has the same budget; mask can exclude some",
    "surrogate": "pass the surrogate as the model",
}


@dataclass(frozen=True)
class FitSettings:
    eps: float
    norm: str
    target: Tensor | None  # For one sample, without a batch dimension.
    options: AttackOptions
    transform_ranges: TransformRanges
    anneals_target_loss: bool  # A classifier is steered to its target, with no loss given.

    @classmethod
    def parse(cls, eps: Any, norm: str, targets: Any, arguments: dict[str, Any]) -> Self:
        eps, arguments = parse_budget(eps, norm), dict(arguments)
        names = [each.name for each in fields(TransformRanges) if each.name in arguments]
        if names and norm != "patch":
            raise ValueError(f'{names[0]} requires norm="patch", got {norm!r}')
        ranges = TransformRanges(**{name: arguments.pop(name) for name in names})
        options = parse_options(eps, norm, arguments)
        if not isinstance(options.model_kwargs, Mapping | None):
            raise TypeError(
                "model_kwargs must be a dict of keyword arguments that all samples share, got "
                f"{options.model_kwargs!r:.60}"
            )
        if targets is not None and options.task == "detection":
            targets = options.create_objective(True).prepare_labels("targets", targets, 1)[0]
        target = None if targets is None else convert_to_tensor("targets", targets)
        is_classifier = options.objective_type.is_classifier
        if target is not None and is_classifier:
            if target.numel() != 1:
                raise ValueError(
                    f"targets have shape {tuple(target.shape)}: pass one class for all samples"
                )
            target = parse_class_labels("targets", target.reshape(1), 1)[0]
        anneals = target is not None and is_classifier and arguments.get("loss") is None
        return cls(eps, norm, target, options, ranges, anneals)

    @property
    def is_patch(self) -> bool:
        return self.norm == "patch"

    @property
    def target_class(self) -> int | None:
        is_classifier = self.options.objective_type.is_classifier
        return int(self.target) if self.target is not None and is_classifier else None

    def expand_targets(self, sample_count: int) -> Tensor | None:
        return None if self.target is None else self.target.expand(sample_count, *self.target.shape)


def parse_budget(eps: Any, norm: str) -> float:
    """One number above 0: an int for a patch."""
    validate_choice("norm", norm, NORMS)
    value = eps.item() if getattr(eps, "shape", None) == () else eps
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"eps={eps!r:.60} is invalid: pass one finite number above 0")
    if norm == "patch" and not float(value).is_integer():
        raise ValueError(
            f'eps={float(value):g} is invalid: with norm="patch" it is the side in pixels, so pass '
            "a whole number"
        )
    return int(float(value)) if norm == "patch" else float(value)


def parse_options(eps: float, norm: str, arguments: dict[str, Any]) -> AttackOptions:
    """The options of a one-gradient attack whose threat model contains the perturbation's. For a
    patch that is the L-infinity ball around gray that reaches both bounds."""
    for name, remedy in _UNSUPPORTED_OPTIONS.items():
        if arguments.get(name) is not None:
            raise TypeError(f"fit_universal takes no {name}: {remedy}")
    arguments = {k: v for k, v in arguments.items() if k not in _UNSUPPORTED_OPTIONS}
    options = AttackOptions.parse({**arguments, "method": "fgsm", "steps": 1})
    if options.step_size is not None and not isinstance(options.step_size, Real):
        raise TypeError(f"step_size must be one number, got {options.step_size!r:.60}")
    if norm != "patch":
        options.norm, options.eps = norm, eps
        return options
    low, high = options.bounds
    if not isinstance(low, float) or not math.isfinite(high - low):
        raise ValueError(
            f'norm="patch" requires bounds of two finite numbers, got {options.bounds!r:.60}'
        )
    if options.mask is not None:
        raise ValueError('a universal patch may lie anywhere, so norm="patch" takes no mask')
    options.eps = (high - low) / 2
    return options
