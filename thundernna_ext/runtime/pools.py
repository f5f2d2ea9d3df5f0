"""Takes one call's samples through its strategy pool by pool, in flat memory on the device."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..core.batch import concatenate, move_to_device
from ..core.state import Samples
from ..ops.broadcast import copy_where_
from .audit import Audit, FollowUp, run_audit
from .context import AttackContext
from .diagnosis import Diagnosis
from .inputs import ValidatedInputs
from .outcome import Outcome
from .strategy import Strategy

# When samples finish at different times, this many input elements wait behind the slots.
_POOL_ELEMENT_COUNT = {"cpu": 2**23, "cuda": 2**28}


@dataclass
class CallResult:
    adversarial: Tensor  # With the layout and the device of the caller's images.
    context: AttackContext
    # The rest is set only with verdicts. `outcome.adversarial` is empty.
    outcome: Outcome | None = None
    distance: Tensor | None = None
    masked: Tensor | None = None
    audit: Audit | None = None


def load_samples(context: AttackContext, samples: Samples) -> Samples:
    """Moves a pool to the model's device, and fills in missing labels. The layout is always the
    same, so that the caller's does not change the result."""
    device, images, labels = context.codec.device, samples.images, samples.labels
    is_on_device = isinstance(labels, Tensor) and labels.device == images.device == device
    if not is_on_device or samples.sample_index is None or samples.sample_index.device != device:
        samples = move_to_device(samples, device)
    if images.is_inference() or not images.is_contiguous():
        samples = replace(
            samples, images=samples.images.clone(memory_format=torch.contiguous_format)
        )
    if labels is None:
        verifier = context.verifier
        samples = replace(
            samples, labels=verifier.objective.predict(verifier.compute_clean_output(samples))
        )
    return samples


@dataclass
class _Pool:
    """A pool's results apart from its images, which are in `CallResult.adversarial`."""

    rows: slice
    labels: object
    outcome: Outcome
    distance: Tensor
    masked: Tensor


class PoolRunner:
    """It is also the audit's `Survivors`."""

    def __init__(
        self, context: AttackContext, strategy: Strategy, images: Tensor, inputs: ValidatedInputs
    ) -> None:
        self.context, self.strategy, self.inputs = context, strategy, inputs
        self.result, self.diagnosis = CallResult(images, context), Diagnosis()
        self.pools: list[_Pool] = []

    def run(self, has_verdicts: bool, is_audited: bool) -> CallResult:
        context, result, all_samples = self.context, self.result, self.inputs.samples
        images, count, pool_size = result.adversarial, len(all_samples), self._get_pool_size()
        if not count:
            result.adversarial = all_samples.images.clone()
            return result
        for start in range(0, count, pool_size):
            rows = slice(start, start + pool_size)
            samples = load_samples(
                context, all_samples if count <= pool_size else all_samples.select(rows)
            )
            outcome = self._attack_pool(samples, has_verdicts or is_audited)
            masked = self.diagnosis.update(context, samples, outcome)
            if start == 0:
                is_final = count <= pool_size and samples.images is all_samples.images
                result.adversarial = outcome.adversarial if is_final else torch.empty_like(images)
            if result.adversarial is not outcome.adversarial:
                result.adversarial[rows] = outcome.adversarial
            if has_verdicts or is_audited:
                distance = self._release_images_(outcome, samples)
                self.pools.append(_Pool(rows, samples.labels, outcome, distance, masked))
        if is_audited:
            result.audit = run_audit(self, context.options, context.seed)
        if has_verdicts:
            merged = concatenate(
                [(each.outcome, each.distance, each.masked) for each in self.pools]
            )
            is_on_device = context.codec.device == images.device
            result.outcome, result.distance, result.masked = (
                merged if is_on_device else move_to_device(merged, images.device)
            )
        return result

    def list_survivors(self) -> np.ndarray:
        is_survivor = np.concatenate(list(map(self._find_survivors, self.pools)))
        indices = np.unique(self._get_indices(slice(None))[is_survivor])
        return np.stack([indices, np.ones_like(indices)])

    def attack(self, follow_up: FollowUp, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        context, attacked, fooled = self.context, [indices[:0]], [indices[:0]]
        for pool in self.pools:
            own_indices = self._get_indices(pool.rows)
            is_drawn = np.isin(own_indices, indices) & self._find_survivors(pool)
            if not is_drawn.any():
                continue
            samples = replace(self.inputs.samples.select(pool.rows), labels=pool.labels)
            samples, outcome = load_samples(context, samples), pool.outcome
            is_selected = torch.from_numpy(is_drawn).to(samples.eps.device)
            clean_count = 3 * context.verifier.passes_per_verdict
            is_selected = context.select_affordable(is_selected, samples, clean_count)
            if not len(index := context.find_rows(is_selected)):
                continue
            selected = replace(samples, eps=samples.eps.where(is_selected, 0)).select(index)
            further = follow_up.strategy.run(context, selected, True)
            is_success = further.success & is_selected[index]
            outcome.adversarial = self.result.adversarial[pool.rows].to(samples.images, copy=True)
            outcome.add_work_(index, further)
            if not context.engines.is_splittable:  # Its successes need the rest of their batch.
                is_success &= self._is_improvement(samples, outcome, further, is_success)
            outcome.take_points_(index, further, is_success)
            assert outcome.attack_index is not None and further.attack_index is not None
            outcome.attack_index[index[is_success]] = further.attack_index[is_success]
            if is_success.any() and not context.engines.is_splittable:
                context.verify_outcome_(samples, outcome)
                is_success &= outcome.success
            self.result.adversarial[pool.rows] = outcome.adversarial
            pool.distance = self._release_images_(outcome, samples)
            is_attacked = (further.has_signal & is_selected[index]) | is_success
            attacked.append(own_indices[index[is_attacked].cpu().numpy()])
            fooled.append(own_indices[index[is_success].cpu().numpy()])
        return np.concatenate(attacked), np.concatenate(fooled)

    def _is_improvement(
        self, samples: Samples, outcome: Outcome, further: Outcome, is_success: Tensor
    ) -> bool:
        """Whether the batch has more successes with these points of `further` than without."""
        points = outcome.adversarial.clone()
        copy_where_(points, further.adversarial, is_success)
        verdict = self.context.verifier.verify(points, samples)
        return bool(verdict.success.sum() > outcome.success.sum())

    def _get_indices(self, rows: slice) -> np.ndarray:
        assert self.inputs.samples.sample_index is not None
        return self.inputs.samples.sample_index[rows].cpu().numpy()

    def _find_survivors(self, pool: _Pool) -> np.ndarray:
        has_budget = self.inputs.samples.eps[pool.rows].cpu() > 0
        return (has_budget & ~(pool.outcome.success | pool.masked).cpu()).numpy()

    def _release_images_(self, outcome: Outcome, samples: Samples) -> Tensor:
        """Returns their distances."""
        distance = self.context.codec.compute_distance(outcome.adversarial, samples.images)
        outcome.adversarial = distance[:0]
        return distance

    def _get_pool_size(self) -> int:
        engines, codec = self.context.engines, self.context.codec
        if not engines.is_splittable:
            return engines.chunk_size
        if not self.strategy.has_survivor_stages(codec.options):  # Pools of even size.
            count = max(len(self.inputs.samples), 1)
            return math.ceil(count / math.ceil(count / engines.chunk_size))
        element_count = _POOL_ELEMENT_COUNT["cpu" if codec.device.type == "cpu" else "cuda"]
        return max(engines.chunk_size, element_count // max(codec.sample_shape.numel(), 1))

    def _attack_pool(self, samples: Samples, has_verdicts: bool) -> Outcome:
        context, strategy, inputs = self.context, self.strategy, self.inputs
        if inputs.max_eps == 0:
            outcome = Outcome.create_unperturbed(samples, context.verifier.verify_clean(samples))
            outcome.has_signal.fill_(True)
            return outcome
        outcome = strategy.run(context, samples, has_verdicts)
        if (
            has_verdicts
            and not context.engines.is_splittable
            and strategy.has_survivor_stages(context.options)
        ):
            # Points of different runs now share a batch.
            context.verify_outcome_(samples, outcome)
        if inputs.has_zero_eps:  # A value may lie a rounding error outside the bounds.
            copy_where_(outcome.adversarial, samples.images, samples.eps == 0)
            outcome.has_signal |= samples.eps == 0
        return outcome
