"""Audits the cascade's shortcut: some survivors get the work that it denied them, and if any of
them is fooled, all do. The choice depends on the seed and the data set's indices alone."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from ..core.options import AttackOptions
from ..ops.square import draw_bits
from .strategy import Strategy
from .suites.cascade import Cascade
from .suites.tiers import TIERS, Tier, UnboundedAttack

SAMPLE_COUNT = 32  # They reveal a miss rate of 10% in 97 runs of 100.
# A tier that follows no escalation gets this many passes for each survivor, and so fewer samples.
_PASSES_PER_SURVIVOR = 25


class AuditRound(NamedTuple):
    """The counts of one tier of attacks."""

    name: str
    sample_count: int
    success_count: int
    escalated_count: int  # The other survivors, which get the tier after a success.
    escalated_success_count: int

    def __str__(self) -> str:
        text = f"{self.name} fooled {self.success_count} of {self.sample_count}"
        if self.escalated_count:
            text += f", and then {self.escalated_success_count} of the other {self.escalated_count}"
        return text


@dataclass(frozen=True)
class Audit:
    sample_count: int
    """Survivors that were drawn, and attacked whatever their progress had been."""
    success_count: int
    """Those that were then fooled."""
    escalated: bool
    """Whether every survivor got the attacks that fooled them."""
    rounds: tuple[AuditRound, ...] = ()
    survivor_count: int = 0
    """Before the audit."""

    def __str__(self) -> str:
        if not self.survivor_count:
            return "No survivor was left to attack further."
        if not self.rounds:
            return (
                f"None of the {self.survivor_count} survivors was audited: max_queries left too "
                "few passes, or no further attack suits the model."
            )
        conclusion = (
            "The shortcut was not safe for this model; the figures include every success."
            if self.escalated
            else "The shortcut held."
        )
        rounds = "; ".join(map(str, self.rounds))
        drawn = f"{self.sample_count} of {self.survivor_count} survivors"
        return f"{drawn} were drawn and attacked further: {rounds}. {conclusion}"


class FollowUp(NamedTuple):
    """An attack on survivors, each at the largest budget that it has survived."""

    key: str  # Unique in a run, and the same when it resumes.
    strategy: Strategy
    # For the smaller budgets of a fooled sample. None: the attack changes no verdict.
    continuation: Strategy | None


class Survivors(Protocol):
    """All indices are those of the data set, over all processes, which call these together."""

    def list_survivors(self) -> np.ndarray:
        """[2, N]: their indices, and how many budgets each has survived."""

    def attack(self, follow_up: FollowUp, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Records the results. Returns the indices that it could attack, and those it fooled."""


def draw_survivors(survivors: np.ndarray, seed: int, count: int = SAMPLE_COUNT) -> np.ndarray:
    priorities = draw_bits(torch.tensor(seed % 2**63), torch.from_numpy(survivors))
    return survivors[priorities.argsort()[:count].numpy()]


def run_audit(survivors: Survivors, options: AttackOptions, seed: int) -> Audit:
    """Further restarts follow the audit, so that they cannot change what it finds."""
    rounds, audited, escalated_tiers, uses_full_draw = [], set[int](), list[Tier](), True
    survivor_count = len(survivors.list_survivors()[0])
    for tier in TIERS:
        indices, budgets = survivors.list_survivors()
        count = min(len(indices) * _PASSES_PER_SURVIVOR // tier.pass_count, SAMPLE_COUNT)
        drawn = draw_survivors(indices, seed, count)
        if uses_full_draw:  # The shortcut may fail at one budget only.
            groups = (indices[budgets == budget] for budget in np.unique(budgets))
            drawn = np.concatenate([drawn[:0], *(draw_survivors(each, seed) for each in groups)])
        if not len(drawn):
            continue
        continuation = Cascade(then=(*escalated_tiers, tier))
        attacked, fooled = survivors.attack(FollowUp(tier.key, tier, continuation), drawn)
        if not len(attacked):  # The tier does not suit the model, or `max_queries`.
            continue
        uses_full_draw, rest = len(fooled) > 0, (indices[:0], indices[:0])
        if uses_full_draw:
            escalated_tiers.append(tier)
            follow_up = FollowUp(f"{tier.key}-all", tier, continuation)
            rest = survivors.attack(follow_up, np.setdiff1d(indices, drawn))
        audited.update(attacked.tolist())
        rounds.append(AuditRound(tier.description, len(attacked), len(fooled), *map(len, rest)))
    for restart in range(1, options.restarts):
        strategies = Cascade(restart), Cascade(restart, tuple(escalated_tiers))
        survivors.attack(FollowUp(f"restart{restart}", *strategies), survivors.list_survivors()[0])
    success_count = sum(each.success_count for each in rounds)
    return Audit(len(audited), success_count, bool(escalated_tiers), tuple(rounds), survivor_count)


def run_unbounded_attack(survivors: Survivors, seed: int) -> tuple[int, int]:
    """How many survivors were drawn, and how many of them a budget without a limit fools."""
    drawn = draw_survivors(survivors.list_survivors()[0], seed)
    attacked, fooled = survivors.attack(FollowUp("unbounded", UnboundedAttack(), None), drawn)
    return len(attacked), len(fooled)
