"""Adversarial training in one line."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .api import Attack
from .core.batch import move_to_device
from .core.objectives.segmentation import resize_logits
from .core.options import AttackOptions
from .detector_loss import DetectorBatch, skip_next_buffer_broadcast
from .models import ModelAdapter
from .ops.validation import validate_amount, validate_choice
from .runtime.call import run_attack
from .runtime.context import AttackContext
from .runtime.inputs import BatchArguments
from .runtime.trades import TradesStrategy

_TRADES_STEPS = 10


@dataclass
class _TrainingBatch:
    """On the model's device, and normalized as the model expects."""

    adapter: ModelAdapter
    adversarial: Tensor
    clean: Tensor | None  # Only for TRADES.
    labels: Any
    model_kwargs: dict[str, Any]
    compute_loss: Callable[[Any, Any], Tensor]


def adversarial_loss(
    model: Callable[..., Any],
    images: Any,
    labels: Any,
    *,
    eps: Any,
    recipe: str = "madry",
    beta: float = 6.0,
    criterion: Callable[[Any, Any], Tensor] | None = None,
    return_outputs: bool = False,
    **options: Any,
) -> Any:
    """The training loss of `model` under attack: call `.backward()` on it.

    The attack runs in eval mode on the current weights, and changes neither their gradients nor
    batch-norm statistics. The loss then comes from `model` as given: in its own mode, wrappers and
    autocast.

    Args:
        recipe: "madry" is the mean cross-entropy on adversarial images, by default from one step
            of 1.25 eps after a random start (Wong, Rice and Kolter, 2020). "trades" is the clean
            cross-entropy plus `beta` times KL(clean || adversarial), which the attack maximizes,
            by default with 10 steps (Zhang et al., 2019).
        criterion: Replaces the task's training loss: a function of (logits, labels), such as
            `nn.CrossEntropyLoss(label_smoothing=0.1)`. The attack keeps its own `loss`.
        return_outputs: Return `(loss, outputs)`, with the model's own output for the adversarial
            images, as `compute_loss` of a transformers `Trainer` must.
        **options: As for `attack`.
    """
    # Under torch.compile only the final passes are traced. Otherwise the compiler is not imported.
    is_compiling = torch.compiler.is_compiling()
    create_batch = torch.compiler.disable(_create_batch) if is_compiling else _create_batch
    batch = create_batch(model, images, labels, eps, recipe, beta, criterion, options)
    if isinstance(batch, DetectorBatch):
        loss, outputs = batch.compute_loss(criterion)
    elif batch.clean is None:
        logits, outputs = batch.adapter.read_training_output(batch.adversarial, batch.model_kwargs)
        loss = batch.compute_loss(logits, batch.labels)
    else:
        clean_logits = batch.adapter.read_training_output(batch.clean, batch.model_kwargs)[0]
        skip_next_buffer_broadcast(model)
        logits, outputs = batch.adapter.read_training_output(batch.adversarial, batch.model_kwargs)
        divergence = _compute_divergence(clean_logits, logits)
        loss = batch.compute_loss(clean_logits, batch.labels) + beta * divergence
    return (loss, outputs) if return_outputs else loss


def _compute_divergence(clean_logits: Tensor, logits: Tensor) -> Tensor:
    """The mean KL(clean || adversarial). The clamp keeps a logit of -inf from giving NaN."""
    clean, adversarial = (each.log_softmax(1).clamp_min(-1e30) for each in (clean_logits, logits))
    return functional.kl_div(adversarial, clean, reduction="batchmean", log_target=True)


def _parse_options(
    model: Any, eps: Any, recipe: str, beta: float, criterion: Any, arguments: dict[str, Any]
) -> AttackOptions:
    if isinstance(model, list | tuple):
        raise TypeError(
            "adversarial_loss trains one model, got a list: wrap the ensemble in one nn.Module"
        )
    validate_choice("recipe", recipe, ("madry", "trades"))
    if criterion is not None and (not callable(criterion) or isinstance(criterion, type)):
        raise TypeError(
            "criterion must be a function of (logits, labels), such as nn.CrossEntropyLoss(), got "
            f"{criterion!r:.60}"
        )
    if recipe == "trades":
        _validate_trades_arguments(beta, arguments)
        arguments = {"steps": _TRADES_STEPS, "random_start": True, **arguments}
    options = Attack(model, eps=eps, **arguments).options
    objective = options.objective_type
    if recipe == "trades" and not objective.is_classifier:
        raise ValueError(f'recipe="trades" requires task="classification", got {options.task!r}')
    if criterion is objective.compute_training_loss is None and options.task != "detection":
        raise ValueError(
            f"adversarial_loss has no training loss for task={options.task!r}: pass criterion=, a "
            "function of (output, labels) that returns one number"
        )
    return options


def _create_batch(
    model: Callable[..., Any],
    images: Any,
    labels: Any,
    eps: Any,
    recipe: str,
    beta: float,
    criterion: Callable[[Any, Any], Tensor] | None,
    arguments: dict[str, Any],
) -> _TrainingBatch | DetectorBatch:
    options = _parse_options(model, eps, recipe, beta, criterion, arguments)
    if labels is None or not len(images):
        raise ValueError("adversarial_loss requires at least one image, and labels to train toward")
    is_one_step = options.method in ("thundernna", "fgsm") and options.steps == 1
    is_fast_recipe = is_one_step and arguments.get("random_start") is not False

    def perturb(
        model: Any, images: Tensor, batch_arguments: BatchArguments
    ) -> tuple[AttackContext, Tensor]:
        own = replace(options, random_start=True) if is_fast_recipe else options
        if is_fast_recipe and own.step_size is None and not own.threat_model_type.is_discrete:
            own_eps = eps if batch_arguments.eps is None else batch_arguments.eps
            own.step_size = 1.25 * validate_amount("eps", own_eps, images)
        strategy = TradesStrategy(own) if recipe == "trades" else None
        call = run_attack(model, own, images, batch_arguments, False, True, strategy)
        return call.context, _convert_to_model_input(call.context, call.adversarial)

    if options.task == "detection":
        return DetectorBatch.create(model, list(images), labels, options, perturb)
    context, adversarial = perturb(model, images, BatchArguments(labels))
    adapter, objective = context.engines.adapter, context.verifier.objective
    # A criterion has an ignore_index of its own, so it gets the caller's values.
    ignore_index = options.ignore_index if criterion is None else None
    labels = objective.parse_labels("labels", labels, len(images), ignore_index)
    compute_loss = options.objective_type.compute_training_loss
    if criterion is not None:
        compute_loss = partial(_apply_criterion, criterion, objective.is_dense)
    assert compute_loss is not None
    return _TrainingBatch(
        adapter,
        adversarial,
        _convert_to_model_input(context, images).clone() if recipe == "trades" else None,
        move_to_device(labels, context.codec.device),
        move_to_device(dict(options.model_kwargs or {}), adapter.device),
        compute_loss,
    )


def _apply_criterion(criterion: Any, is_dense: bool, output: Any, labels: Any) -> Tensor:
    return criterion(resize_logits(output, labels) if is_dense else output, labels)


def _validate_trades_arguments(beta: float, arguments: dict[str, Any]) -> None:
    if not isinstance(beta, int | float) or not 0 <= beta < torch.inf:
        raise ValueError(f"beta must be a finite number of at least 0, got {beta!r}")
    for name in ("loss", "targets", "is_adversarial", "early_stop"):
        if arguments.get(name) is not None and arguments[name] is not False:
            raise ValueError(f'recipe="trades" maximizes the KL divergence, so it takes no {name}')
    if arguments.get("random_start") is False:
        raise ValueError(
            'recipe="trades" requires random_start=True: the KL divergence has no gradient at '
            "the clean input"
        )


def _convert_to_model_input(context: AttackContext, images: Tensor) -> Tensor:
    adapter = context.engines.adapter
    x = context.codec.stored_to_model_input(images.detach().to(adapter.device)).to(adapter.dtype)
    # This saves oneDNN a reordering at every layer. DDP would object to the gradients' strides.
    if adapter.inventory.is_stock and x.dim() == 4 and x.is_cpu:
        return x.to(memory_format=torch.channels_last)
    return x
