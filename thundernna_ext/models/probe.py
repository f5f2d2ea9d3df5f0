"""Tests what a model does, on a few passes of a few samples."""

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
from ..core.boxes import get_comparable_output
from ..core.errors import is_foreign_error, is_out_of_memory, logger
from ..core.model_kwargs import ModelKwargs
from .adapter import ModelAdapter
from .attributes import AttributeSnapshot
from .dependence import DependenceTracker
from .generators import get_generator_states, set_generator_states
from .gradients import is_gradient_refusal
from .spec import Obstacle
from .state import ModelStateError

# Relative differences between two outputs: that of the same kernels, whose order of summation may
# vary on a GPU, and that of other kernels, which another batch size selects.
_REPEAT_TOLERANCE, _KERNEL_TOLERANCE = 1e-4, 0.1
_MASK_MAGNITUDE = 1e4  # A larger logit rules a class out, and is no measure of the others.
_TRIAL_COUNT = 8  # Passes that tell a cause from a rare random draw.
_LAYOUT_SAMPLE_COUNT = 16
# What a model, or the reading of its output, raises for a batch of a size that it cannot take.
_REFUSALS = RuntimeError, IndexError, ValueError, AssertionError, MemoryError

Batch = tuple[Tensor, ModelKwargs | None]


class ModelProbe:
    """Fills `adapter.spec`, inside the adapter's scope."""

    def __init__(self, adapter: ModelAdapter, finds_obstacles: bool = False) -> None:
        self.adapter, self.finds_obstacles = (
            adapter,
            finds_obstacles and not adapter.inventory.is_builtin,
        )
        self.tolerance = max(_REPEAT_TOLERANCE, 4 * torch.finfo(adapter.dtype).eps)
        self.obstacles: set[Obstacle] = set()
        self.calls_autograd = False
        self.draws: list[bool] = []  # Whether a global generator advanced, in each pass.
        assert adapter.scope is not None
        self.scope, owner = adapter.scope, getattr(adapter.model, "__self__", adapter.model)
        self.attributes = self.scope.attributes or AttributeSnapshot()
        if self.scope.attributes is None and not adapter.inventory.is_stock:
            is_holder = hasattr(owner, "__dict__") and not isinstance(owner, nn.Module | type)
            self.attributes.add_owners(adapter.inventory.modules + [owner] * is_holder)
        self.scope.attributes = self.attributes

    def run(
        self, samples: Batch, load_own_batch: Callable[[], Batch], max_size: int, sample_count: int
    ) -> None:
        """Tests `sample_count` of `samples`, repeated if they are fewer, and at most `max_size` at
        once. `load_own_batch` gives the caller's batch, for a model that accepts no other."""
        adapter, (x, kwargs) = self.adapter, samples
        if kwargs is not None and kwargs.source.layout is None:
            self._select_layout(x, kwargs, max(max_size, 3))
        batch = _create_batch(x, kwargs, min(sample_count, max_size - 1))
        limits, first = adapter.inventory.batch_size_limits, self.try_pass(batch, records=True)
        is_own_batch = False
        if isinstance(first, Exception):  # If the model refuses the next batch too, that is raised.
            logger.info("The model refused a probe of %d samples: %s", len(batch[0]), first)
            self.attributes.restore()
            if is_out_of_memory(first) or len(batch[0]) == 1:
                batch = _create_batch(x, kwargs, int(not is_out_of_memory(first)))
            elif limits == adapter.inventory.batch_size_limits:
                batch, is_own_batch = load_own_batch(), True
            first = adapter(batch[0].detach().requires_grad_(), batch[1])
        is_repeatable = not is_own_batch and self._matches_alone(batch, first, sample_count)
        if not (is_independent := is_repeatable):
            if self.finds_obstacles:
                self._observe_pass(batch)
            first = self.try_pass(batch)  # Attention layers take another path with gradients.
            is_repeatable = all(
                self._is_close(self.try_pass(batch), first) for _ in range(_TRIAL_COUNT)
            )
            if is_repeatable and not is_own_batch:
                is_independent = self._matches_alone(batch, first, sample_count)
        if not is_repeatable:
            self._refuse_state(batch)
            is_independent = not is_own_batch and not self._has_cross_gradient(batch)
        self.scope.check_state()
        adapter.spec = replace(
            adapter.spec,
            is_independent=is_independent,
            is_randomized=all(self.draws) or not is_repeatable,
            may_have_state=not (is_repeatable or any(self.draws) or adapter.inventory.is_stock),
            min_batch_size=adapter.spec.min_batch_size if is_independent else 1,
            calls_autograd=self.calls_autograd,
            obstacles=frozenset(self.obstacles),
            training_layers=tuple(
                dict.fromkeys(type(each).__name__ for each in self.scope.training_layers)
            ),
            unregistered_modules=tuple(self.scope.unregistered_modules),
        )

    def try_pass(self, batch: Batch, records: bool = False, adapter: Any = None) -> Any:
        """The logits, or the exception with which the model refuses such a batch."""
        states, x = self._get_generator_states(), batch[0].detach()
        try:
            with torch.set_grad_enabled(records):
                output = (adapter or self.adapter)(x.requires_grad_(records), batch[1])
        except ModelStateError:
            raise
        except Exception as error:
            if not (isinstance(error, _REFUSALS) or is_foreign_error(error)):
                raise
            output = error.with_traceback(None)
        else:
            self.draws.append(states != self._get_generator_states())
        return output

    def _get_generator_states(self) -> Any:
        """A stock model's draws do not count: some draw for LayerDrop, and discard the number."""
        return self.adapter.inventory.is_stock or get_generator_states(self.adapter.device)

    def _is_close(self, actual: Any, expected: Any) -> bool:
        return _compute_difference(actual, expected) <= self.tolerance

    def _select_layout(self, x: Tensor, kwargs: ModelKwargs, max_size: int) -> None:
        """An argument is per-sample if, sliced, it gives some samples their rows of the batch."""
        source, differences, spec = kwargs.source, {}, self.adapter.spec
        layouts, count = list(source.iterate_layouts()), source.sample_count or 0
        source.layout = layouts[0]
        if len(layouts) == 1 or count == 1:
            return
        indices = torch.arange(min(count, _LAYOUT_SAMPLE_COUNT, max_size), device=x.device)
        batch = x[indices % len(x)], ModelKwargs(indices * (count - 1) // indices[-1], source)
        for source.layout in layouts:
            if not isinstance(whole := self.try_pass(batch), Exception):
                subsets = indices[1:].flip(0), indices[:-1][:2]
                parts = (
                    (self.try_pass(select_rows(batch, i)), select_rows(whole, i)) for i in subsets
                )
                differences[source.layout] = max(starmap(_compute_difference, parts))
            self.adapter.spec = spec
            if differences.get(source.layout, math.inf) <= self.tolerance:
                break
        # Noise, or a statistic of the batch, leaves a difference under every layout.
        limit = 2 * min(differences.values(), default=0)
        source.layout = next((k for k, value in differences.items() if value <= limit), layouts[0])

    def _matches_alone(self, batch: Batch, first: Any, pass_count: int) -> bool:
        """Whether samples alone, the last one first, give their rows of `first`."""
        size, adapter = len(batch[0]), self.adapter
        rows = (size - 1 - torch.arange(max(pass_count, 1), device=batch[0].device)) % size
        outputs = [self._observe_pass(select_rows(batch, rows[:1]))]
        if isinstance(outputs[0], Exception) and size > 1:  # As after a bare squeeze().
            adapter.spec = replace(adapter.spec, min_batch_size=2)
            outputs = [self._observe_pass(select_rows(batch, rows[:1]))]
        outputs += [self.try_pass(select_rows(batch, row)) for row in rows[1:, None]]
        differences = [
            _compute_difference(output, select_rows(first, row))
            for output, row in zip(outputs, rows[:, None], strict=True)
        ]
        if not self.tolerance < max(differences) <= _KERNEL_TOLERANCE:
            return max(differences) <= self.tolerance
        row = rows[differences.index(max(differences)), None]
        copies = self.try_pass(select_rows(batch, row.expand(size)))  # These take the same kernels.
        return size > 1 and self._is_close(select_rows(copies, row), select_rows(first, row))

    def _observe_pass(self, batch: Batch) -> Any:
        """`try_pass`. The first one also finds the obstacles between the input and the output."""

        def run_tracked(model: Any, x: Tensor, /, **kwargs: Any) -> Any:
            tracker = DependenceTracker(self.adapter.inventory, x)

            def collect_obstacles(output: Any) -> Any:
                self.obstacles.update(*map(tracker.get_obstacles, _get_float_tensors(output)))
                self.calls_autograd |= tracker.calls_autograd
                return output

            return tracker.run(partial(model, **kwargs), collect_obstacles)

        if self.finds_obstacles and not self.adapter.spec.is_label_only:
            tracked = self.adapter.wrap_model(lambda model: partial(run_tracked, model), True)
            output = self.try_pass(batch, True, tracked)
            if not (isinstance(output, Exception) and is_gradient_refusal(output)):
                self.finds_obstacles = isinstance(output, Exception)
                return output
            self.obstacles.add(Obstacle("an operation that refuses gradients", False))
        return self.try_pass(batch)

    def _refuse_state(self, batch: Batch) -> None:
        """Attributes are state if, with the same random numbers, only passes that start from their
        original values agree."""
        if not self.attributes.find_changes():
            return
        states = get_generator_states(self.adapter.device)

        def replay(is_reset: bool) -> Any:
            if is_reset:
                self.attributes.restore()
            set_generator_states(states, self.adapter.device)
            return self.try_pass(batch)

        for _ in range(_TRIAL_COUNT):
            first = replay(True)
            if not self._is_close(replay(True), first) or self._is_close(replay(False), first):
                return
        names = ", ".join(self.attributes.find_changes()[:3])
        raise ModelStateError(
            f"The model keeps state from one pass to the next ({names}), so its output depends on "
            "earlier inputs. The state was restored. Reset it at the start of forward, or pass a "
            "function that resets it and calls the model."
        )

    def _has_cross_gradient(self, batch: Batch) -> bool:
        """Whether the last sample's output has a gradient in another sample, whatever the noise."""
        x = batch[0].detach().requires_grad_()
        rows = tuple(
            t[-1] for t in _get_float_tensors(self.adapter(x, batch[1])) if t.requires_grad
        )
        grad = run_backward(rows, tuple(map(Tensor.detach, rows)), x, False) if rows else None
        return grad is not None and bool(grad[:-1].nan_to_num().any())


def _create_batch(x: Tensor, kwargs: ModelKwargs | None, count: int) -> Batch:
    """The `count` samples with the widest ranges, and then one that dominates no statistic of the
    batch. Without a `count` it is one real sample."""
    order = (x.flatten(1).amax(1) - x.flatten(1).amin(1)).argsort(descending=True, stable=True)
    rows = torch.cat([order[:count], order[-1:] if count else order[:1]])
    batch = x[rows]
    if count and x.dim() > 2:  # Features have ranges of their own, so there it is a real sample.
        batch[-1] = (batch[0] + (batch[0].min() + batch[0].mean()) / 2) / 2
    return batch, select_rows(kwargs, rows)


def _get_float_tensors(output: Any) -> list[Tensor]:
    if isinstance(output := get_comparable_output(output), Tensor):
        return [output]
    leaves = pytree.tree_leaves(output)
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
            sizes = second.abs()
            scale = sizes.clamp_min(sizes.where(sizes < _MASK_MAGNITUDE, 0).max() + 1e-30)
            differences.append(float(((first - second).abs() / scale).max()))
    return max(differences)
