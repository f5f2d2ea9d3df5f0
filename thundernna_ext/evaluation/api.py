"""`evaluate` and `evaluate_union`: a loader in, accuracies out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .driver import Evaluator, create_evaluators
from .report import Evaluation
from .run import run_evaluators
from .samples import SampleResults
from .union import UnionEvaluation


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
    _validate_callback(on_batch, "one SampleResults")
    model_kwargs = options.pop("model_kwargs", None)
    (evaluation,), _ = run_evaluators(
        model,
        [Evaluator(model, budgets, **options)],
        loader,
        model_kwargs=model_kwargs,
        progress=progress,
        distributed=distributed,
        keep_samples=keep_samples,
        on_batch=None if on_batch is None else lambda all_results: on_batch(*all_results),
    )
    return evaluation


def evaluate_union(
    model: Callable[..., Any],
    loader: Any,
    threats: Mapping[str, float | Iterable[float]],
    *,
    progress: bool = True,
    distributed: bool = True,
    keep_samples: bool = False,
    on_batch: Callable[[dict[str, SampleResults]], object] | None = None,
    **options: Any,
) -> UnionEvaluation:
    """Measure a model's accuracy under several threat models, and in each sample's worst case.

    It reads `loader` once. Each norm's evaluation equals that of a separate `evaluate` call.

    Args:
        model, loader, progress, distributed: As for `evaluate`.
        threats: A budget, or several, for each norm: `{"linf": 8 / 255, "l2": 0.5}`.
        keep_samples: Keep `per_sample` in each norm's evaluation, and return `verdicts`.
        on_batch: As for `evaluate`, but called with a dict of `SampleResults` by norm.
        **options: As for `evaluate`, except `norm` and `budgets`. They apply to every norm.
    """
    _validate_callback(on_batch, "one dict of SampleResults")
    model_kwargs = options.pop("model_kwargs", None)
    evaluators = create_evaluators(model, threats, **options)

    def publish(all_results: Sequence[SampleResults]) -> object:
        return on_batch and on_batch(dict(zip(threats, all_results, strict=True)))

    evaluations, worst_counts = run_evaluators(
        model,
        evaluators,
        loader,
        model_kwargs=model_kwargs,
        progress=progress,
        distributed=distributed,
        keep_samples=keep_samples,
        on_batch=None if on_batch is None else publish,
        counts_worst_case=True,
    )
    return UnionEvaluation.create(evaluators, evaluations, worst_counts)


def _validate_callback(on_batch: object, argument: str) -> None:
    if on_batch is not None and not callable(on_batch):
        raise TypeError(f"on_batch must be a function of {argument}, got {on_batch!r}")
