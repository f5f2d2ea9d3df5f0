"""One pass over a loader, in which each of several evaluators gives every sample its verdicts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import Any

import torch

from ..core.model_kwargs import KwargsSource, ModelKwargs
from ..runtime.diagnosis import MaskedGradientWarning, defer_warnings, warn_caller
from .batches import Batch, pool_batches
from .counts import VerdictCounts
from .diagnostics import describe_masked_samples
from .distributed import enter_distributed_context
from .driver import Evaluator, evaluate_threats
from .loading import create_shard
from .progress import open_progress_bar
from .replicas import synchronize_replicas, validate_same_output
from .report import Evaluation
from .samples import SampleResults, concatenate_results, select_worst_case
from .survivors import MEMORY_BYTE_COUNT, StoredSurvivors, SurvivorStore


def run_evaluators(
    model: Any,
    evaluators: Sequence[Evaluator],
    loader: Any,
    *,
    model_kwargs: Any,
    progress: bool,
    distributed: bool,
    keep_samples: bool,
    on_batch: Callable[[Sequence[SampleResults]], object] | None,
    counts_worst_case: bool = False,
) -> tuple[list[Evaluation], VerdictCounts]:
    """Return each evaluator's evaluation, and the counts of each sample's worst case, which are
    empty without `counts_worst_case`. `on_batch` gets one `SampleResults` for each evaluator."""
    kwarg_names, constant_kwargs = _split_model_kwargs(model_kwargs)
    first, deferred = evaluators[0], dict[Any, Any]()
    all_counts, worst_counts = [VerdictCounts() for _ in evaluators], VerdictCounts()
    all_kept: list[list[SampleResults]] = [[] for _ in evaluators]
    with ExitStack() as stack:
        context = stack.enter_context(enter_distributed_context(distributed))
        stack.enter_context(synchronize_replicas(model, context))
        shard = create_shard(loader, context, kwarg_names)
        source = KwargsSource(dict(constant_kwargs), shard.dataset_size)

        def get_model_kwargs(batch: Batch) -> ModelKwargs | None:
            if kwarg_names:
                layout = frozenset((name,) for name in kwarg_names)
                own_source = KwargsSource(batch.model_kwargs, len(batch), layout)
                return ModelKwargs(torch.arange(len(batch)), own_source)
            return ModelKwargs(batch.indices, source) if constant_kwargs else None

        def can_pool(pool: Batch, batch_size: int) -> bool:
            return first.is_independent(pool.images, get_model_kwargs(pool), batch_size)

        if common := shard.common_batch:
            validate_same_output(
                lambda: first.attack.logits(common.images, get_model_kwargs(common)), context
            )

        def publish(all_results: Sequence[SampleResults]) -> None:
            for results, counts, kept in zip(all_results, all_counts, all_kept, strict=True):
                counts.add_results(results)
                if keep_samples:
                    kept.append(results.copy_to_cpu())
            if counts_worst_case:
                worst_counts.add_results(select_worst_case(all_results))
            if on_batch is not None:
                on_batch(all_results)

        def attack_batch(batch: Batch) -> None:
            with defer_warnings(deferred):
                all_results = evaluate_threats(
                    evaluators, batch.images, batch.labels, batch.indices, get_model_kwargs(batch)
                )
            if not keep_samples and on_batch is None:
                for results in all_results:
                    results.adversarial = results.adversarial.new_empty(len(batch), 0)
            if final := store.hold(batch, all_results):
                publish(final)

        file = stack.enter_context(SpooledTemporaryFile(MEMORY_BYTE_COUNT))
        store = SurvivorStore(evaluators, file, get_model_kwargs, on_batch is not None)
        with open_progress_bar(
            progress and context.rank == 0, total=shard.sample_count, desc="evaluate", unit="sample"
        ) as bar:
            for batch in pool_batches(shard.batches, can_pool):
                attack_batch(batch)
                if bar is not None:
                    bar.update(len(batch))
                del batch  # Frees this pool before the next one is loaded.
            with defer_warnings(deferred):
                all_evidence = [
                    evaluator.audit_survivors(StoredSurvivors(store, index, context), context)
                    for index, evaluator in enumerate(evaluators)
                ]
        for all_results in store.release():
            publish(all_results)
        evaluations = [
            sum(context.all_gather(counts), VerdictCounts()).create_evaluation(
                evaluator, evaluator.budgets, evidence, _merge_shards(context.all_gather(kept))
            )
            for evaluator, counts, evidence, kept in zip(
                evaluators, all_counts, all_evidence, all_kept, strict=True
            )
        ]
        worst_counts = sum(context.all_gather(worst_counts), VerdictCounts())
    _issue_warnings(evaluators, evaluations, deferred)
    return evaluations, worst_counts


def _merge_shards(shards: Sequence[Sequence[SampleResults]]) -> SampleResults | None:
    parts = [results for shard in shards for results in shard]
    return concatenate_results(parts) if parts else None


def _issue_warnings(
    evaluators: Sequence[Evaluator], evaluations: Sequence[Evaluation], deferred: dict[Any, Any]
) -> None:
    deferred.pop(MaskedGradientWarning, None)  # It describes one batch; the totals replace it.
    for evaluator, evaluation in zip(evaluators, evaluations, strict=True):
        if masked_count := max(evaluation.masked.values()):
            prefix = f"{evaluator.attack.options.norm}: " if len(evaluators) > 1 else ""
            message = describe_masked_samples(masked_count, evaluation.samples, evaluator.options)
            warn_caller(prefix + message, MaskedGradientWarning)
    for message, category in deferred.values():
        warn_caller(message, category)


def _split_model_kwargs(model_kwargs: Any) -> tuple[Sequence[str], Mapping[str, Any]]:
    """Return the keys to read from each batch, and the arguments that were given as values."""
    if model_kwargs is None or isinstance(model_kwargs, Mapping):
        return (), model_kwargs or {}
    names = [model_kwargs] if isinstance(model_kwargs, str) else model_kwargs
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            "model_kwargs must be the names of keys in each batch, or a dict of keyword "
            f"arguments, got {model_kwargs!r:.60}"
        )
    return list(names), {}
