"""Runs a method's iterations on its slots, one launch at a time."""

import torch
from torch import Tensor

from .._native.private_api import pytree
from ..core.options import AttackOptions
from ..core.oracle import LossOracle
from ..core.state import BatchState, Samples
from ..methods import Method
from .outcome import Outcome


class Executor:
    """`state` holds the slots. It may have more of them than were loaded; those are inactive."""

    state: BatchState
    is_state_reused = False  # The next `load` overwrites the tensors of `state`.

    def __init__(
        self, method: Method, oracle: LossOracle, options: AttackOptions, seed_key: int
    ) -> None:
        self.method, self.oracle, self.options, self.seed_key = method, oracle, options, seed_key
        self.threat_model = oracle.codec.threat_model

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

    def create_state(self, samples: Samples) -> BatchState:
        codec, method, key = self.oracle.codec, self.method, None
        origin = codec.decode(samples.images)
        if self.options.random_start or method.uses_random_key:
            assert samples.sample_index is not None
            seed_key = self.seed_key if samples.seed_key is None else samples.seed_key
            key = samples.sample_index + seed_key
        if samples.start is not None:
            x = codec.decode(samples.start).clone()
        elif self.options.random_start and key is not None:
            x = self.threat_model.sample_start(origin, samples.eps, samples.mask, key)
        else:
            x = origin.clone()
        if samples.mask is not None and not samples.mask.is_contiguous():
            samples = samples.select(slice(None))
            samples.mask = samples.mask.contiguous()  # type: ignore[union-attr]
        x_best = torch.empty_like(x) if method.scores_last_point else x
        state = BatchState.create(samples, origin, x, x_best, key)
        state.method_state = method.create_state(state, self.threat_model)
        return state

    def create_outcome(self, state: BatchState, copy: bool = False) -> Outcome:
        """The outcome of slots that have finished or wait for verification."""
        method, draws = self.method, self.oracle.eot_samples
        step_count = state.iteration - 1 if method.scores_last_point else state.iteration
        gradient_passes = step_count * (method.gradient_passes_per_step * draws)
        forward_passes = step_count * (method.forward_passes_per_step * draws)
        forward_passes = forward_passes + draws if method.scores_last_point else forward_passes
        result = method.get_result(state)
        images = (
            state.samples.images
            if result
            else self.oracle.codec.encode(state.x_best, state.origin, state.samples)
        )
        outcome = Outcome(
            *(images, None, gradient_passes, forward_passes),
            *(state.has_signal, state.has_nonfinite_output, state.has_nonfinite_gradient),
            *(state.best_margin, state.best_loss, state.initial_margin),
            method_result=result,
        )
        return pytree.tree_map_only(Tensor, Tensor.clone, outcome) if copy else outcome
