"""Gives a call its `ModelSpec`: from a probe wherever a verdict can depend on it."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..core.batch import move_to_device
from ..core.codec import InputCodec
from ..core.objectives.classification import get_classes
from ..core.options import AttackOptions
from ..core.state import Samples
from ..engines.cache import ModelCacheEntry, get_cache_entry
from ..models import ModelAdapter, ModelSpec, probe_model

# A CPU call of fewer passes than this, on a model with more weights, cannot repay any set-up.
_MIN_PASS_COUNT, _MAX_WEIGHT_COUNT = 4, 1_000_000
# Validate the labels on the first samples only, unless most of those are misclassified.
_LABEL_SAMPLE_COUNTS = (4, 32)


def load_inputs(codec: InputCodec, samples: Samples, rows: slice) -> tuple[Tensor, Any]:
    """The model's arguments for these samples."""
    images, kwargs = samples.images[rows], samples.model_kwargs
    kwargs = kwargs and move_to_device(kwargs.select(rows), codec.device)
    return codec.stored_to_model_input(images.to(codec.device).contiguous()), kwargs


def assume_spec(
    adapter: ModelAdapter, codec: InputCodec, samples: Samples, pass_count: int
) -> ModelCacheEntry | None:
    """For a call without a verdict: reuses an earlier call's spec, and returns the cache entry that
    held it. A brief call needs none, since it neither splits its batch nor rewrites the model."""
    inventory, options, kwargs = adapter.inventory, codec.options, samples.model_kwargs
    if kwargs is not None:
        return None
    is_brief = codec.device.type == "cpu" and pass_count < _MIN_PASS_COUNT
    if is_brief and options.engine in ("auto", "eager"):
        is_small = sum(map(Tensor.numel, inventory.parameters)) <= _MAX_WEIGHT_COUNT
        if not (inventory.is_builtin and is_small):
            adapter.assume_spec(ModelSpec())
            return None
    if adapter.has_inference_tensors or not inventory.modules:
        return None
    entry = get_cache_entry(adapter)
    spec = entry.specs.get(_get_key(adapter, codec, len(samples) > 1))
    if spec and (inventory.is_stock or not inventory.has_hooks()):
        adapter.assume_spec(spec)
    return entry


def probe_spec(
    adapter: ModelAdapter, codec: InputCodec, samples: Samples, repeat_count: int, adapts: bool
) -> None:
    """Probes once for each session and input shape. `adapts` also finds the model's defenses."""
    specs, is_batch = adapter.session.specs, len(samples) > 1
    key = _get_key(adapter, codec, is_batch)
    if spec := specs.get(_get_key(adapter, codec, True)) or specs.get(key):
        return adapter.adopt_spec(spec)
    max_size = codec.options.batch_size or 2**62
    own_size = min(adapter.session.batch_size or len(samples), max_size)
    specs[key] = probe_model(
        adapter,
        lambda count: load_inputs(codec, samples, slice(count)),
        own_size,
        max_size if is_batch else 1,
        repeat_count,
        adapts,
    )
    return _validate_problem_type(adapter, codec.options)


def _validate_problem_type(adapter: ModelAdapter, options: AttackOptions) -> None:
    """A transformers model declares its task. With one output it is a binary classifier anyway."""
    if not options.objective_type.is_classifier or options.output == "logits":
        return
    for config in (vars(module).get("config") for module in adapter.inventory.modules):
        problem_type = getattr(config, "problem_type", None)
        if (
            problem_type in ("multi_label_classification", "regression")
            and getattr(config, "num_labels", 1) > 1
        ):
            raise ValueError(
                f"The model's configuration has problem_type={problem_type!r}. From Python, pass "
                'task="multilabel" or task="custom"; if it has one class a sample, output="logits"'
            )


def store_spec(adapter: ModelAdapter, codec: InputCodec, samples: Samples, entry: Any) -> None:
    inventory = adapter.inventory
    if not adapter.spec.is_randomized and (inventory.is_stock or not inventory.has_hooks()):
        entry.specs[_get_key(adapter, codec, len(samples) > 1)] = adapter.spec


def validate_output_item(
    adapter: ModelAdapter, codec: InputCodec, samples: Samples, labels: Any, chunk_size: int
) -> None:
    """Raises if the model returns several candidates for logits, and `labels` fit only another."""
    is_classifier = codec.options.objective_type.is_classifier and isinstance(labels, Tensor)
    if not (is_classifier and adapter.spec.output and adapter.spec.output.has_alternatives):
        return

    def iterate_inputs(count: int) -> Iterator[tuple[Tensor, Any]]:
        for start in range(0, count, chunk_size):
            yield load_inputs(codec, samples, slice(start, min(start + chunk_size, count)))

    for count in dict.fromkeys(min(limit, len(labels)) for limit in _LABEL_SAMPLE_COUNTS):
        if adapter.check_labels(iterate_inputs(count), get_classes(labels)):
            return


def _get_key(adapter: ModelAdapter, codec: InputCodec, is_batch: bool) -> tuple[Any, ...]:
    can_mix = is_batch and codec.options.batch_size != 1
    output = callable(adapter.output) or adapter.output
    return codec.sample_shape, codec.device, adapter.dtype, adapter.kind, output, can_mix
