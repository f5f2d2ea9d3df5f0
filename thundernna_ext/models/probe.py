"""Tests what a model does, on a few passes of one or two samples."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from .._native.private_api import pytree, run_backward
from ..core.batch import select_rows
from ..core.errors import is_foreign_error, is_out_of_memory, logger
from ..core.model_kwargs import ModelKwargs
from .adapter import ModelAdapter
from .dependence import DependenceTracker
from .generators import get_generator_states, set_generator_states
from .gradients import is_gradient_refusal
from .spec import ModelSpec, Obstacle
from .state import AttributeSnapshot, ModelStateError

# Relative differences between two outputs: that of the same kernels, whose order of summation may
# vary on a GPU, and that of other kernels, which another batch size selects.
_REPEAT_TOLERANCE, _KERNEL_TOLERANCE = 1e-4, 0.05
_DRAW_REPEAT_COUNT = 64  # Passes that must agree if a global generator advanced during the first.
_TRIAL_COUNT = 8  # Passes that tell a cause from a rare random draw.
_LAYOUT_SAMPLE_COUNT = 16

Batch = tuple[Tensor, ModelKwargs | None]


def probe_model(
    adapter: ModelAdapter,
    load_batch: Callable[[int], Batch],
    own_size: int,
    max_size: int,
    repeat_count: int = 1,
    finds_obstacles: bool = False,
) -> ModelSpec:
    """Sets `adapter.spec`, inside the adapter's scope.

    Args:
        load_batch: Maps n to the model's input for at most the first n samples.
        own_size: The size of the caller's own batch, for a model that accepts no other.
        max_size: The most samples that the model will see at once.
        repeat_count: Further passes for a model that is not stock, and may have its own generator.
    """
    scope = adapter.scope
    assert scope is not None
    probe = _Probe(adapter, finds_obstacles and not adapter.inventory.is_builtin)
    scope.attributes = probe.attributes
    x, kwargs = load_batch(_LAYOUT_SAMPLE_COUNT)
    if kwargs is not None and kwargs.source.layout is None:
        probe.select_layout(x, kwargs, max(max_size, 3))
    pair = _create_pair(x, kwargs)
    batch = pair if max_size > 1 else select_rows((x, kwargs), slice(1))
    limits, first = adapter.inventory.batch_size_limits, probe.try_pass(batch, records=True)
    if isinstance(first, Exception):  # If the model refuses the next batch too, the caller sees it.
        logger.info("The model refused a probe of %d samples: %s", len(batch[0]), first)
        probe.attributes.restore()
        if is_out_of_memory(first):
            batch = select_rows(pair, slice(1))
        elif limits == adapter.inventory.batch_size_limits:
            batch = load_batch(own_size) if batch is pair else pair
        first = adapter(batch[0].detach().requires_grad_(), batch[1])
    findings = probe.compare_passes(batch, first, batch is pair, repeat_count)
    scope.check_state()
    scope.attributes = None
    modules = tuple(scope.unregistered_modules)
    adapter.spec = replace(adapter.spec, unregistered_modules=modules, **findings)
    return adapter.spec


def _get_float_tensors(output: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(output)
    if not isinstance(output, Tensor):
        leaves += [value for leaf in leaves for value in getattr(leaf, "__dict__", {}).values()]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _compute_difference(actual: Any, expected: Any) -> float:
    """Relative to the size of `expected`; infinite if a pass failed or the shapes differ."""
    if isinstance(actual, Exception) or isinstance(expected, Exception):
        return math.inf
    differences = [0.0]
    for pair in zip(_get_float_tensors(actual), _get_float_tensors(expected), strict=False):
        if pair[0].shape != pair[1].shape:
            return math.inf
        if not torch.equal(*pair):
            first, second = (tensor.detach().nan_to_num(0, 0, 0) for tensor in pair)
            differences.append(
                float((first - second).abs().max() / second.abs().max().clamp_min(1e-30))
            )
    return max(differences)


def _create_pair(x: Tensor, kwargs: ModelKwargs | None) -> Batch:
    """Two samples, of which the second dominates no statistic of the batch."""
    rows = torch.tensor([0, len(x) - 1], device=x.device)
    if x.dim() == 2:  # Features have ranges of their own, so both samples are real.
        rows = x.abs().amax(1).argsort(descending=True)[rows]
        return x[rows], select_rows(kwargs, rows)
    dimmed = x[0].lerp(((x[0].min() + x[0].mean()) / 2).expand_as(x[0]), 0.5)
    return torch.stack([x[0], dimmed]), select_rows(kwargs, rows)


class _Probe:
    def __init__(self, adapter: ModelAdapter, finds_obstacles: bool) -> None:
        self.adapter, self.finds_obstacles = adapter, finds_obstacles
        self.tolerance = max(_REPEAT_TOLERANCE, 4 * torch.finfo(adapter.dtype).eps)
        self.generator_states = get_generator_states(adapter.device)
        self.obstacles: set[Obstacle] = set()
        self.attributes = AttributeSnapshot()
        if not adapter.inventory.is_stock:
            owner = getattr(adapter.model, "__self__", adapter.model)
            is_holder = hasattr(owner, "__dict__") and not isinstance(owner, nn.Module | type)
            self.attributes.add_modules(adapter.inventory.modules + [owner] * is_holder)

    def try_pass(self, batch: Batch, records: bool = False, adapter: Any = None) -> Any:
        """The logits, or the exception with which the model refuses such a batch."""
        try:
            with torch.set_grad_enabled(records):
                return (adapter or self.adapter)(
                    batch[0].detach().requires_grad_(records), batch[1]
                )
        except Exception as error:
            is_refusal = isinstance(
                error, RuntimeError | IndexError | ValueError | AssertionError | MemoryError
            )
            if isinstance(error, ModelStateError) or not (is_refusal or is_foreign_error(error)):
                raise
            return error.with_traceback(None)

    def select_layout(self, x: Tensor, kwargs: ModelKwargs, max_size: int) -> None:
        """An argument is per-sample if, sliced, it gives some samples their rows of the batch."""
        source, differences = kwargs.source, {}
        layouts, count = list(source.iterate_layouts()), source.sample_count or 0
        source.layout = layouts[0]
        if len(layouts) == 1 or count == 1:
            return
        indices = torch.arange(min(count, _LAYOUT_SAMPLE_COUNT, max_size), device=x.device)
        batch = x[indices % len(x)], ModelKwargs(indices * (count - 1) // indices[-1], source)
        subsets = indices[1:].flip(0), indices[:-1][:2]
        for source.layout in layouts:
            self.adapter.spec = ModelSpec()
            if isinstance(whole := self.try_pass(batch), Exception):
                continue
            parts = ((self.try_pass(select_rows(batch, i)), select_rows(whole, i)) for i in subsets)
            differences[source.layout] = max(starmap(_compute_difference, parts))
            if differences[source.layout] <= self.tolerance:
                break
        # Noise, or a statistic of the batch, leaves a difference under every layout.
        limit = 2 * min(differences.values(), default=0)
        source.layout = next((k for k, value in differences.items() if value <= limit), layouts[0])
        self.adapter.spec = ModelSpec()

    def compare_passes(self, batch: Batch, first: Any, is_pair: bool, repeat_count: int) -> Any:
        """The fields of the spec that follow from `first`, the output for `batch`."""
        draws = get_generator_states(self.adapter.device) != self.generator_states
        if draws and repeat_count:
            repeat_count = _DRAW_REPEAT_COUNT
        elif self.adapter.inventory.is_stock:
            repeat_count = 0
        rows = slice(1, 2) if is_pair else slice(None)
        subset, expected = select_rows(batch, rows), select_rows(first, rows)
        output = self._observe_pass(subset)
        difference, min_size = _compute_difference(output, expected), 1
        is_match = difference <= self.tolerance
        if is_pair and isinstance(output, Exception):  # As after a bare squeeze().
            difference, min_size = 0, 2
        doubled = select_rows(subset, batch[0].new_zeros(2, dtype=torch.int64))
        if is_pair and not is_match and difference <= _KERNEL_TOLERANCE:
            subset, output = doubled, self._observe_pass(doubled)
            is_match = _compute_difference(select_rows(output, rows), expected) <= self.tolerance
        if not is_match:
            subset, output, repeat_count = batch, first, max(repeat_count, _TRIAL_COUNT)
        repeats = (_compute_difference(self.try_pass(subset), output) for _ in range(repeat_count))
        is_repeatable = all(each <= self.tolerance for each in repeats)
        if not is_repeatable:
            self._refuse_state(batch)
            is_match = not is_pair or not self._mixes_samples(batch, doubled)
        return {
            "is_independent": is_match and (is_pair or len(batch[0]) == 1),
            "is_randomized": not is_repeatable,
            "draws_random_numbers": draws,
            "min_batch_size": min_size if is_match else 1,
            "obstacles": frozenset(self.obstacles),
        }

    def _observe_pass(self, batch: Batch) -> Any:
        """`try_pass`, which also finds the obstacles between the input and the output."""

        def run_tracked(model: Any, x: Tensor, /, **kwargs: Any) -> Any:
            tracker = DependenceTracker(self.adapter.inventory, x)

            def collect_obstacles(output: Any) -> Any:
                self.obstacles.update(*map(tracker.get_obstacles, _get_float_tensors(output)))
                return output

            return tracker.run(partial(model, **kwargs), collect_obstacles)

        if self.finds_obstacles:
            tracked = self.adapter.wrap_model(lambda model: partial(run_tracked, model), True)
            output = self.try_pass(batch, True, tracked)
            if not (isinstance(output, Exception) and is_gradient_refusal(output)):
                return output
            self.obstacles.add(Obstacle("an operation that refuses gradients", False))
        return self.try_pass(batch)

    def _replay(self, batch: Batch, resets_attributes: bool = True) -> Any:
        """The last sample's output, with the random numbers of the first pass."""
        if resets_attributes:
            self.attributes.restore()
        set_generator_states(self.generator_states, self.adapter.device)
        return select_rows(self.try_pass(batch), slice(-1, None))

    def _changes_output(self, batch: Batch, replay_variant: Callable[[], Any]) -> bool:
        """Whether in every trial two replays of `batch` agree, and the variant differs."""
        for _ in range(_TRIAL_COUNT):
            first = self._replay(batch)
            difference = _compute_difference(self._replay(batch), first)
            if not difference <= self.tolerance < _compute_difference(replay_variant(), first):
                return False
        return True

    def _refuse_state(self, batch: Batch) -> None:
        is_stateful = self._changes_output(batch, partial(self._replay, batch, False))
        if is_stateful and (names := self.attributes.restore()):
            raise ModelStateError(
                f"The model keeps state from one pass to the next ({', '.join(names[:3])}), so its "
                "output depends on earlier inputs. The state was restored. Reset it at the start "
                "of forward, or pass a function that resets it and calls the model."
            )

    def _mixes_samples(self, pair: Batch, doubled: Batch) -> bool:
        """For a randomized model, whose own generator cannot be replayed."""
        if self._changes_output(pair, partial(self._replay, doubled)):
            return True
        x = pair[0].detach().requires_grad_()
        outputs = tuple(
            t[1] for t in _get_float_tensors(self.adapter(x, pair[1])) if t.requires_grad
        )
        grad = (
            run_backward(outputs, tuple(map(Tensor.detach, outputs)), x, False) if outputs else None
        )
        return grad is not None and bool(grad[0].nan_to_num().any())
