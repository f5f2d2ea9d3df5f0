"""What each value of `method` runs: one method, or a suite of several."""

from ..core.options import AttackOptions
from ..engines.factories import ENGINE_FACTORIES
from ..methods import METHODS
from ..ops.validation import validate_choice
from .single_method import MethodStrategy
from .strategy import Strategy
from .suites import AutoAttack, Cascade, Screen

STRATEGIES: dict[str, Strategy] = {
    **{name: MethodStrategy(name) for name in METHODS},
    "screen": Screen(),
    "cascade": Cascade(),
    "autoattack": AutoAttack(),
}


def get_strategy(options: AttackOptions) -> Strategy:
    validate_choice("method", options.method, STRATEGIES)
    validate_choice("engine", options.engine, ("auto", "eager", *ENGINE_FACTORIES))
    return STRATEGIES[options.method]
