"""Fast, exact adversarial attacks on PyTorch models."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops, reference
    from .api import Attack, Result, attack
    from .evaluation import Evaluation, UnionEvaluation, evaluate, evaluate_union
    from .min_perturbation import find_min_perturbation
    from .models import straight_through
    from .runtime.diagnosis import MaskedGradientWarning
    from .training import adversarial_loss
    from .universal import UniversalPerturbation, fit_universal

__all__ = [
    "Attack",
    "Evaluation",
    "MaskedGradientWarning",
    "Result",
    "UnionEvaluation",
    "UniversalPerturbation",
    "adversarial_loss",
    "attack",
    "evaluate",
    "evaluate_union",
    "find_min_perturbation",
    "fit_universal",
    "ops",
    "reference",
    "straight_through",
]

_MODULE_BY_NAME = {
    "Attack": "api",
    "Evaluation": "evaluation",
    "MaskedGradientWarning": "runtime.diagnosis",
    "Result": "api",
    "UnionEvaluation": "evaluation",
    "UniversalPerturbation": "universal",
    "adversarial_loss": "training",
    "attack": "api",
    "evaluate": "evaluation",
    "evaluate_union": "evaluation",
    "find_min_perturbation": "min_perturbation",
    "fit_universal": "universal",
    "straight_through": "models",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the command line can answer before torch is imported."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_MODULE_BY_NAME.get(name, name)}", __name__)
    globals()[name] = getattr(module, name) if name in _MODULE_BY_NAME else module
    return globals()[name]


if "torch" in sys.modules:  # Nothing to gain by waiting, and the first attack starts at once.
    __getattr__("attack")
