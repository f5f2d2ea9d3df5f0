"""What every stage of one call shares."""

import hashlib
from dataclasses import dataclass, field

from torch import Tensor

from ..core.batch import find_indices
from ..core.codec import InputCodec
from ..core.options import AttackOptions
from ..engines.selection import EngineSelector
from ..models import ModelSpec
from .cuda_graphs import GraphSession
from .verification import Verifier


@dataclass
class AttackContext:
    options: AttackOptions
    codec: InputCodec
    engines: EngineSelector
    verifier: Verifier
    graphs: GraphSession
    seed: int
    eot_samples: int
    # Ordered sets of what produced the results.
    engine_names: dict[str, None] = field(default_factory=dict)
    precisions: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    attack_names: list[str] = field(default_factory=list)  # `Outcome.attack_index` indexes it.

    @property
    def spec(self) -> ModelSpec:
        return self.engines.adapter.spec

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
