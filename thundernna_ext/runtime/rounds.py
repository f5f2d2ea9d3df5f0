"""Runs one method: every restart and target in turn, each on the samples that have survived."""

from dataclasses import replace

import torch

from ..core.batch import find_indices
from ..core.objectives.classification import rank_other_classes
from ..core.options import AttackOptions
from ..core.state import Samples, Verdict
from ..methods import METHODS
from .context import AttackContext
from .outcome import Outcome
from .scheduler import Scheduler
from .stage import Stage

# A 16-bit gradient gains a few percent less, which decides only close calls. A sample whose margin
# is within this fraction of its progress from zero takes a few more steps on the caller's model.
_CLOSE_CALL_FRACTIONS = {torch.bfloat16: 0.1, torch.float16: 0.02}
_REFINEMENT_STEPS = 4


def run_stage(stage: Stage, samples: Samples) -> Outcome:
    """Samples for which a fast engine overflowed or found no gradient are attacked again on the
    caller's own model, so that only the model itself can make a sample look masked."""
    context, uses_fast_engine = stage.context, stage.uses_fast_engine
    scheduler = Scheduler(stage, samples)
    outcome, labels = scheduler.run(), scheduler.engine_labels
    if uses_fast_engine:
        is_sound = outcome.has_signal > (
            outcome.has_nonfinite_output | outcome.has_nonfinite_gradient
        )
        if not is_sound.all():
            if outcome.verdict is not None:
                outcome.has_nonfinite_gradient &= ~outcome.success
                is_sound |= outcome.success
            if len(index := find_indices(~is_sound & (samples.eps > 0))):
                retry = Scheduler(
                    replace(stage, engine=context.engines.reference), samples.select(index)
                )
                outcome.assign_(index, retry.run())
                labels = (labels if len(index) < len(samples) else {}) | retry.engine_labels
    for name, precision in labels:
        context.engine_names[name] = context.precisions[precision] = None
    return outcome


def refine_close_calls_(
    context: AttackContext, options: AttackOptions, samples: Samples, outcome: Outcome
) -> None:
    engines = context.engines
    if not engines.is_low_precision or context.verifier.objective.ranks_by_loss:
        return
    progress = outcome.best_margin - outcome.initial_margin
    is_close = outcome.best_margin.abs() < _CLOSE_CALL_FRACTIONS[engines.dtype] * progress
    index = find_indices(is_close if outcome.verdict is None else is_close & ~outcome.success)
    if not len(index):
        return
    close = samples.select(index)
    close.start, close.step_size = outcome.adversarial[index], close.eps / 4
    refinement = replace(options, method="cosine_pgd", steps=_REFINEMENT_STEPS, random_start=False)
    refined = Scheduler(Stage(context, refinement, engine=engines.reference), close).run()
    outcome.add_work_(index, refined)
    outcome.take_points_(index, refined, ~refined.has_nonfinite_output)


def verify_outcome_(context: AttackContext, samples: Samples, outcome: Outcome) -> None:
    outcome.verdict = context.verifier.verify(outcome.adversarial, samples)
    outcome.forward_passes = outcome.forward_passes + context.verifier.passes_per_verdict


def run_rounds(context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
    """Runs the method that the call's options name."""
    options, verifier = context.options, context.verifier
    method = METHODS[options.method]
    if verifier.is_randomized and options.early_stop:  # Any unlucky draw would end the search.
        options = replace(options, early_stop=False)
    target_classes = None
    if method.target_count:
        logits = verifier.compute_clean_output(samples)
        target_classes = rank_other_classes(
            logits, samples.labels, method.target_count
        ).T.contiguous()
    round_count = options.restarts * (1 if target_classes is None else len(target_classes))
    is_graded = verifier.objective.is_graded and not options.early_stop
    # One step may overshoot, and a random start never scores the clean point.
    compares_clean_loss = options.objective_type.compares_clean_loss and (
        options.random_start or options.steps == 1
    )

    def run_round(restart: int, index: torch.Tensor | None) -> Outcome:
        part = samples
        if target_classes is not None:
            part = replace(part, target_classes=target_classes[restart % len(target_classes)])
        part = part if index is None else part.select(index)
        stage = Stage(
            context,
            options,
            restart,
            expects_early_success=restart == 0 and method.refines_close_calls,
        )
        outcome = run_stage(stage, part)
        if method.refines_close_calls and options.steps > 2:
            refine_close_calls_(context, options, part, outcome)
        if outcome.verdict is None and (
            has_verdicts or options.early_stop or round_count > 1 or compares_clean_loss
        ):
            verify_outcome_(context, part, outcome)
        return outcome

    best = run_round(0, None)
    for restart in range(1, round_count):
        if not len(index := context.find_rows(~best.success | is_graded)):
            break
        outcome = run_round(restart, index)
        assert best.verdict is not None and outcome.verdict is not None
        best.add_work_(index, outcome)
        best.take_points_(index, outcome, _is_better(outcome.verdict, best.verdict.select(index)))
    if compares_clean_loss:
        assert best.verdict is not None
        clean = Outcome.create_unperturbed(samples, verdict := verifier.verify_clean(samples))
        best.forward_passes += verifier.passes_per_verdict
        rows = torch.arange(len(samples), device=samples.images.device)
        best.take_points_(rows, clean, _is_better(verdict, best.verdict))
    elif best.verdict is not None and (verifier.objective.has_criterion or options.is_adversarial):
        starts_clean = (
            not options.random_start and not method.uses_random_key and not verifier.is_randomized
        )
        _keep_clean_successes_(context, samples, best, starts_clean)
    return best


def _is_better(new: Verdict, old: Verdict) -> torch.Tensor:
    return torch.where(new.success == old.success, new.loss > old.loss, new.success)


def _keep_clean_successes_(
    context: AttackContext, samples: Samples, best: Outcome, starts_clean: bool
) -> None:
    """A sample that was a success to begin with stays one, even if the attack corrected it."""
    is_suspect = ~best.success
    if starts_clean:
        is_suspect &= ~(best.initial_margin < 0)
    if not is_suspect.any():
        return
    index = context.find_rows(is_suspect)
    suspects = samples if len(index) == len(samples) else samples.select(index)
    verdict = context.verifier.verify_clean(suspects)
    best.forward_passes[index] += context.verifier.passes_per_verdict
    if verdict.success.any():
        best.take_points_(
            index,
            Outcome.create_unperturbed(suspects, verdict),
            verdict.success & is_suspect[index],
        )
