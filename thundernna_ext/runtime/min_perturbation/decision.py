"""The smallest perturbation from labels alone."""

from dataclasses import replace

import torch

from ...core.batch import find_indices
from ...core.state import Samples
from ...methods.decision import Decision, MinNormDecision, NearestPoint
from ..context import AttackContext
from ..outcome import Outcome
from ..stage import Stage

# The nearest query may be adversarial only by a rounding error of the engine or of its batch size.
# These multiples of its perturbation are tried in turn, until the caller's model confirms one.
_SCALES = (1.001, 1.0, 1.02, 1.25)


def search_labels_(context: AttackContext, samples: Samples, outcome: Outcome) -> None:
    """Updates the unperturbed `outcome` for the samples that are not yet a success. No result is
    further than `samples.eps`, and `samples.clean_verdict` must be set."""
    codec, verifier, options = context.codec, context.verifier, context.options
    options = replace(options, method="decision", steps=options.steps or Decision.default_steps)
    Decision.validate_options(options)
    if not len(index := find_indices(~outcome.success)):
        return
    samples = samples.select(index)
    unlimited = replace(samples, eps=torch.zeros_like(samples.eps))
    with verifier.reserve_verdicts(1):  # With the usual reserve, one for each of `_SCALES`.
        work = Stage(context, options, unlimited, method_type=MinNormDecision).run()
    outcome.add_work_(index, work)
    nearest: NearestPoint = work.method_result
    origin = codec.decode(samples.images)
    for scale in _SCALES:
        rows = find_indices(~outcome.success[index] & nearest.distance.isfinite())
        if not len(rows):
            break
        part, point = samples.select(rows), nearest.select(rows)
        x = codec.threat_model.clamp_(origin[rows].lerp(point.x, scale))
        images = codec.encode(x, origin[rows], replace(part, eps=point.distance * scale))
        inside = find_indices(codec.compute_distance(images, part.images) <= part.eps)
        if not len(inside):
            continue
        part = replace(part, images=images).select(inside)
        found = Outcome.create_unperturbed(part, verifier.verify(part.images, part))
        outcome.forward_passes[index[rows[inside]]] += verifier.passes_per_verdict
        outcome.take_points_(index[rows[inside]], found, found.success)
    assert outcome.attack_index is not None
    outcome.attack_index[index[outcome.success[index]]] = context.get_attack_index("decision")
