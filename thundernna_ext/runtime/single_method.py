"""Runs one method: every restart and target in turn, each on the samples that have survived."""

from dataclasses import replace

import torch

from ..core.objectives.classification import rank_other_classes
from ..core.options import AttackOptions
from ..core.state import Samples, Verification
from ..methods import METHODS
from .context import AttackContext
from .outcome import Outcome
from .stage import Stage
from .strategy import Strategy


class MethodStrategy(Strategy):
    adapts_to_defenses = False

    def __init__(self, name: str) -> None:
        self.method = METHODS[name]
        self.requires_autograd = self.method.requires_autograd
        self.accepts_surrogate = self.method.gradient_passes_per_step > 0

    def resolve_options(self, options: AttackOptions) -> AttackOptions:
        method = self.method
        options.steps = options.steps or method.default_steps
        if options.random_start is None:
            options.random_start = method.default_random_start or options.restarts > 1
        if method.target_count and not options.objective_type.is_classifier:
            raise ValueError(
                f'method={options.method!r} requires task="classification", got {options.task!r}'
            )
        method.validate_options(options)
        return options

    def validate_call(self, options: AttackOptions, targeted: bool) -> None:
        if targeted and self.method.target_count:
            raise ValueError(
                f'method={options.method!r} picks its own targets: use method="apgd" with yours'
            )

    def estimate_passes(self, options: AttackOptions) -> int:
        steps = (
            min(max(options.steps // 10, 2), options.steps) if options.early_stop else options.steps
        )
        return steps * options.restarts * (options.eot_samples or 1)

    def get_method_names(self, options: AttackOptions) -> tuple[str, ...]:
        has_own_kernels = options.method in super().get_method_names(options)
        return (options.method if has_own_kernels else "apgd",)

    def is_random(self, options: AttackOptions) -> bool:
        return bool(options.random_start) or self.method.uses_random_key

    def has_survivor_stages(self, options: AttackOptions) -> bool:
        method = self.method
        return (
            options.early_stop
            or method.stops_early
            or options.restarts > 1
            or method.target_count > 0
        )

    def run(self, context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
        options, verifier, method = context.options, context.verifier, self.method
        if verifier.is_randomized and options.early_stop:  # Any unlucky draw would end the search.
            options = replace(options, early_stop=False)
        target_classes, steering = None, context.surrogate or context
        if method.target_count:
            logits = (
                steering.compute_scores(samples.images, samples)
                if steering.has_own_scores
                else verifier.compute_clean_output(samples)
            )
            target_classes = rank_other_classes(
                logits, samples.labels, method.target_count
            ).T.contiguous()
        round_count = options.restarts * (1 if target_classes is None else len(target_classes))
        is_graded = verifier.objective.is_graded and not options.early_stop
        # One step may overshoot, and a random start never scores the clean point.
        compares_clean_loss = options.objective_type.compares_clean_loss and (
            options.random_start or options.steps == 1
        )

        is_verified = has_verdicts or options.early_stop or round_count > 1 or compares_clean_loss

        def run_round(restart: int, index: torch.Tensor | None) -> Outcome:
            part = samples
            if target_classes is not None:
                part = replace(part, target_classes=target_classes[restart % len(target_classes)])
            part = part if index is None else part.select(index)
            expects_early_success = restart == 0 and method.has_strong_first_step
            quorum = 0.5 if is_verified else None
            return Stage(steering, options, part, restart, expects_early_success, quorum).run()

        best = run_round(0, None)
        for restart in range(1, round_count):
            is_pending = context.select_affordable(~best.success | is_graded, samples)
            if not len(index := context.find_rows(is_pending)):
                break
            outcome = run_round(restart, index)
            assert best.verdict is not None and outcome.verdict is not None
            best.add_work_(index, outcome)
            best.take_points_(
                index, outcome, _is_better(outcome.verdict, best.verdict.select(index))
            )
        if compares_clean_loss:
            assert best.verdict is not None
            clean = Outcome.create_unperturbed(samples, verdict := verifier.verify_clean(samples))
            rows = torch.arange(len(samples), device=samples.images.device)
            best.take_points_(rows, clean, _is_better(verdict, best.verdict))
        elif best.verdict is not None and (
            verifier.objective.has_criterion or options.is_adversarial
        ):
            starts_clean = (
                not options.random_start
                and not method.uses_random_key
                and not verifier.is_randomized
                and steering is context
            )
            _keep_clean_successes_(context, samples, best, starts_clean)
        return best


def _is_better(new: Verification, old: Verification) -> torch.Tensor:
    return torch.where(new.success == old.success, new.loss > old.loss, new.success)


def _keep_clean_successes_(
    context: AttackContext, samples: Samples, best: Outcome, starts_clean: bool
) -> None:
    """A sample that was a success to begin with stays one, even if the attack corrected it."""
    is_candidate = ~best.success
    if starts_clean:
        is_candidate &= ~(best.initial_margin < 0)
    if not is_candidate.any():
        return
    index = context.find_rows(is_candidate)
    candidates = samples if len(index) == len(samples) else samples.select(index)
    verdict = context.verifier.verify_clean(candidates)
    if samples.clean_output is None:
        best.forward_passes[index] += context.verifier.passes_per_verdict
    if verdict.success.any():
        best.take_points_(
            index,
            Outcome.create_unperturbed(candidates, verdict),
            verdict.success & is_candidate[index],
        )
