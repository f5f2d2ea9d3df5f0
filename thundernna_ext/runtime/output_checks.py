"""Checks that the labels belong to the item of the model's output that is being attacked."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..core.batch import move_to_device
from ..core.objectives.classification import get_classes
from ..core.state import Samples
from ..engines.selection import EngineSelector

# The first few samples clear an ordinary model. The rest run only if most of those are wrong.
_SAMPLE_COUNTS = (4, 32)


def validate_output_item(engines: EngineSelector, samples: Samples, labels: Any) -> None:
    """Raises if the model returns several candidates for logits, and `labels` fit only another."""
    adapter, spec = engines.adapter, engines.adapter.output_spec
    is_classifier = engines.options.objective_type.is_classifier and isinstance(labels, Tensor)
    if spec is None or not spec.has_alternatives or not is_classifier:
        return

    def iterate_inputs(count: int) -> Iterator[tuple[Tensor, Any]]:
        for start in range(0, count, engines.chunk_size):
            rows = slice(start, min(start + engines.chunk_size, count))
            part = move_to_device(samples.select(rows), adapter.device)
            yield engines.codec.stored_to_model_input(part.images), part.get_model_kwargs()

    classes = get_classes(labels)
    for count in dict.fromkeys(min(limit, len(classes)) for limit in _SAMPLE_COUNTS):
        if not count or adapter.validate_item(iterate_inputs(count), classes):
            return
