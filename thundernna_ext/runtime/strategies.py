"""What each value of `method` runs: one method in rounds, or a suite of several."""

from ..core.options import AttackOptions
from ..core.state import Samples
from ..methods import METHODS
from ..ops.validation import validate_choice
from .context import AttackContext
from .outcome import Outcome
from .rounds import run_rounds
from .strategy import Strategy
from .suites import AutoAttack, Cascade, Screen


class MethodStrategy(Strategy):
    def __init__(self, name: str) -> None:
        self.method = METHODS[name]
        self.requires_autograd = self.method.requires_autograd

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
        return (options.method if options.method in ("square", "fab") else "apgd",)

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
        return run_rounds(context, samples, has_verdicts)


STRATEGIES: dict[str, Strategy] = {
    **{name: MethodStrategy(name) for name in METHODS},
    "screen": Screen(),
    "cascade": Cascade(),
    "autoattack": AutoAttack(),
}


def get_strategy(options: AttackOptions) -> Strategy:
    validate_choice("method", options.method, STRATEGIES)
    return STRATEGIES[options.method]
