"""One call, from the caller's arguments to an outcome."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.batch import move_to_device
from ..core.codec import InputCodec, validate_images
from ..core.errors import logger
from ..core.model_kwargs import ModelKwargs
from ..core.options import AttackOptions
from ..core.state import Samples
from ..engines.cache import ModelCacheEntry
from ..engines.selection import EngineSelector
from ..models import ModelAdapter, ModelSession
from .context import AttackContext, select_eot_samples
from .cuda_graphs import GraphSession
from .diagnosis import warn_caller
from .inputs import BatchArguments, ValidatedInputs, validate_inputs
from .kernel_check import check_kernels
from .min_perturbation import MinPerturbationStrategy
from .pools import CallResult, PoolRunner
from .probing import MAX_SAMPLE_COUNT, is_brief, probe_spec, reuse_spec, validate_output_item
from .queries import MIN_FAST_ENGINE_BUDGET, QueryBudget, limit_session
from .strategies import Strategy, get_strategy
from .surrogate import open_surrogate
from .verification import Verifier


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
    objective = options.create_objective(targeted)
    if options.surrogate is not None and not strategy.accepts_surrogate:
        raise ValueError(
            f"method={options.method!r} follows no substitute gradient: leave out surrogate, or "
            'use method="cascade" or a gradient method'
        )
    limit_session(adapter.session, options.max_queries, len(images))
    with (
        adapter.open_scope(is_training, compiles=options.engine == "compile"),
        ExitStack() as stack,
    ):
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
        select_engine = partial(_select_engine, strategy, pass_count, has_verdicts, is_training)
        if options.surrogate is None or adapts:
            select_engine(engines, entry)
        verifier = Verifier(engines, objective, inputs.unchecked_labels)
        verifier.is_randomized = adapter.spec.is_randomized and not is_training
        seed = options.seed
        if seed is None:
            seed = int(torch.randint(2**62, ())) if strategy.is_random(options) else 0
        eot_samples = select_eot_samples(options, verifier.is_randomized)
        context = AttackContext(
            options, codec, engines, verifier, GraphSession(engines), seed, eot_samples
        )
        stack.callback(context.graphs.close)
        if options.max_queries is not None and len(images):
            samples.row = torch.arange(len(images), device=images.device)
            costs = verifier.passes_per_verdict, eot_samples
            verifier.queries = QueryBudget(engines, arguments.spent_passes, *costs)
            adapter.session.min_query_count = verifier.queries.min_count
        if options.surrogate is not None and len(images):
            context.surrogate = open_surrogate(context, stack, is_training)
            select_engine(context.surrogate.engines, None)
        yield context, inputs
        engines.update_cache()
    for message in engines.warnings[:1]:
        warn_caller(message)


def _select_engine(
    strategy: Strategy,
    pass_count: int,
    has_verdicts: bool,
    is_training: bool,
    engines: EngineSelector,
    entry: ModelCacheEntry | None,
) -> None:
    options = engines.options
    if not pass_count or options.engine == "eager" or engines.adapter.spec.output is None:
        return
    if strategy.requires_autograd:
        reason = "second derivatives need eager autograd"
    elif options.max_queries is not None and options.max_queries < MIN_FAST_ENGINE_BUDGET:
        reason = f"max_queries={options.max_queries} cannot pay for comparing it with the model"
    else:
        return engines.select_engine(entry, pass_count, has_verdicts, is_training)
    return engines.report_fallback(options.engine, engines.precision, reason)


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
    is_verified |= options.max_queries is not None or options.surrogate is not None
    is_audited = strategy.is_audited and not isinstance(model, ModelSession)  # Its owner audits.
    for requires_probe in (is_verified, True):
        flags = is_verified, is_training, requires_probe
        with open_context(model, options, images, arguments, strategy, *flags) as (context, inputs):
            # A call that skipped the probe needs it if its first pass fails.
            has_probe = requires_probe or context.spec.output
            try:
                runner = PoolRunner(context, strategy, images, inputs)
                result = runner.run(has_verdicts, is_audited)
            except (RuntimeError, IndexError, AssertionError, MemoryError) as error:
                if has_probe or context.spec.output:
                    raise
                logger.info("The model's first pass failed; probing it: %s", error)
            else:
                break
    if result.outcome is not None:
        result.outcome.forward_passes = report_passes(context, result.outcome.forward_passes)
    runner.diagnosis.warn()
    return result


def report_passes(context: AttackContext, counts: Tensor) -> Tensor:
    """Each sample's passes in this call, with a share of those that served them all."""
    if (queries := context.verifier.queries) is not None:
        counts = torch.from_numpy(queries.spent).to(counts)
    return context.engines.adapter.session.report_passes(counts)


def compute_clean_output(
    model: Any, options: AttackOptions, images: Tensor, model_kwargs: Any, labels: Any = None
) -> Any:
    """The output of the caller's own model, in one pass and chunk by chunk."""
    validate_images(images, options)
    objective = options.create_objective(False)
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
    settings = {"norm": norm, "method": method, "seed": 0, "engine": "eager", "output": "logits"}
    if method == "decision":  # Only its nearest success depends on all of its queries.
        options = AttackOptions.parse({"steps": 20, **settings})
        strategy: Strategy = MinPerturbationStrategy()
    else:
        eps = AttackOptions(norm=norm).threat_model_type.smoke_test_eps
        options = AttackOptions.parse({"eps": eps, "steps": 4, **settings})
        strategy = get_strategy(options)
    arguments = strategy.resolve_options(options), images, BatchArguments()
    return run_attack(model, *arguments, False, is_training=True, strategy=strategy).adversarial
