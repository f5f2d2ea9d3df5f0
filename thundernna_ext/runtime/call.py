"""One call, from the caller's arguments to an outcome, pool by pool in flat memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.batch import concatenate, move_to_device
from ..core.codec import InputCodec, validate_images
from ..core.errors import logger
from ..core.model_kwargs import ModelKwargs
from ..core.options import AttackOptions
from ..core.state import Samples
from ..engines.selection import EngineSelector
from ..models import ModelAdapter, ModelSession
from ..ops.broadcast import copy_where_
from .context import AttackContext
from .cuda_graphs import GraphSession
from .diagnosis import Diagnosis, warn_caller
from .inputs import BatchArguments, ValidatedInputs, validate_inputs
from .kernel_check import check_kernels
from .outcome import Outcome
from .probing import MAX_SAMPLE_COUNT, is_brief, probe_spec, reuse_spec, validate_output_item
from .single_method import verify_outcome_
from .strategies import Strategy, get_strategy
from .verification import Verifier

DEFAULT_EOT_SAMPLES = 20
# When samples finish at different times, this many input elements wait behind the slots.
_POOL_ELEMENT_COUNT = {"cpu": 2**23, "cuda": 2**28}


@dataclass
class CallResult:
    adversarial: Tensor  # With the layout and the device of the caller's images.
    context: AttackContext
    # The rest is set only with verdicts. `outcome.adversarial` is empty.
    outcome: Outcome | None = None
    distance: Tensor | None = None
    masked: Tensor | None = None


@contextmanager
def open_context(
    model: Any,
    options: AttackOptions,
    images: Tensor,
    arguments: BatchArguments,
    strategy: Strategy,
    has_verdicts: bool = True,
    is_training: bool = False,
    requires_probe: bool = True,
) -> Iterator[tuple[AttackContext, ValidatedInputs]]:
    """Validates the call, tests the model and selects an engine. Inside, it is in eval mode."""
    validate_images(images, options)
    adapter = ModelAdapter(model, images, options.output, options.objective_type.output_kind)
    targeted = arguments.targets is not None or options.targets is not None
    strategy.validate_call(options, targeted)
    objective = options.objective_type(options.loss, targeted, options.is_adversarial)
    with adapter.open_scope(is_training, compiles=options.engine == "compile"):
        if adapter.device.type == "cuda":
            methods, run = (
                strategy.get_method_names(options),
                partial(_run_smoke_test, options.norm),
            )
            check_kernels(adapter.device, options.norm, methods, run)
        codec = InputCodec(images, options, adapter.device)
        inputs = validate_inputs(images, arguments, codec, objective, strategy.requires_eps)
        samples = inputs.samples
        pass_count = len(images) * strategy.estimate_passes(options) if inputs.max_eps else 0
        entry, adapts = None, strategy.adapts_to_defenses
        if len(images) and requires_probe:
            probe_spec(
                adapter, codec, samples, MAX_SAMPLE_COUNT if adapts else pass_count // 20, adapts
            )
        elif len(images) and not is_brief(adapter, codec, samples, pass_count):
            entry = reuse_spec(adapter, codec, samples)
        engines = EngineSelector(adapter, codec, samples)
        if pass_count and options.engine != "eager" and adapter.spec.output is not None:
            if strategy.requires_autograd:
                engines.report_fallback(
                    options.engine, engines.precision, "second derivatives need eager autograd"
                )
            else:
                engines.select_engine(entry, pass_count, has_verdicts, is_training)
        verifier = Verifier(engines, objective, inputs.unchecked_labels)
        verifier.is_randomized = adapter.spec.is_randomized and not is_training
        seed = options.seed
        if seed is None:
            seed = int(torch.randint(2**62, ())) if strategy.is_random(options) else 0
        eot_samples = options.eot_samples or (DEFAULT_EOT_SAMPLES if verifier.is_randomized else 1)
        context = AttackContext(
            options, codec, engines, verifier, GraphSession(engines), seed, eot_samples
        )
        try:
            yield context, inputs
        finally:
            context.graphs.close()
        engines.update_cache()
    for message in engines.warnings[:1]:
        warn_caller(message)


def load_samples(context: AttackContext, samples: Samples) -> Samples:
    """Moves a pool to the model's device, and fills in missing labels. The layout is always the
    same, so that the caller's does not change the result."""
    device, images, labels = context.codec.device, samples.images, samples.labels
    is_on_device = isinstance(labels, Tensor) and labels.device == images.device == device
    if not is_on_device or samples.sample_index is None or samples.sample_index.device != device:
        samples = move_to_device(samples, device)
    if images.is_inference() or not images.is_contiguous():
        samples = replace(
            samples, images=samples.images.clone(memory_format=torch.contiguous_format)
        )
    if labels is None:
        verifier = context.verifier
        samples = replace(
            samples, labels=verifier.objective.predict(verifier.compute_clean_output(samples))
        )
    return samples


def run_attack(
    model: Any,
    options: AttackOptions,
    images: Tensor,
    arguments: BatchArguments,
    has_verdicts: bool,
    is_training: bool = False,
    strategy: Strategy | None = None,
) -> CallResult:
    """`model` is the caller's, or the session of an evaluation."""
    strategy = strategy or get_strategy(options)
    # Early stopping and restarts rest on verdicts too.
    is_verified = has_verdicts or strategy.has_survivor_stages(options)
    for requires_probe in (is_verified, True):
        flags = is_verified, is_training, requires_probe
        with open_context(model, options, images, arguments, strategy, *flags) as (context, inputs):
            # A call that skipped the probe needs it if its first pass fails.
            has_probe = requires_probe or context.spec.output
            try:
                result, diagnosis = _attack_pools(context, strategy, images, inputs, has_verdicts)
            except (RuntimeError, IndexError, AssertionError, MemoryError) as error:
                if has_probe or context.spec.output:
                    raise
                logger.info("The model's first pass failed; probing it: %s", error)
            else:
                break
    if result.outcome is not None and not isinstance(model, ModelSession):
        session = context.engines.adapter.session
        result.outcome.forward_passes = session.report_passes(result.outcome.forward_passes)
    diagnosis.warn()
    return result


def _attack_pools(
    context: AttackContext,
    strategy: Strategy,
    images: Tensor,
    inputs: ValidatedInputs,
    has_verdicts: bool,
) -> tuple[CallResult, Diagnosis]:
    count, pool_size = len(images), _get_pool_size(context, strategy)
    result, parts, diagnosis = CallResult(images, context), [], Diagnosis()
    for start in range(0, count, pool_size):
        rows = slice(start, start + pool_size)
        samples = load_samples(
            context, inputs.samples if count <= pool_size else inputs.samples.select(rows)
        )
        outcome = _attack_pool(context, strategy, samples, inputs, has_verdicts)
        masked = diagnosis.update(context, samples, outcome)
        if start == 0:
            is_final = count <= pool_size and samples.images is inputs.samples.images
            result.adversarial = outcome.adversarial if is_final else torch.empty_like(images)
        if result.adversarial is not outcome.adversarial:
            result.adversarial[rows] = outcome.adversarial
        if has_verdicts:
            distance = context.codec.compute_distance(outcome.adversarial, samples.images)
            outcome.adversarial = distance[:0]
            parts.append((outcome, distance, masked))
    if not count:
        result.adversarial = inputs.samples.images.clone()
    elif has_verdicts:
        merged = concatenate(parts)
        is_on_device = context.codec.device == images.device
        result.outcome, result.distance, result.masked = (
            merged if is_on_device else move_to_device(merged, images.device)
        )
    return result, diagnosis


def compute_clean_output(
    model: Any, options: AttackOptions, images: Tensor, model_kwargs: Any, labels: Any = None
) -> Any:
    """The output of the caller's own model, in one pass and chunk by chunk."""
    validate_images(images, options)
    objective = options.objective_type(options.loss, False)
    adapter = ModelAdapter(model, images, options.output, objective.output_kind)
    with adapter.open_scope():
        codec, samples = (
            InputCodec(images, options, adapter.device),
            Samples(images.detach(), None, images),
        )
        model_kwargs = options.model_kwargs if model_kwargs is None else model_kwargs
        samples.model_kwargs = ModelKwargs.create(model_kwargs, len(images), images.device)
        samples.sample_index = torch.arange(len(images), device=adapter.device)
        if len(images):
            is_shared = isinstance(model, ModelSession)  # Later attacks use this spec.
            probe_spec(adapter, codec, samples, MAX_SAMPLE_COUNT * is_shared, is_shared)
        engines = EngineSelector(adapter, codec, samples)
        output = Verifier(engines, objective, {}).compute_clean_output(samples)
        if labels is not None:
            labels = objective.prepare_labels("labels", labels, len(images))
            validate_output_item(adapter, codec, samples, labels, engines.chunk_size)
    return output if adapter.device == images.device else move_to_device(output, images.device)


def _run_smoke_test(norm: str, model: Callable[..., Any], images: Tensor, method: str) -> Tensor:
    eps = AttackOptions(norm=norm).threat_model_type.smoke_test_eps
    settings = {"steps": 4, "seed": 0, "engine": "eager", "output": "logits"}
    options = AttackOptions.parse({"eps": eps, "norm": norm, "method": method, **settings})
    options = get_strategy(options).resolve_options(options)
    return run_attack(model, options, images, BatchArguments(), False, is_training=True).adversarial


def _get_pool_size(context: AttackContext, strategy: Strategy) -> int:
    engines = context.engines
    if not engines.is_splittable or not strategy.has_survivor_stages(context.options):
        return engines.chunk_size
    element_count = _POOL_ELEMENT_COUNT["cpu" if context.codec.device.type == "cpu" else "cuda"]
    return max(engines.chunk_size, element_count // max(context.codec.sample_shape.numel(), 1))


def _attack_pool(
    context: AttackContext,
    strategy: Strategy,
    samples: Samples,
    inputs: ValidatedInputs,
    has_verdicts: bool,
) -> Outcome:
    if inputs.max_eps == 0:
        outcome = Outcome.create_unperturbed(samples, context.verifier.verify_clean(samples))
        outcome.has_signal.fill_(True)
        return outcome
    outcome = strategy.run(context, samples, has_verdicts)
    if (
        has_verdicts
        and not context.engines.is_splittable
        and strategy.has_survivor_stages(context.options)
    ):
        verify_outcome_(context, samples, outcome)  # Points from different runs now share a batch.
    if inputs.has_zero_eps:  # A value may lie a rounding error outside the bounds.
        copy_where_(outcome.adversarial, samples.images, samples.eps == 0)
        outcome.has_signal |= samples.eps == 0
    return outcome
