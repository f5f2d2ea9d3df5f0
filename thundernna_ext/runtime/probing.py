"""Gives a call its `ModelSpec`: from a probe wherever a verdict can depend on it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ..core.batch import move_to_device
from ..core.codec import InputCodec
from ..core.objectives.classification import get_classes
from ..core.options import AttackOptions
from ..core.state import Samples
from ..engines.cache import ModelCacheEntry, get_cache_entry
from ..models import ModelAdapter, ModelProbe

# A CPU call of fewer passes than this, on a model with more weights, cannot repay any set-up.
_MIN_PASS_COUNT, _MAX_WEIGHT_COUNT = 4, 1_000_000
_MIN_SAMPLE_COUNT, MAX_SAMPLE_COUNT = 2, 8  # A probe of a model that is not stock tests this many.
# Validate the labels on the first samples only, unless most of those are misclassified.
_LABEL_SAMPLE_COUNTS = (4, 32)


def load_inputs(codec: InputCodec, samples: Samples, rows: slice) -> tuple[Tensor, Any]:
    """The model's arguments for these samples."""
    images, kwargs = samples.images[rows], samples.model_kwargs
    kwargs = kwargs and move_to_device(kwargs.select(rows), codec.device)
    return codec.stored_to_model_input(images.to(codec.device).contiguous()), kwargs


def is_brief(adapter: ModelAdapter, codec: InputCodec, samples: Samples, pass_count: int) -> bool:
    """Whether a call without a verdict neither splits its batch nor rewrites the model. It then
    needs no probe, and its own first pass shows how to read the output."""
    inventory, options = adapter.inventory, codec.options
    if pass_count >= _MIN_PASS_COUNT or codec.device.type != "cpu" or samples.model_kwargs:
        return False
    is_whole = len(samples) <= (options.batch_size or len(samples))
    is_chain = (
        inventory.is_builtin and sum(map(Tensor.numel, inventory.parameters)) <= _MAX_WEIGHT_COUNT
    )
    return is_whole and options.engine in ("auto", "eager") and not is_chain


def reuse_spec(
    adapter: ModelAdapter, codec: InputCodec, samples: Samples
) -> ModelCacheEntry | None:
    """For a call without a verdict: takes an earlier call's spec, or else probes and stores one.
    A model that is not stock must first confirm it on one pass. Returns the cache entry."""
    inventory, key = adapter.inventory, _get_key(adapter, codec, len(samples) > 1)
    if samples.model_kwargs is not None or adapter.has_inference_tensors:
        probe_spec(adapter, codec, samples, _MIN_SAMPLE_COUNT, False)
        return None
    probe = None if inventory.is_stock else ModelProbe(adapter)
    if probe is not None:
        probe.try_pass(load_inputs(codec, samples, slice(1)), records=True)
    entry, observed = get_cache_entry(adapter), adapter.spec
    spec = entry.specs.get(key)
    if spec and (probe is None or (probe.draws == [False] and observed.output == spec.output)):
        adapter.spec = (
            spec if probe is None else replace(spec, is_differentiable=observed.is_differentiable)
        )
        return entry
    if probe is not None:
        probe.attributes.restore()
    probe_spec(adapter, codec, samples, _MIN_SAMPLE_COUNT, False)
    if not adapter.spec.is_randomized:
        entry.specs[key] = replace(adapter.spec, unregistered_modules=())
    return entry


def probe_spec(
    adapter: ModelAdapter, codec: InputCodec, samples: Samples, sample_count: int, adapts: bool
) -> None:
    """Probes once for each session and input shape, on one sample if the model is stock and else on
    up to `sample_count`. `adapts` also finds the model's defenses."""
    specs, count = adapter.session.specs, len(samples)
    key = _get_key(adapter, codec, count > 1)
    if spec := specs.get(_get_key(adapter, codec, True)) or specs.get(key):
        adapter.adopt_spec(spec)
        return
    max_size = codec.options.batch_size or 2**62
    own_rows = slice(min(adapter.session.batch_size or count, max_size))
    ModelProbe(adapter, adapts).run(
        load_inputs(codec, samples, slice(None, None, -(-count // MAX_SAMPLE_COUNT))),
        partial(load_inputs, codec, samples, own_rows),
        max_size if count > 1 else 1,
        1
        if adapter.inventory.is_stock
        else min(max(sample_count, _MIN_SAMPLE_COUNT), MAX_SAMPLE_COUNT),
    )
    specs[key] = adapter.spec
    _validate_problem_type(adapter, codec.options)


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
    return codec.shape_key, codec.device, adapter.dtype, adapter.kind, output, can_mix
