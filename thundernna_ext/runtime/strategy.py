"""What a call requires of the attack that it runs."""

from abc import ABC, abstractmethod

from ..core.options import AttackOptions
from ..core.state import Samples
from .context import AttackContext
from .outcome import Outcome


class Strategy(ABC):
    """The defaults suit a suite of several methods."""

    adapts_to_defenses = True
    accepts_surrogate = True
    is_audited = False
    requires_autograd = False
    requires_eps = True  # Otherwise a missing budget is infinite.

    def resolve_options(self, options: AttackOptions) -> AttackOptions:
        """Fills in defaults, and rejects options that contradict the strategy."""
        return options

    def validate_call(self, options: AttackOptions, targeted: bool) -> None:  # noqa: B027
        """Rejects a call that contradicts the strategy."""

    def estimate_passes(self, options: AttackOptions) -> int:
        """About how many passes one sample takes, which decides what set-up is worthwhile."""
        return 30

    def get_method_names(self, options: AttackOptions) -> tuple[str, ...]:
        """Methods that, between them, launch every kernel that the strategy launches."""
        return "apgd", "square", "fab", "decision"

    def is_random(self, options: AttackOptions) -> bool:
        return True

    def has_survivor_stages(self, options: AttackOptions) -> bool:
        """Whether samples finish at different times, so that more should wait than run."""
        return True

    @abstractmethod
    def run(self, context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
        """Attacks one pool. With `has_verdicts` the outcome must have a verdict."""
