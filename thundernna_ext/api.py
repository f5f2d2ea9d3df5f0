"""`attack`, `Attack` and its per-sample `Result`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from .core.objectives.classification import get_classes
from .core.objectives.labels import parse_class_labels, validate_class_labels
from .core.options import AttackOptions
from .runtime.audit import Audit
from .runtime.call import compute_clean_output, run_attack
from .runtime.image_lists import ImageGroup, group_by_size, is_image_list, restore_order
from .runtime.inputs import BatchArguments
from .runtime.pools import CallResult
from .runtime.strategies import get_strategy


@dataclass(frozen=True)
class Result:
    """One row for each sample, on the device of the images."""

    adversarial: Any  # A tensor, or a list if the images are one.
    success: Tensor  # According to the caller's own model on `adversarial`.
    predictions: Any
    distance: Tensor  # In the attack's norm and the units of eps; float64.
    gradient_passes: Tensor  # Gradients and Hessian-vector products that moved the sample.
    forward_passes: Tensor
    masked: Tensor  # No attack could move it, so a failure is no sign of robustness.
    engine: str
    precision: str
    attacks: tuple[str | None, ...] = ()  # The attack that succeeded, if any did.
    notes: tuple[str, ...] = ()  # Defenses that were found, and what was done about them.
    audit: Audit | None = None  # Of the cascade.

    @classmethod
    def from_call(cls, call: CallResult) -> "Result":
        context, outcome = call.context, call.outcome
        engine = ", ".join(context.engine_names) or context.engines.engine.name
        precision = ", ".join(context.precisions) or context.engines.precision
        if (
            outcome is None
            or outcome.verdict is None
            or call.distance is None
            or call.masked is None
        ):
            dtypes = torch.bool, torch.int64, torch.float64, torch.int64, torch.int64, torch.bool
            empty = [call.adversarial.new_empty(0, dtype=dtype) for dtype in dtypes]
            return cls(call.adversarial, *empty, engine, precision)  # type: ignore[arg-type,call-arg]
        if outcome.attack_index is None:
            method = context.options.method
            attacks = tuple(method if success else None for success in outcome.success.tolist())
        else:
            names = [*context.attack_names, None]
            attacks = tuple(names[index] for index in outcome.attack_index.tolist())
        return cls(
            adversarial=call.adversarial,
            success=outcome.success,
            predictions=outcome.verdict.predictions,
            distance=call.distance,
            gradient_passes=outcome.gradient_passes,
            forward_passes=outcome.forward_passes,
            masked=call.masked,
            engine=engine,
            precision=precision,
            attacks=attacks,
            notes=tuple(context.notes),
            audit=call.audit,
        )


class Attack:
    """An attack on one model, with the options of `attack` validated once."""

    def __init__(self, model: Any, **options: Any) -> None:
        parsed = AttackOptions.parse(options)
        self.model, self.options = model, get_strategy(parsed).resolve_options(parsed)

    def __call__(
        self,
        images: Any,
        labels: Any = None,
        *,
        eps: Any = None,
        targets: Any = None,
        mask: Any = None,
        indices: Any = None,
        model_kwargs: Any = None,
    ) -> Any:
        """The adversarial images alone, which saves the forward pass that verifies them."""
        arguments = BatchArguments(labels, eps, targets, mask, indices, model_kwargs)
        if not is_image_list(images, self.options):
            return run_attack(self.model, self.options, images, arguments, False).adversarial
        groups = group_by_size(self.model, images, self.options, arguments)
        calls = (run_attack(g.session, self.options, g.images, g.arguments, False) for g in groups)
        return restore_order(groups, (call.adversarial for call in calls))

    def run(
        self,
        images: Any,
        labels: Any = None,
        *,
        eps: Any = None,
        targets: Any = None,
        mask: Any = None,
        indices: Any = None,
        model_kwargs: Any = None,
    ) -> Result:
        """Attacks a batch and verifies it. `indices` are the samples' indices in their data set,
        on which random numbers depend; the other keywords replace the options of the same name."""
        arguments = BatchArguments(labels, eps, targets, mask, indices, model_kwargs)
        if not is_image_list(images, self.options):
            return self._run_batch(self.model, images, arguments)
        groups = group_by_size(self.model, images, self.options, arguments)
        return _merge_results(
            groups, [self._run_batch(g.session, g.images, g.arguments) for g in groups]
        )

    def _run_batch(self, model: Any, images: Tensor, arguments: BatchArguments) -> Result:
        call = run_attack(model, self.options, images, arguments, True)
        result, objective = Result.from_call(call), call.context.verifier.objective
        return replace(result, predictions=objective.export_predictions(result.predictions))

    def logits(self, images: Tensor, model_kwargs: Any = None, *, labels: Any = None) -> Any:
        """The model's [N, C] logits, or the task's output, computed as verdicts are. It raises if
        they are not finite, or if `labels` fit only another item of the model's output."""
        return compute_clean_output(self.model, self.options, images, model_kwargs, labels)

    @staticmethod
    def labels(labels: Any, logits: Tensor) -> Tensor:
        """Labels in any accepted form as int64 class numbers, checked against these logits."""
        parsed = parse_class_labels("labels", labels, len(logits))
        validate_class_labels("labels", parsed, logits.shape[1])
        return get_classes(parsed).to(logits.device)


def _merge_results(groups: list[ImageGroup], parts: list[Result]) -> Result:
    columns = {name: [getattr(each, name) for each in parts] for name in vars(parts[0])}
    fields: dict[str, Any] = {
        "engine": ", ".join(dict.fromkeys(columns.pop("engine"))),
        "precision": ", ".join(dict.fromkeys(columns.pop("precision"))),
        "notes": tuple(dict.fromkeys(chain(*columns.pop("notes")))),
        "attacks": tuple(restore_order(groups, columns.pop("attacks"))),
        "audit": columns.pop("audit")[0],
    }
    for name, values in columns.items():
        rows = restore_order(groups, values)
        fields[name] = rows if name in ("adversarial", "predictions") else torch.stack(rows)
    return Result(**fields)


def attack(
    model: Callable[..., Any], images: Any, labels: Any = None, *, eps: Any, **options: Any
) -> Any:
    """Returns adversarial images no further than `eps` from `images`, by default after one
    Thundernna step. The model is attacked in eval mode and left as it was.

    Args:
        model: a module or function from [N, ...] to logits [N, C].
        images: [N, ...], floating-point in `bounds`, or uint8 read as value/255. For a
            detector, also a list of [C, H, W] images of any sizes, which gives a list.
        labels: [N] class numbers, or one-hot or soft rows. None: the model's own predictions.
        eps: the budget in the units of `bounds`; a number, or one for each sample.
        **options: method, steps, norm, loss, targets, task and others; see docs/api.md.

    Returns:
        A tensor with the shape, dtype, device and layout of `images`, without a graph.
    """
    return Attack(model, eps=eps, **options)(images, labels)
