"""The options of an attack, validated once."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import torch
from torch import Tensor

from ..ops.validation import validate_amount, validate_bounds, validate_choice
from .objectives import OBJECTIVES, Objective
from .objectives.base import SampleFunction
from .threat_models import THREAT_MODELS, ThreatModel

_NO_SAMPLES = torch.empty(0)


@dataclass(kw_only=True)
class AttackOptions:
    """See docs/api.md. Per-sample options are validated with the images."""

    eps: Any = None
    method: str = "thundernna"
    steps: Any = None
    step_size: Any = None
    random_start: bool | None = None
    restarts: int = 1
    norm: str = "linf"
    loss: Any = None  # A name or a SampleFunction; None selects the task's default.
    targets: Any = None
    mask: Any = None
    bounds: Any = (0, 1)
    eps_scale: Any = None
    mean: Any = None
    std: Any = None
    normalized: bool = False
    task: str = "classification"
    ignore_index: int | None = None
    score_threshold: float | None = None
    nms_threshold: float | None = None
    output: Any = "auto"
    is_adversarial: SampleFunction | None = None
    surrogate: Any = None
    max_queries: int | None = None
    model_kwargs: Any = None
    eot_samples: int | None = None
    early_stop: bool = False
    precision: str = "auto"
    engine: str = "auto"
    tuning_trials: int = 0
    seed: int | None = None
    batch_size: int | None = None

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> Self:
        for name in arguments.keys() - cls.__dataclass_fields__.keys():
            similar = difflib.get_close_matches(name, cls.__dataclass_fields__, 1)
            hint = f"did you mean {similar[0]!r}?" if similar else "docs/api.md lists the options"
            raise TypeError(f"unknown option {name!r}: {hint}")
        options = cls(**arguments)
        options._validate_choices()
        options._resolve_task_options()
        options._validate_numbers()
        options._validate_normalization()
        return options

    @property
    def objective_type(self) -> type[Objective]:
        return OBJECTIVES[self.task]

    @property
    def threat_model_type(self) -> type[ThreatModel]:
        return THREAT_MODELS[self.norm]

    def create_objective(self, targeted: bool, loss: Any = None) -> Objective:
        objective = self.objective_type(loss or self.loss, targeted, self.is_adversarial)
        vars(objective).update({name: getattr(self, name) for name in objective.settings})
        return objective

    def _validate_choices(self) -> None:
        validate_choice("norm", self.norm, THREAT_MODELS)
        validate_choice("task", self.task, OBJECTIVES)
        validate_choice("precision", self.precision, ("auto", "full"))
        if not callable(self.output):
            validate_choice("output", self.output, ("auto", "logits", "probabilities", "labels"))
        if self.is_adversarial is not None and not callable(self.is_adversarial):
            raise TypeError(f"is_adversarial must be a function, got {self.is_adversarial!r:.60}")

    def _resolve_task_options(self) -> None:
        objective = self.objective_type
        self.loss = objective.default_loss if self.loss is None else self.loss
        objective(self.loss, False)  # Validates the loss.
        if self.output == "labels" and not objective.is_classifier:
            raise ValueError(f'output="labels" requires task="classification", got {self.task!r}')
        if self.random_start is None and objective.prefers_random_start:
            self.random_start = True
        if self.early_stop and not objective.has_criterion and self.is_adversarial is None:
            raise ValueError(
                f"early_stop=True requires is_adversarial=, since task={self.task!r} does not "
                "define a success"
            )
        for name in ("score_threshold", "nms_threshold"):
            if (value := getattr(self, name)) is None:
                setattr(self, name, getattr(objective, name, None))
            elif name not in objective.settings:
                raise ValueError(f'{name} requires task="detection", got {self.task!r}')
            elif (
                isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= 1
            ):
                raise ValueError(f"{name}={value!r} is invalid: pass a number above 0, at most 1")
        if self.ignore_index is not None:
            self.ignore_index = validate_integer("ignore_index", self.ignore_index, -(2**63))
            if not objective.is_dense:
                raise ValueError(f'ignore_index requires task="segmentation", got {self.task!r}')

    def _validate_numbers(self) -> None:
        self.restarts = validate_integer("restarts", self.restarts, 1)
        self.tuning_trials = validate_integer("tuning_trials", self.tuning_trials, 0)
        for name, minimum in (
            ("steps", 1),
            ("batch_size", 1),
            ("eot_samples", 1),
            ("max_queries", 1),
            ("seed", -(2**63)),
        ):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, validate_integer(name, value, minimum))
        for name in ("eps", "step_size"):
            if isinstance(getattr(self, name), float | int):
                validate_amount(name, getattr(self, name), _NO_SAMPLES)
        self.bounds = _parse_bounds(self.bounds)
        if self.eps_scale is not None:
            if self.threat_model_type.is_discrete:
                raise ValueError(
                    f"norm={self.norm!r} does not limit how far a value moves, so it takes no "
                    "eps_scale: pass per-feature bounds, or a mask"
                )
            self.eps_scale = _parse_features("eps_scale", self.eps_scale)
            if not (self.eps_scale.isfinite() & (self.eps_scale >= 0)).all():
                raise ValueError("eps_scale must hold finite numbers of at least 0")
        if self.restarts > 1 and self.random_start is False:
            raise ValueError(f"restarts={self.restarts} requires random_start=True, got False")
        if self.tuning_trials and self.engine != "tvm":
            raise ValueError(f'tuning_trials={self.tuning_trials} requires engine="tvm"')

    def _validate_normalization(self) -> None:
        if (self.mean is None) != (self.std is None) or (self.normalized and self.mean is None):
            raise ValueError(
                f"mean={self.mean}, std={self.std}, normalized={self.normalized}: "
                "pass both mean and std"
            )
        if self.mean is None:
            return
        self.mean, self.std = (
            tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())
            for values in (self.mean, self.std)
        )
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise ValueError(f"mean={self.mean}, std={self.std}: both must be finite, std above 0")


def validate_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral) or int(value) < minimum:
        raise ValueError(f"{name}={value!r} is invalid: pass an integer of at least {minimum}")
    return int(value)


def _parse_features(name: str, values: Any) -> Tensor:
    try:
        return torch.as_tensor(values, dtype=torch.float64).detach().to("cpu", copy=True)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must be a number or a tensor, got {values!r:.60}") from None


def _parse_bounds(bounds: Any) -> tuple[Any, Any]:
    """Two floats, or two float64 tensors."""
    is_pair = hasattr(bounds, "__len__") and not isinstance(bounds, str) and len(bounds) == 2
    if not is_pair or all(isinstance(bound, float | int) for bound in bounds):
        return validate_bounds(bounds)
    low, high = (_parse_features("bounds", bound) for bound in bounds)
    if low.numel() == high.numel() == 1:
        return validate_bounds((low.item(), high.item()))
    try:
        low, high = torch.broadcast_tensors(low, high)
    except RuntimeError:
        raise ValueError(
            f"bounds have shapes {tuple(low.shape)} and {tuple(high.shape)}, which do not broadcast"
        ) from None
    if not (low <= high).all():
        raise ValueError("bounds are invalid: pass (low, high) with low <= high for every feature")
    return low, high
