"""The inner maximization of TRADES: KL(clean output || perturbed output)."""

from dataclasses import replace

from torch import Tensor

from ..core.objectives.classification import ClassificationObjective
from ..core.options import AttackOptions
from ..core.state import Samples
from ..methods import METHODS
from .context import AttackContext
from .outcome import Outcome
from .single_method import MethodStrategy


def compute_divergence(logits: Tensor, clean_probabilities: Tensor) -> Tensor:
    """KL(clean || perturbed) for each sample, plus the constant entropy of the clean output."""
    return -(clean_probabilities * logits.log_softmax(1).clamp_min(-1e30)).sum(1)


class DivergenceObjective(ClassificationObjective):
    """Labels are the clean probabilities. No point is a success, so the highest loss wins."""

    def compute_margin(self, output: Tensor, labels: Tensor) -> Tensor:
        return output.new_full(output.shape[:1], -1.0)

    def is_adversarial(self, output: Tensor, labels: Tensor) -> Tensor:
        return self.compute_margin(output, labels) >= 0


def _compute_clean_logits(context: AttackContext, samples: Samples) -> Tensor:
    """These only steer the attack, so the fast engine may compute them."""
    engines = context.engines
    if engines.engine is not engines.reference and len(samples) <= engines.chunk_size:
        try:
            x = context.codec.decode(samples.images)
            logits = engines.engine.compute_output(x, samples.model_kwargs)
        except (RuntimeError, MemoryError) as error:
            if not engines.recover(error):
                raise
        else:
            if logits.isfinite().all():
                return logits
    return context.verifier.compute_clean_output(samples)


class TradesStrategy(MethodStrategy):
    def __init__(self, options: AttackOptions) -> None:
        method = METHODS.get(options.method)
        if method is None or method.target_count or method.own_loss:
            raise ValueError(
                f'recipe="trades" requires a method that maximizes a given loss, such as "pgd", '
                f"got {options.method!r}"
            )
        super().__init__(options.method)

    def run(self, context: AttackContext, samples: Samples, has_verdicts: bool) -> Outcome:
        verifier = context.verifier
        context.options.loss = compute_divergence
        verifier.objective = DivergenceObjective(compute_divergence, False)
        clean_probabilities = _compute_clean_logits(context, samples).softmax(1)
        return super().run(context, replace(samples, labels=clean_probabilities), has_verdicts)
