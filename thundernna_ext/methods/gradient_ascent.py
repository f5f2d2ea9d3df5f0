"""Methods that follow the gradient with step sizes from a fixed schedule."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from .base import Method, get_step_size


@lru_cache(maxsize=64)
def _create_schedule(method: type["GradientAscent"], steps: int, device: torch.device) -> Tensor:
    multipliers = [method.get_multiplier(step / steps) for step in range(steps)]
    return torch.tensor(multipliers, dtype=torch.float64, device=device)


class GradientAscent(Method):
    has_strong_first_step = True

    def __init__(self, options: AttackOptions, threat_model: ThreatModel) -> None:
        super().__init__(options, threat_model)
        self.multipliers = _create_schedule(type(self), self.steps, threat_model.low.device)

    @staticmethod
    def supports_norm(threat_model: type[ThreatModel]) -> bool:
        return True

    @staticmethod
    def get_multiplier(progress: float) -> float:
        """The step size's multiplier after this fraction of the steps."""
        return 1.0

    def get_eps_multiple(self) -> float:
        return 1.0

    def uses_reciprocal(self, oracle: LossOracle) -> bool:
        return False

    def create_state(self, state: BatchState, threat_model: ThreatModel) -> Tensor:
        return get_step_size(state, self.get_eps_multiple())

    def step_(self, state: BatchState, oracle: LossOracle, threat_model: ThreatModel) -> None:
        step_size: Tensor = state.method_state
        evaluation = oracle.evaluate(state)
        self.track_(state, oracle, evaluation)
        log_odds = evaluation.loss if self.uses_reciprocal(oracle) else None
        threat_model.update_(state, evaluation.grad, step_size, self.multipliers, log_odds)


class Thundernna(GradientAscent):
    """`image + 1 / gradient`, clipped to a step size that decays linearly."""

    @staticmethod
    def get_multiplier(progress: float) -> float:
        return 1 - progress

    def uses_reciprocal(self, oracle: LossOracle) -> bool:
        objective = oracle.objective
        is_published_setting = oracle.codec.threat_model.is_elementwise and objective.is_classifier
        return is_published_setting and objective.loss == "ce" and not objective.targeted


class Fgsm(GradientAscent):
    """Sign steps that sum to the budget."""

    def get_eps_multiple(self) -> float:
        return 1 / self.steps


class Pgd(GradientAscent):
    """Sign steps from a random start that sum to 2.5 times the budget."""

    default_steps = 10
    default_random_start = True

    def get_eps_multiple(self) -> float:
        return 2.5 / self.steps


class CosinePgd(GradientAscent):
    """Sign steps whose size decays from the budget to zero along a cosine."""

    default_steps = 10

    @staticmethod
    def get_multiplier(progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
