"""`max_queries`: how many passes of the caller's model each sample of a call has left."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..core.state import Samples
from ..engines.selection import EngineSelector
from ..models.session import ModelSession, QueryBudgetError

# A fast engine is compared with the model, and may give way. It runs only where that is negligible.
_ENGINE_PASS_COUNT, MIN_FAST_ENGINE_BUDGET = 16, 800
_RESERVED_VERDICT_COUNT = 3  # The most that follow a sample's last step.


def limit_session(session: ModelSession, max_queries: int | None, sample_count: int) -> None:
    """Bounds the total too, which the probe would otherwise not see."""
    if max_queries is not None:
        session.max_pass_count = max(session.max_pass_count or 0, max_queries * sample_count)


class QueryBudget:
    """Passes are measured, and charged to the samples that they serve. `Samples.row` indexes it.
    Those that were made before, by the probe, are shared evenly."""

    def __init__(
        self,
        engines: EngineSelector,
        earlier_passes: Tensor | None,
        passes_per_verdict: int,
        eot_samples: int,
    ) -> None:
        adapter, count = engines.adapter, len(engines.samples)
        self.session, max_queries = adapter.session, engines.options.max_queries or 0
        self.spent = np.zeros(count, dtype=np.int64)
        self.limits = self.spent + max_queries + -self.session.pass_count // count
        self.limits -= 0 if earlier_passes is None else earlier_passes.numpy()
        # A model that requires a batch is given copies of a single sample.
        self.padding = max(adapter.spec.min_batch_size, adapter.inventory.batch_size_limits[0])
        self.reserve = _RESERVED_VERDICT_COUNT * passes_per_verdict
        self.reserve += _ENGINE_PASS_COUNT * (engines.engine is not engines.reference)
        clean_count = 1 if passes_per_verdict == 1 else 2 * passes_per_verdict
        # What a call needs for its set-up, the clean verdict, one step and the later verdicts.
        self.min_count = self.padding * (clean_count + self.reserve + 3 * eot_samples)
        self.min_count += 2 * _ENGINE_PASS_COUNT * (max_queries >= MIN_FAST_ENGINE_BUDGET)
        if earlier_passes is None and self.limits.min() < self.min_count:
            raise QueryBudgetError

    @staticmethod
    def get_rows(samples: Samples) -> np.ndarray:
        assert samples.row is not None
        return samples.row.cpu().numpy()

    def count_available(self, rows: np.ndarray) -> np.ndarray:
        """The passes that each sample can still spend on a search."""
        return (self.limits[rows] - self.spent[rows]) // self.padding - self.reserve

    def can_afford(self, samples: Samples, pass_count: int) -> Tensor:
        is_affordable = self.count_available(self.get_rows(samples)) >= pass_count
        return torch.from_numpy(is_affordable).to(samples.eps.device)

    @contextmanager
    def reserve_more(self, pass_count: int) -> Iterator[None]:
        self.reserve += pass_count
        try:
            yield
        finally:
            self.reserve -= pass_count

    @contextmanager
    def charge(self, rows: np.ndarray) -> Iterator[None]:
        start = self.session.pass_count
        try:
            yield
        finally:
            self.spent[rows] -= (start - self.session.pass_count) // max(len(rows), 1)
