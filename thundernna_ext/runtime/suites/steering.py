"""The gradients that a suite can follow. The caller's model confirms every success."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...models import ModelAdapter
from ...models.early_logits import read_early_logits
from ...models.generators import get_generator_states, set_generator_states
from ..context import AttackContext
from ..probing import load_inputs
from .base import SuiteState

STRAIGHT_THROUGH, EARLY_LOGITS, SURROGATE = "straight-through ", "early-logit ", "surrogate "
_MIN_COSINE = 1 - 1e-4  # Between logits that differ only by a temperature and by rounding.
_STRAIGHT_THROUGH_NOTE = (
    "The model was also attacked with a straight-through gradient, and the unmodified model "
    "confirmed each success."
)
_EARLY_LOGITS_NOTE = (
    "The model post-processes or detaches the logits of its last linear layer. It was also "
    "attacked through those logits, and the whole model confirmed each success."
)


class Steering(NamedTuple):
    prefix: str  # Of its stages' names.
    context: AttackContext
    condition: Tensor  # The samples to which it applies.


def iterate_steerings(state: SuiteState) -> Iterator[Steering]:
    """The model's own gradient, then each substitute that it needs or was given. Each is prepared
    only once the caller has attacked with those before it, and only if there are survivors."""
    context, spec = state.context, state.context.spec
    is_any, innermost = torch.ones_like(state.outcome.success), context
    surrogates = [Steering(SURROGATE, context.surrogate, is_any)] if context.surrogate else []
    if surrogates and context.options.max_queries:  # Its steps cost no queries.
        yield surrogates.pop()
    if spec.is_differentiable is not False:
        yield Steering("", context, is_any)
    has_scores = not spec.is_label_only
    if (spec.obstacles or spec.has_missing_gradient) and has_scores:
        adapter = _probe(state, _read_straight_through, context)
        if adapter is not None:
            innermost = context.steer_with(adapter, False)
            context.notes[_STRAIGHT_THROUGH_NOTE] = None
            yield Steering(STRAIGHT_THROUGH, innermost, is_any)
    if state.verifier.objective.is_classifier and has_scores:
        adapter = _probe(state, read_early_logits, innermost)
        if adapter is not None:
            early = context.steer_with(adapter, True)
            if (is_processed := _find_processed(state, early)).any():
                context.notes[_EARLY_LOGITS_NOTE] = None
                yield Steering(EARLY_LOGITS, early, is_processed)
    yield from surrogates


def _probe(
    state: SuiteState, read: Callable[..., ModelAdapter | None], context: AttackContext
) -> ModelAdapter | None:
    """Calls `read` on the first survivor, or on the whole batch if the model needs it."""
    index = state.find_survivors(pass_count=4)
    if not len(index):
        return None
    samples = state.samples.select(index[:1] if context.engines.is_splittable else index)
    with state.verifier.charge_passes(samples):
        return read(context.engines.adapter, *load_inputs(context.codec, samples, slice(None)))


def _read_straight_through(adapter: ModelAdapter, x: Tensor, kwargs: Any) -> ModelAdapter | None:
    adapter = adapter.with_surrogate_gradients()
    adapter(x.detach().requires_grad_(), kwargs)
    return adapter if adapter.spec.is_differentiable else None


def _find_processed(state: SuiteState, early: AttackContext) -> Tensor:
    """The survivors whose output is not a positive multiple of the early logits, on the clean input
    and the best one together."""
    verifier, index = state.verifier, state.find_survivors(pass_count=6)
    is_processed = torch.zeros_like(state.outcome.success)
    if not len(index):
        return is_processed
    samples, device = state.samples.select(index), early.codec.device
    outputs = []
    for images in (samples.images, state.outcome.adversarial[index]):
        generators = verifier.is_randomized and get_generator_states(device)
        scores = early.compute_scores(images, samples)
        if generators:  # Both passes make the same draws.
            set_generator_states(generators, device)
        outputs.append(torch.stack([scores, verifier.compute_reference_output(images, samples)]))
    logits = torch.stack(outputs, 2).double()  # [2, N, 2, C]
    logits = (logits - logits.mean(3, keepdim=True)).flatten(2)
    is_multiple = torch.cosine_similarity(logits[0], logits[1], 1, 1e-300) >= _MIN_COSINE
    # Two logits at one point are always a multiple of any others.
    has_no_progress = ~(state.outcome.best_margin > state.outcome.initial_margin)[index]
    is_equal = logits[0].isclose(logits[1], 0.01).all(1)
    is_processed[index] = ~is_equal & (has_no_progress | ~is_multiple)
    if state.context.spec.is_differentiable is False:  # Even equal logits add a gradient.
        is_processed[index] |= ~state.outcome.has_signal[index]
    return is_processed
