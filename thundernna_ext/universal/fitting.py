"""Takes each pool of samples through the model, and steps once for each minibatch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..core.batch import move_to_device
from ..core.codec import InputCodec
from ..core.model_kwargs import KwargsSource, ModelKwargs
from ..core.objectives import Objective
from ..core.oracle import LossOracle
from ..core.state import BatchState, Samples
from ..evaluation.batches import Batch
from ..evaluation.clean import probe_batch
from ..models import ModelSession
from ..ops.score import compute_named_loss, gather_logits
from ..runtime.call import open_context
from ..runtime.context import AttackContext
from ..runtime.diagnosis import MaskedGradientWarning, warn_caller
from ..runtime.inputs import BatchArguments
from ..runtime.strategies import get_strategy
from . import patch
from .optimizer import DEFAULT_STEP_FRACTIONS, ProjectedAdam
from .schedule import Schedule
from .seeds import create_generator, draw_key
from .settings import FitSettings

_RANDOM_START_FRACTION = 0.1


class Fitter:
    """The model is in eval mode only inside `fit_pool`, never while the loader runs."""

    optimizer: ProjectedAdam  # Created for the first pool, like the next three.
    mask: Tensor | None
    grad_sum: Tensor
    flags: Tensor  # Whether any gradient was not zero, and whether any was not finite.

    def __init__(self, model: Any, settings: FitSettings, schedule: Schedule) -> None:
        self.session, self.settings, self.schedule = ModelSession(model), settings, schedule
        self.options = settings.options
        self.generator = create_generator(self.options.seed)
        self.global_seed = draw_key(self.generator)  # `apply` takes the first key for its own.
        self.placement_key = draw_key(self.generator)
        self.sample_shape: tuple[int, ...] | None = None

    def validate_shape(self, shape: Sequence[int]) -> None:
        """A patch needs the same channels in every batch, and an addend the same shape."""
        is_patch, sample_shape = self.settings.is_patch, tuple(shape[1:])
        if is_patch:
            patch.validate_patch_fits(int(self.settings.eps), shape)
        first = self.sample_shape = self.sample_shape or sample_shape
        if is_patch and first[0] != sample_shape[0]:
            raise ValueError(f"loader yields images of {first[0]} and {sample_shape[0]} channels")
        if not is_patch and first != sample_shape:
            raise ValueError(
                f"loader yields samples of the shapes {first} and {sample_shape}, but norm="
                f'{self.settings.norm!r} adds one tensor to all: resize them, or use norm="patch"'
            )

    def can_pool(self, pool: Batch, batch_size: int) -> bool:
        """Whether the loader's batches of `batch_size` samples may be joined into `pool`."""
        self.validate_shape(pool.images.shape)
        self.session.batch_size = batch_size
        spec = probe_batch(self.session, self.options, pool.images, self._get_model_kwargs(pool))
        self.session.batch_size = None
        return spec.is_independent

    def fit_pool(self, pool: Batch, on_progress: Callable[[int], object]) -> None:
        self.validate_shape(pool.images.shape)
        targets = self.settings.expand_targets(len(pool))
        arguments = BatchArguments(
            labels=pool.labels if targets is None else None,
            targets=targets,
            indices=pool.indices,
            model_kwargs=self._get_model_kwargs(pool),
        )
        call = self.session, self.options, pool.images, arguments, get_strategy(self.options)
        with open_context(*call, has_verdicts=False) as (context, inputs):
            engines, schedule = context.engines, self.schedule
            if not schedule.finished_count:
                self._initialize(context.codec)
                # It raises if the model's output is not finite.
                first_rows = slice(1 if engines.is_splittable else None)
                context.verifier.compute_clean_output(inputs.samples.select(first_rows))
            rows = torch.randperm(len(pool), generator=self.generator, device="cpu")
            rows = rows if engines.is_splittable else rows.sort().values
            while len(rows):
                count = engines.chunk_size
                if engines.is_splittable:
                    count = min(count, max(schedule.minibatch_size - schedule.pending_count, 1))
                samples = move_to_device(inputs.samples.select(rows[:count]), context.codec.device)
                try:
                    grad = self._compute_gradient(context, samples)
                except (RuntimeError, MemoryError) as error:
                    if not engines.recover(error):
                        raise
                    continue
                self._accumulate(grad)
                on_progress(len(samples))
                rows = rows[count:]

    def finish(self) -> Tensor:
        """Return the values: a patch's in whole 8-bit levels, so that a PNG holds them."""
        if self.schedule.pending_count:
            self._step()
        has_signal, has_nonfinite_gradient = self.flags.tolist()
        if has_nonfinite_gradient:
            warn_caller(
                "The model's output or gradient held NaN or inf for some samples, and those "
                "elements were left out of the fit: look for a square root, logarithm or division "
                "at zero.",
                MaskedGradientWarning,
            )
        elif not has_signal:
            warn_caller(
                "The gradient is masked (all zero) for every sample, so nothing was fitted. Wrap "
                "rounding and other flat steps in thundernna_ext.straight_through.",
                MaskedGradientWarning,
            )
        values, bounds = self.optimizer.values, self.options.bounds
        if self.settings.is_patch:
            return patch.convert_from_levels(patch.convert_to_levels(values, bounds), bounds)
        return values

    def _get_model_kwargs(self, pool: Batch) -> ModelKwargs | None:
        """A source without a sample count slices no argument."""
        arguments = self.options.model_kwargs
        return ModelKwargs(pool.indices, KwargsSource(dict(arguments), None)) if arguments else None

    def _initialize(self, codec: InputCodec) -> None:
        options, shape = self.options, tuple(codec.sample_shape)
        if self.settings.is_patch:
            shape = shape[0], int(self.settings.eps), int(self.settings.eps)
        values = torch.zeros(shape, dtype=codec.dtype, device=codec.device)
        if self.settings.is_patch:
            gray = values + sum(options.bounds) / 2
            self.optimizer = ProjectedAdam(gray, options.norm, options.eps, options.bounds)
        else:
            self.optimizer = ProjectedAdam(values, options.norm, options.eps)
        self.mask = None
        if options.mask is not None:
            self.mask = codec.align_features("mask", options.mask).bool()
        self.grad_sum, self.flags = values.clone(), values.new_zeros(2, dtype=torch.bool)
        if options.random_start:  # The task's loss has no gradient at the clean input.
            noise = torch.randn(shape, generator=self.generator, device="cpu").to(values)
            noise = noise if self.mask is None else noise * self.mask
            length = float(codec.threat_model.compute_distance(noise.view(1, -1))) or 1.0
            self.optimizer.move_(noise, _RANDOM_START_FRACTION * options.eps / length)

    def _compute_gradient(self, context: AttackContext, samples: Samples) -> Tensor:
        """Each sample's gradient for the values. It passes through the clipping to the bounds,
        since a value whose samples were all clipped could otherwise never return."""
        codec, engine, verifier = context.codec, context.engines.engine, context.verifier
        origin = codec.decode(samples.images).contiguous()
        if samples.labels is None:
            clean_output = engine.compute_output(origin.clone(), samples.model_kwargs)
            samples.labels = verifier.objective.predict(clean_output)
        values, placement = self.optimizer.values.to(origin), None
        if self.settings.is_patch:
            start = self.placement_key + self.schedule.finished_count
            keys = torch.arange(len(samples), device=origin.device) + start
            ranges = self.settings.transform_ranges
            placement = patch.Placement.draw(keys, values.shape[-1], origin, ranges)
            x = placement.paste_transformed(origin, values, codec.bounds)[0]
        else:
            x = codec.threat_model.clamp_(origin + values)
        objective = self._select_objective(verifier.objective)
        oracle = LossOracle(engine, objective, codec, verifier.validate_output)
        # `evaluate` would round `x` to the stored dtype, which under L2 costs a bisection.
        result = oracle.evaluate_once(BatchState.create(samples, origin, x, x, None), x, True)
        assert result.grad is not None
        self.flags[1] |= result.margin.isnan().any()
        return result.grad if placement is None else placement.compute_patch_gradient(result.grad)

    def _select_objective(self, objective: Objective) -> Objective:
        if not self.settings.anneals_target_loss:
            return objective.adapt_to_shared_perturbation()
        return type(objective)(partial(_compute_target_loss, self.schedule.progress**2), True)

    def _accumulate(self, grad: Tensor) -> None:
        self.flags[1] |= ~grad.sum().isfinite()
        grad = grad.nan_to_num(0, 0, 0)
        if self.options.task == "detection":  # Or the few patches that cover an object decide.
            grad = functional.normalize(grad.flatten(1), eps=1e-30).view_as(grad)
        self.grad_sum += grad.sum(0)
        self.schedule.pending_count += len(grad)
        if self.schedule.pending_count >= self.schedule.minibatch_size:
            self._step()

    def _step(self) -> None:
        grad, step_size = self.grad_sum / self.schedule.pending_count, self.options.step_size
        grad = grad if self.mask is None else grad * self.mask
        if step_size is None:
            step_size = DEFAULT_STEP_FRACTIONS[self.settings.norm] * self.options.eps
        self.flags[0] |= grad.any()
        self.optimizer.step_(grad, step_size * (1 - self.schedule.progress))
        self.grad_sum.zero_()
        self.schedule.finish_step()


def _compute_target_loss(log_odds_weight: float, logits: Tensor, targets: Tensor) -> Tensor:
    """Blends the target's logit, less the mean logit, with its log-odds. The log-odds also lower
    each image's own class, and until the target is close that term is noise between images."""
    mean = logits.where(logits.isfinite(), torch.nan).nanmean(1)
    log_odds = -compute_named_loss(logits, targets, None, "ce", True)
    return (gather_logits(logits, targets) - mean).lerp(log_odds, log_odds_weight)
