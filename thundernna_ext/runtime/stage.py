"""One run of one method, repeated where a fast engine may have cost a success."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..core.batch import find_indices
from ..core.errors import logger
from ..core.options import AttackOptions
from ..core.oracle import LossVariant
from ..core.state import Samples
from ..methods import Method, select_method
from .context import AttackContext
from .outcome import Outcome
from .slots import SlotLoop

# A 16-bit run is near the boundary if its margin is within this fraction of its progress from zero,
# plus a multiple of the largest error that the engine's logits showed beside the model's.
_NEAR_BOUNDARY_FRACTIONS = {"bfloat16": 0.2, "mixed": 0.2, "float16": 0.02}
_ERROR_MULTIPLE = 4
# float16 has the mantissa of TF32. Without a verdict, an error under this fraction of the progress
# is not worth a repetition.
_NEGLIGIBLE_FLOAT16_ERROR = 0.01


@dataclass
class Stage:
    """With early stopping every outcome has a verdict. A sample that ran out of steps has that of
    its best point if `samples.clean_verdict` is None, and else that clean verdict."""

    context: AttackContext
    options: AttackOptions  # With `steps` and `random_start` resolved.
    samples: Samples
    restart: int = 0  # Selects the random numbers.
    expects_early_success: bool = False  # Most samples are likely to be fooled by the first step.
    quorum: float | None = None  # If set, every outcome has a verdict; see `Verifier.verify`.
    method_type: type[Method] | None = None  # Replaces the one that `options` names.
    losses: tuple[LossVariant, ...] = ()  # Those that `samples.loss_index` selects.

    def run(self) -> Outcome:
        context, options = self.context, self.options
        method_type = self.method_type or select_method(options)
        if method_type.compares_outputs or not method_type.gradient_passes_per_step:
            context = context.full_precision
        engines = context.engines
        is_fast = engines.engine is not engines.reference
        arguments = self.restart, self.expects_early_success, method_type, self.losses
        loop = SlotLoop(context, options, self.samples, *arguments)
        outcome = loop.run()
        is_low_precision = engines.is_low_precision and not loop.objective.ranks_by_loss
        has_margin = loop.method.scores_last_point
        if outcome.verdict is None and self.quorum is not None:
            self._verify_(outcome, self.quorum, is_low_precision and not has_margin)
            has_margin = True
        is_unsound = self._find_unsound(outcome) if is_fast else None
        if is_unsound is None or not is_unsound.all():
            for name, precision in loop.engine_labels:
                context.engine_names[name] = context.precisions[precision] = None
        if is_unsound is not None:
            logger.info("%d samples had no finite gradient on a fast engine", is_unsound.sum())
            self._repeat_(outcome, is_unsound, context.reference)
        if is_low_precision and has_margin and engines.is_low_precision:
            is_near = self._find_near_boundary(outcome)
            if is_near.any():
                self._repeat_(outcome, is_near, context.full_precision)
        return outcome

    def _verify_(self, outcome: Outcome, quorum: float, needs_margin: bool) -> None:
        verifier, samples, output = self.context.verifier, self.samples, None
        if needs_margin and not (verifier.is_randomized or self.context.has_own_scores):
            output = verifier.compute_reference_output(outcome.adversarial, samples)
            outcome.best_margin = verifier.objective.compute_margin(output, samples.labels).double()
        self.context.verify_outcome_(samples, outcome, output, quorum)

    def _find_unsound(self, outcome: Outcome) -> Tensor | None:
        """The samples for which a fast engine overflowed or found no gradient, if there are any.
        Only the model itself may make a sample look masked."""
        is_sound = outcome.has_signal > (
            outcome.has_nonfinite_output | outcome.has_nonfinite_gradient
        )
        if is_sound.all():
            return None
        if outcome.verdict is not None:
            outcome.has_nonfinite_gradient &= ~outcome.success
            is_sound |= outcome.success
        is_unsound = ~is_sound & (self.samples.eps > 0) & self.context.can_afford(self.samples)
        return is_unsound if is_unsound.any() else None

    def _find_near_boundary(self, outcome: Outcome) -> Tensor:
        engines, margin = self.context.engines, outcome.best_margin
        progress = (margin - outcome.initial_margin).clamp_min(0)
        tolerance = _NEAR_BOUNDARY_FRACTIONS[engines.precision] * progress
        tolerance += _ERROR_MULTIPLE * (error := engines.get_output_error())
        if engines.precision == "float16" and outcome.verdict is None:
            tolerance *= error > _NEGLIGIBLE_FLOAT16_ERROR * progress
        if outcome.verdict is None or self.context.has_own_scores:
            return (margin.abs() < tolerance) & (outcome.verdict is None or ~outcome.success)
        return (margin > -tolerance) & ~outcome.success

    def _repeat_(self, outcome: Outcome, condition: Tensor, context: AttackContext) -> None:
        """The same run in `context` replaces this one's results, and adds to its passes."""
        index = find_indices(condition)
        repeated = replace(self, context=context, samples=self.samples.select(index)).run()
        repeated.gradient_passes = repeated.gradient_passes + outcome.gradient_passes[index]
        repeated.forward_passes = repeated.forward_passes + outcome.forward_passes[index]
        outcome.assign_(index, repeated)
