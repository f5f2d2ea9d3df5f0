"""Labels, predictions and verdicts of a batch before any attack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.boxes import DetectorOutput
from ..core.options import AttackOptions
from ..core.ranges import validate_ranges
from ..core.state import Samples
from ..methods import METHODS
from ..models import ModelSession, ModelSpec
from ..models.detectors import MAX_CLASS_COUNT
from ..runtime.call import open_context
from ..runtime.context import AttackContext
from ..runtime.inputs import BatchArguments, ValidatedInputs
from ..runtime.outcome import Outcome
from ..runtime.pools import load_samples
from ..runtime.strategy import Strategy
from .batches import Batch
from .samples import SampleResults, Verdict


class _NoAttack(Strategy):
    def estimate_passes(self, options: AttackOptions) -> int:
        return 0

    def run(self, context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
        return Outcome.create_unperturbed(samples, context.verifier.verify_clean(samples))


def probe_batch(
    model: ModelSession, options: AttackOptions, images: Tensor, model_kwargs: Any
) -> ModelSpec:
    arguments = BatchArguments(eps=0, model_kwargs=model_kwargs)
    with open_context(model, options, images, arguments, _NoAttack()) as (context, _):
        return context.spec


@contextmanager
def _open_batch(
    model: ModelSession, options: AttackOptions, batch: Batch, budgets: tuple[float, ...]
) -> Iterator[tuple[AttackContext, ValidatedInputs]]:
    arguments = BatchArguments(
        batch.labels, eps=0, indices=batch.indices, model_kwargs=batch.model_kwargs
    )
    with open_context(model, options, batch.images, arguments, _NoAttack()) as (context, inputs):
        if positive_budgets := [eps for eps in budgets if 0 < eps < torch.inf]:
            context.codec.threat_model.validate_budgets(positive_budgets)
            validate_ranges(context.codec, batch.images, positive_budgets[0], positive_budgets[-1])
            # The cascade would raise this only after other norms' attacks.
            needs_decision = context.spec.is_label_only and options.surrogate is None
            if needs_decision and options.method == "cascade":
                METHODS["decision"].validate_options(options)
        yield context, inputs


def validate_budgets(
    model: ModelSession, options: AttackOptions, batch: Batch, budgets: tuple[float, ...]
) -> None:
    """Raise if the norm or its budgets do not suit the batch. A probed model does not run."""
    with _open_batch(model, options, batch, budgets):
        pass


def copy_clean_results(results: SampleResults, budget_count: int) -> SampleResults:
    """Results of `create_clean_results` for another evaluator, which updates them in place."""
    columns: dict[str, Any] = {
        name: value.clone() for name, value in vars(results).items() if isinstance(value, Tensor)
    }
    for name in ("verdicts", "predictions"):
        columns[name] = torch.stack([columns[name][:, 0]] * budget_count, 1)
    return replace(results, **columns, attacks=list(results.attacks))


def create_clean_results(
    model: ModelSession, options: AttackOptions, batch: Batch, budgets: tuple[float, ...]
) -> SampleResults:
    """Validate the batch and verify it unperturbed. Correct samples start as `MASKED`."""
    with _open_batch(model, options, batch, budgets) as (context, inputs):
        verifier, samples = context.verifier, inputs.samples
        output = verifier.compute_clean_output(samples)
        if samples.labels is None:
            samples = replace(samples, labels=verifier.objective.predict(output))
        samples = load_samples(context, samples)
        verdict = verifier.verify(samples.images, samples, output)
    objective, predictions = verifier.objective, verdict.predictions
    labels = objective.get_reported_labels(output, samples.labels)
    confidence = torch.full((len(batch),), torch.nan)
    if objective.is_classifier:
        confidence = output.softmax(1).gather(1, predictions[:, None])[:, 0]
    elif objective.is_dense and predictions.shape != labels.shape:
        predictions = objective.predict_like(output, labels)
    elif not isinstance(predictions, Tensor):
        if not isinstance(labels, Tensor):
            raise ValueError("loader must yield labels for a model that returns several tensors")
        predictions = torch.empty(len(batch), 0)
    predictions, is_success = predictions.cpu(), verdict.success.cpu()
    is_wrong = is_success
    if objective.is_classifier and objective.criterion is not None:
        is_wrong = predictions != labels.cpu()  # Whatever counts as a success of the attack.
    verdicts = torch.where(is_success, int(Verdict.FOOLED), int(Verdict.MASKED))
    verdicts.masked_fill_(is_wrong, int(Verdict.WRONG))
    notes: tuple[str, ...] = ()
    if verifier.is_randomized:
        notes = (
            "The model gives different outputs for the same input, so each verdict is the "
            f"majority of at least {verifier.passes_per_verdict} fresh passes.",
        )
    if isinstance(output, DetectorOutput) and output.logits.shape[2] == MAX_CLASS_COUNT:
        notes += (
            "The model shows only its detections, so the attack could not lower suppressed "
            "candidates, and AP may be too high. Pass the detector itself, or its candidates.",
        )
    results = SampleResults(
        indices=batch.indices,
        labels=labels.cpu(),
        clean_predictions=predictions,
        confidence=confidence.cpu(),
        verdicts=torch.stack([verdicts] * len(budgets), 1),
        predictions=torch.stack([predictions] * len(budgets), 1),
        attacks=[None] * len(batch),
        adversarial=batch.images.detach().clone(),
        distance=torch.where(is_wrong | is_success, 0.0, torch.inf).double(),
        gradient_passes=torch.zeros_like(verdicts),
        forward_passes=model.report_passes(torch.zeros_like(verdicts)),
        task=options.task,
        class_count=output.shape[1] if objective.is_classifier or objective.is_dense else 0,
        notes=notes,
        is_independent=context.spec.is_independent,
    )
    batch.clean_output = output if objective.is_classifier or options.task == "detection" else None
    return results
