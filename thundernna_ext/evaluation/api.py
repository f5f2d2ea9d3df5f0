"""`evaluate`: a loader in, an `Evaluation` out."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import SpooledTemporaryFile
from typing import Any

import torch

from ..core.model_kwargs import KwargsSource, ModelKwargs
from ..runtime.diagnosis import MaskedGradientWarning, deferred_warnings, warn_caller
from .batches import Batch, pool_batches
from .counts import VerdictCounts
from .diagnostics import describe_masked_samples
from .distributed import enter_distributed_context
from .driver import Evaluator
from .loading import create_shard
from .replicas import synchronize_replicas, validate_same_output
from .report import Evaluation
from .samples import SampleResults, concatenate_results
from .survivors import MEMORY_BYTE_COUNT, SurvivorStore


def evaluate(
    model: Callable[..., Any],
    loader: Any,
    *,
    budgets: float | Iterable[float] | None,
    progress: bool = True,
    distributed: bool = True,
    keep_samples: bool = False,
    on_batch: Callable[[SampleResults], object] | None = None,
    **options: Any,
) -> Evaluation:
    """Measure a model's accuracy under attack at each budget.

    By default the cascade runs, and a sample fooled at one budget counts as fooled at all larger
    ones. With another `method`, that attack runs at each budget independently.

    Args:
        model: The model, as for `attack`.
        loader: A DataLoader, a Dataset or any iterable of batches: `(images, labels)`, a dict of
            them, or images alone, in which case the model's predictions are the labels.
        budgets: The values of `eps`. None finds each sample's smallest perturbation instead.
        progress: Show a progress bar when standard error is a terminal.
        distributed: Under torch.distributed or torchrun, shard the samples across the ranks. All
            ranks must make the call, and all get the totals. False evaluates in this process only.
        keep_samples: Return every sample's results, with its adversarial input, as `per_sample`.
        on_batch: Called with the `SampleResults` of each batch of this rank, in order, once they
            are final. The cascade's are final only after the audit at the end.
        **options: As for `attack`, except that `seed` defaults to 0, and `model_kwargs` may
            name keys of dict batches to pass to the model.
    """
    if on_batch is not None and not callable(on_batch):
        raise TypeError(f"on_batch must be a function of one SampleResults, got {on_batch!r}")
    kwarg_names, constant_kwargs = _split_model_kwargs(options.pop("model_kwargs", None))
    evaluator = Evaluator(model, budgets, **options)
    counts, kept_results, deferred = VerdictCounts(), [], dict[Any, Any]()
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
            return evaluator.is_independent(pool.images, get_model_kwargs(pool), batch_size)

        if common := shard.common_batch:
            validate_same_output(
                lambda: evaluator.attack.logits(common.images, get_model_kwargs(common)), context
            )

        def publish(results: SampleResults) -> None:
            counts.add_results(results)
            if keep_samples:
                kept_results.append(results.copy_to_cpu())
            if on_batch is not None:
                on_batch(results)

        file = stack.enter_context(SpooledTemporaryFile(MEMORY_BYTE_COUNT))
        store = SurvivorStore(evaluator, context, file, get_model_kwargs, on_batch is not None)
        with _show_progress(progress and context.rank == 0, shard.sample_count) as update_progress:
            for batch in pool_batches(shard.batches, can_pool):
                with _defer_warnings(deferred):
                    results = evaluator.evaluate_batch(
                        batch.images, batch.labels, batch.indices, get_model_kwargs(batch)
                    )
                if not keep_samples and on_batch is None:
                    results.adversarial = results.adversarial.new_empty(len(batch), 0)
                if (final := store.hold(batch, results)) is not None:
                    publish(final)
                update_progress(len(batch))
                del batch, results, final  # Frees this pool before the next one is loaded.
            with _defer_warnings(deferred):
                evidence = evaluator.audit_survivors(store, context)
        for results in store.release():
            publish(results)
        rank_counts, rank_results = zip(*context.all_gather((counts, kept_results)), strict=True)
    kept_results = [results for shard_results in rank_results for results in shard_results]
    evaluation = sum(rank_counts[1:], rank_counts[0]).create_evaluation(
        evaluator,
        evaluator.budgets,
        evidence,
        concatenate_results(kept_results) if kept_results else None,
    )
    deferred.pop(MaskedGradientWarning, None)  # It describes one batch; the total replaces it.
    if masked_count := max(evaluation.masked.values()):
        warn_caller(
            describe_masked_samples(masked_count, evaluation.samples, evaluator.options),
            MaskedGradientWarning,
        )
    for message, category in deferred.values():
        warn_caller(message, category)
    return evaluation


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


@contextmanager
def _defer_warnings(deferred: dict[Any, Any]) -> Iterator[None]:
    token = deferred_warnings.set(deferred)
    try:
        yield
    finally:
        deferred_warnings.reset(token)


@contextmanager
def _show_progress(enabled: bool, sample_count: int | None) -> Iterator[Callable[[int], object]]:
    is_interactive = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
    if not (enabled and is_interactive):
        yield lambda _: None
        return
    from tqdm.auto import tqdm  # Imported on demand: it takes longer than a small evaluation.

    with tqdm(total=sample_count, desc="evaluate", unit="sample", leave=False) as progress_bar:
        yield progress_bar.update
