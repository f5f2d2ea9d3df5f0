"""`surrogate=`: another model, whose gradients steer while the caller's own gives the verdicts."""

from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor

from ..engines.selection import EngineSelector
from ..models import ModelAdapter, ModelSession
from .context import AttackContext, select_eot_samples
from .cuda_graphs import GraphSession
from .probing import MAX_SAMPLE_COUNT, probe_spec


def open_surrogate(context: AttackContext, stack: ExitStack, is_training: bool) -> AttackContext:
    """Tests the surrogate as any model is, and keeps it in eval mode until `stack` closes."""
    options, codec, samples = context.options, context.codec, context.engines.samples
    target = context.engines.adapter
    session = target.session.surrogate = target.session.surrogate or ModelSession(options.surrogate)
    try:
        adapter = ModelAdapter(session, samples.images, "auto", target.kind)
        if adapter.device != codec.device:
            raise ValueError(f"surrogate is on {adapter.device} and model is on {codec.device}")
        stack.enter_context(adapter.open_scope(is_training, options.engine == "compile"))
        probe_spec(adapter, codec, samples, MAX_SAMPLE_COUNT, False)
    except Exception as error:
        error.add_note("This is about surrogate=, which takes the same inputs as the model.")
        raise
    _validate_surrogate(adapter, target, samples.labels)
    engines = EngineSelector(adapter, codec, samples)
    engines.is_splittable &= context.engines.is_splittable
    engines.warnings, graphs = context.engines.warnings, GraphSession(engines)
    stack.callback(graphs.close)
    eot_samples = select_eot_samples(options, adapter.spec.is_randomized)
    return replace(
        context, engines=engines, graphs=graphs, eot_samples=eot_samples, has_own_scores=True
    )


def _validate_surrogate(adapter: ModelAdapter, target: ModelAdapter, labels: object) -> None:
    if adapter.spec.is_differentiable is False:
        raise ValueError(
            "surrogate has no gradient: pass a differentiable model, such as the float or "
            "undefended twin, or an ONNX graph that was converted to torch"
        )
    own, other = adapter.spec.output, target.spec.output
    assert own is not None and other is not None
    counts = [max(each.column_count, 2) for each in (own, other)]
    if other.is_index:  # The labels give a lower bound on its class count.
        counts[1] = max(counts[0], int(labels.max()) + 1 if isinstance(labels, Tensor) else 0)
    if counts[0] != counts[1]:
        raise ValueError(
            f"surrogate has {counts[0]} classes and model has {counts[1]}: both must have the same "
            "classes in the same order"
        )
