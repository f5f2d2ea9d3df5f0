"""How much work a fit does, and how far it has come."""

import math
from dataclasses import dataclass

DEFAULT_GRADIENT_COUNT, MAX_DEFAULT_EPOCHS = 4000, 100
# More gradients make larger minibatches, not more steps, so one step size suits any data set.
_STEP_COUNT, _MIN_MINIBATCH_SIZE, _MAX_MINIBATCH_SIZE = 500, 4, 256
# A stream of unknown length counts as half done after this many samples.
_STREAM_MIDPOINT = 1000


def select_epoch_count(sample_count: int) -> int:
    return min(math.ceil(DEFAULT_GRADIENT_COUNT / sample_count), MAX_DEFAULT_EPOCHS)


@dataclass
class Schedule:
    epoch_count: int | None  # None until the sample count is known.
    gradient_count: int | None = None  # Of the whole fit; None during a stream's first epoch.
    stepped_count: int = 0  # The gradients in the steps so far.
    pending_count: int = 0  # Those in the current minibatch.

    def set_sample_count(self, sample_count: int) -> None:
        self.epoch_count = self.epoch_count or select_epoch_count(sample_count)
        self.gradient_count = self.epoch_count * sample_count

    @property
    def finished_count(self) -> int:
        return self.stepped_count + self.pending_count

    def finish_step(self) -> None:
        self.stepped_count, self.pending_count = self.finished_count, 0

    @property
    def progress(self) -> float:
        """From 0 to just under 1. It is constant within a minibatch, however that is split."""
        expected_count = self.gradient_count or self.stepped_count + _STREAM_MIDPOINT
        return self.stepped_count / max(expected_count, self.stepped_count + 1)

    @property
    def minibatch_size(self) -> int:
        # On a stream it doubles, since oneDNN keeps memory for each batch shape that it has seen.
        size = (self.gradient_count or 1 << self.stepped_count.bit_length() >> 1) // _STEP_COUNT
        return min(max(size, _MIN_MINIBATCH_SIZE), _MAX_MINIBATCH_SIZE)
