"""Verdicts. Each comes from the caller's own model, in its own dtype, on the stored inputs."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..core.batch import concatenate, find_indices, select_rows
from ..core.errors import is_out_of_memory
from ..core.objectives import Objective
from ..core.state import Samples, Verification
from ..engines.selection import EngineSelector
from .probing import load_inputs, validate_output_item
from .queries import QueryBudget

# A randomized model's verdict is the majority of this many fresh passes.
VOTE_COUNT = 51
# While a majority is within this many standard errors of a tie, the vote gets more passes.
_TIE_STANDARD_ERRORS, _MAX_VOTE_COUNT = 2.5, 32 * VOTE_COUNT
_MIN_LOSS = torch.finfo(torch.float32).min


class Verifier:
    def __init__(
        self,
        engines: EngineSelector,
        objective: Objective,
        unchecked_labels: dict[str, Any],
        queries: QueryBudget | None = None,
    ) -> None:
        self.engines, self.objective, self.unchecked_labels = engines, objective, unchecked_labels
        self.queries, self.is_randomized = queries, False

    @property
    def passes_per_verdict(self) -> int:
        return VOTE_COUNT if self.is_randomized else 1

    def validate_output(self, output: Any) -> None:
        """Checks the labels against the model's first output."""
        if self.unchecked_labels:
            engines, labels = self.engines, self.unchecked_labels.get("labels")
            validate_output_item(
                engines.adapter, engines.codec, engines.samples, labels, engines.chunk_size
            )
            for name, labels in self.unchecked_labels.items():
                self.objective.validate_labels(labels, output, name)
            self.unchecked_labels = {}

    def compute_reference_output(self, images: Tensor, samples: Samples) -> Any:
        """The output for `images`, which are stored like `samples.images`. One pass."""
        with self.charge_passes(samples):
            return self._run_in_chunks(images, samples)

    def charge_passes(self, samples: Samples) -> AbstractContextManager[None]:
        """Counts the passes inside against the `max_queries` of `samples`."""
        queries = self.queries
        return queries.charge(queries.get_rows(samples)) if queries else nullcontext()

    def reserve_verdicts(self, count: int) -> AbstractContextManager[None]:
        """Keeps the stages inside from spending the passes of `count` further verdicts."""
        queries = self.queries
        return queries.reserve_more(count * self.passes_per_verdict) if queries else nullcontext()

    def _run_in_chunks(self, images: Tensor, samples: Samples) -> Any:
        engines, start = self.engines, 0
        parts: list[Any] = []
        while start < len(images) or not parts:
            rows = slice(start, start + engines.chunk_size)
            x, model_kwargs = load_inputs(engines.codec, replace(samples, images=images), rows)
            try:
                with torch.no_grad():
                    parts.append(engines.adapter(x, model_kwargs))
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and engines.shrink_chunks()):
                    raise
            else:
                start = rows.stop
        self.validate_output(parts[0])
        return concatenate(parts)

    def compute_clean_output(self, samples: Samples) -> Any:
        """The output for the unperturbed inputs: for a randomized model, its mean."""
        if samples.clean_output is not None:
            return samples.clean_output
        output = self.compute_reference_output(samples.images, samples)
        if self.is_randomized and isinstance(output, Tensor):
            draws = (
                self.compute_reference_output(samples.images, samples)
                for _ in range(VOTE_COUNT - 1)
            )
            output = sum(draws, output) / VOTE_COUNT
        self._require_finite(output, samples)
        return output

    def verify(
        self, images: Tensor, samples: Samples, output: Any = None, quorum: float = 0.5
    ) -> Verification:
        """The verdict on `images`, whose `output` may be known. A non-finite one is a failure.
        On a randomized model, a success needs more than the fraction `quorum` of the passes."""
        if self.is_randomized:
            return self._vote(images, samples, quorum)
        if output is None:
            output = self.compute_reference_output(images, samples)
        return self._create_verdict(output, samples.labels)

    def verify_clean(self, samples: Samples) -> Verification:
        output = None if self.is_randomized else self.compute_clean_output(samples)
        return self.verify(samples.images, samples, output)

    def _require_finite(self, output: Any, samples: Samples) -> None:
        is_finite = self.objective.is_finite(output)
        if not is_finite.all():
            assert samples.sample_index is not None
            index = int(samples.sample_index[~is_finite][0])
            raise ValueError(
                f"The model's output for the unperturbed sample {index} holds NaN or inf, so no "
                "verdict is possible: check the weights and the preprocessing"
            )

    def _create_verdict(self, output: Any, labels: Any) -> Verification:
        objective = self.objective
        is_finite = objective.is_finite(output)
        # A ruled-out class can make the loss -inf, which is reserved for a non-finite output.
        loss = objective.compute_verdict_loss(output, labels).clamp_min(_MIN_LOSS)
        loss = loss.where(is_finite, -torch.inf)
        success = objective.evaluate_success(output, labels) & is_finite
        return Verification(success, objective.predict(output), loss)

    def _recount_ties(self, images: Tensor, samples: Samples, success_counts: Tensor) -> Tensor:
        """Whether most of each sample's passes succeed. A model often draws once for the whole
        batch, so one unlucky vote would flip every sample that is near a tie. An attack that ends
        in a tie has failed, since every attack on a sample would be another chance of luck."""
        totals, fractions = torch.full_like(success_counts, VOTE_COUNT), success_counts / VOTE_COUNT
        while True:
            is_tied = (fractions - 0.5).abs() < _TIE_STANDARD_ERRORS * 0.5 / totals.sqrt()
            success = (fractions > 0.5) & ((images is samples.images) | ~is_tied)
            is_tied &= totals < _MAX_VOTE_COUNT
            if self.queries is not None:
                is_tied &= self.queries.can_afford(samples, VOTE_COUNT)
            if not is_tied.any():
                return success
            rows = find_indices(is_tied | (not self.engines.is_splittable))
            tied, points = samples.select(rows), images[rows]
            for _ in range(VOTE_COUNT):
                output = self.compute_reference_output(points, tied)
                success_counts[rows] += self._create_verdict(output, tied.labels).success
            totals[rows] += VOTE_COUNT
            fractions = success_counts / totals

    def _vote(self, images: Tensor, samples: Samples, quorum: float) -> Verification:
        """The prediction is that of a typical pass on the majority's side."""
        draws = [
            self._create_verdict(self.compute_reference_output(images, samples), samples.labels)
            for _ in range(VOTE_COUNT)
        ]
        successes = torch.stack([draw.success for draw in draws])
        counts = successes.sum(0)
        success = counts > quorum * VOTE_COUNT
        if quorum == 0.5:
            success = self._recount_ties(images, samples, counts)
        weights = (successes == success).long()
        if isinstance(draws[0].predictions, Tensor) and draws[0].predictions.dim() == 1:
            predictions = torch.stack([draw.predictions for draw in draws])
            weights = weights * (predictions[:, None] == predictions).sum(1).clamp_min(1)
        rows = weights.argmax(0) * len(success) + torch.arange(len(success), device=success.device)
        predictions = select_rows(concatenate([draw.predictions for draw in draws]), rows)
        return Verification(
            success, predictions, torch.stack([draw.loss for draw in draws]).mean(0)
        )
