"""What every stage of one call shares."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ..core.batch import find_indices
from ..core.codec import InputCodec
from ..core.options import AttackOptions
from ..core.state import Samples
from ..engines.selection import EngineSelector
from ..models import ModelAdapter, ModelSpec
from .cuda_graphs import GraphSession
from .outcome import Outcome
from .verification import Verifier

_DEFAULT_EOT_SAMPLES = 20


def select_eot_samples(options: AttackOptions, is_randomized: bool) -> int:
    return options.eot_samples or (_DEFAULT_EOT_SAMPLES if is_randomized else 1)


@dataclass
class AttackContext:
    """`engines` steer the attack, and `verifier` decides. The variants of a context differ only in
    what steers."""

    options: AttackOptions
    codec: InputCodec
    engines: EngineSelector
    verifier: Verifier
    graphs: GraphSession
    seed: int
    eot_samples: int
    surrogate: "AttackContext | None" = None  # The variant that steers with `options.surrogate`.
    has_own_scores: bool = False  # The outputs of `engines` are not those of the caller's model.
    # Ordered sets of what produced the results.
    engine_names: dict[str, None] = field(default_factory=dict)
    precisions: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    attack_names: list[str] = field(default_factory=list)  # `Outcome.attack_index` indexes it.

    @property
    def spec(self) -> ModelSpec:
        return self.verifier.engines.adapter.spec

    @property
    def runs_model(self) -> bool:
        """Whether a pass of `engines` is one of the caller's model."""
        return self.engines.adapter.session is self.verifier.engines.adapter.session

    @property
    def reference(self) -> Self:
        return self.steer_with(self.engines.adapter, self.has_own_scores)

    @property
    def full_precision(self) -> Self:
        is_low_precision = self.engines.is_low_precision
        return replace(self, engines=self.engines.full_precision) if is_low_precision else self

    def steer_with(self, adapter: ModelAdapter, has_own_scores: bool) -> Self:
        """The variant that runs `adapter` with autograd."""
        engines = EngineSelector(adapter, self.codec, self.engines.samples)
        engines.chunk_size = self.engines.chunk_size
        return replace(self, engines=engines, has_own_scores=has_own_scores)

    def compute_scores(self, images: Tensor, samples: Samples) -> Tensor:
        """One pass of what steers, without a fast engine, on `images` stored like the samples'."""
        verifier = self.verifier
        if self.has_own_scores:
            queries = verifier.queries if self.runs_model else None
            verifier = Verifier(self.engines, verifier.objective, {}, queries)
        return verifier.compute_reference_output(images, samples)

    def verify_outcome_(
        self, samples: Samples, outcome: Outcome, output: Any = None, quorum: float = 0.5
    ) -> None:
        outcome.verdict = self.verifier.verify(outcome.adversarial, samples, output, quorum)
        outcome.forward_passes = outcome.forward_passes + self.verifier.passes_per_verdict

    def can_afford(self, samples: Samples, pass_count: int = 0) -> Tensor:
        """Whether `max_queries` leaves each sample `pass_count` and one step of any method."""
        if (queries := self.verifier.queries) is None:
            return torch.ones_like(samples.eps, dtype=torch.bool)
        is_affordable = queries.can_afford(samples, pass_count + 3 * self.eot_samples)
        return is_affordable if self.engines.is_splittable else is_affordable & is_affordable.all()

    def select_affordable(self, condition: Tensor, samples: Samples, pass_count: int = 0) -> Tensor:
        """`condition`, less the samples that are out of passes, which get a note."""
        if self.verifier.queries is None:
            return condition
        is_affordable = self.can_afford(samples, pass_count)
        if (condition & ~is_affordable).any():
            self.note_query_limit()
        return condition & is_affordable

    def note_query_limit(self) -> None:
        limit = self.options.max_queries
        self.notes[f"max_queries={limit} cut the attack short; more may fool more samples."] = None

    def get_seed_key(self, restart: int) -> int:
        """A signed 64-bit hash of the seed and `restart`."""
        digest = hashlib.blake2s(f"{self.seed} {restart}".encode(), digest_size=8).digest()
        return int.from_bytes(digest[4:] + digest[:4], "big", signed=True)

    def find_rows(self, condition: Tensor) -> Tensor:
        """The samples to run so that those with `condition` are among them: the whole batch if
        the model cannot run on a part of it."""
        return find_indices(
            condition if self.engines.is_splittable else condition | condition.any()
        )

    def get_attack_index(self, name: str) -> int:
        if name not in self.attack_names:
            self.attack_names.append(name)
        return self.attack_names.index(name)
