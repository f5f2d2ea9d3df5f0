"""Runs a method's iterations, one launch at a time."""

from ..core.oracle import LossOracle
from ..core.state import BatchState
from ..core.threat_models import ThreatModel
from ..methods import Method


class EagerExecutor:
    """`state` holds the slots. It may have more of them than were loaded; those are inactive."""

    state: BatchState
    is_state_reused = False  # The next `load` overwrites the tensors of `state`.

    def __init__(self, method: Method, oracle: LossOracle, threat_model: ThreatModel) -> None:
        self.method, self.oracle, self.threat_model = method, oracle, threat_model

    def should_shrink(self, live_count: int) -> bool:
        """Whether loading only this many of the slots saves more than it costs."""
        return 8 * live_count <= 7 * len(self.state)

    def load(self, state: BatchState) -> None:
        self.state = state

    def run_steps(self, count: int) -> None:
        for _ in range(count):
            self.method.step_(self.state, self.oracle, self.threat_model)

    def finish(self) -> None:
        self.method.finish_(self.state, self.oracle, self.threat_model)
