"""What one iteration costs apart from the model."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests import toys
from thundernna_ext import attack
from thundernna_ext.engines.eager import AutogradEngine
from thundernna_ext.engines.profile import _HOST_SYNC_FUNCTIONS
from thundernna_ext.runtime.executor import Executor


class CallCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.reads = Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators[func.name()] += 1
        return func(*args, **(kwargs or {}))


class ReadCounter(TorchFunctionMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.reads.update({func} & _HOST_SYNC_FUNCTIONS)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("method", "operator_count"), [("thundernna", 3), ("pgd", 3), ("apgd", 4)])
def test_an_iteration_makes_few_calls_and_reads_no_value(method, operator_count, norm, monkeypatch):
    model = toys.create_linear_model(12)
    images, labels = toys.create_batch(model, (5, 12))
    logits, grad = model(images).detach(), torch.ones_like(images)
    monkeypatch.setattr(AutogradEngine, "forward", lambda *_: (logits, lambda _: grad))

    def count_calls(steps):
        options = {"method": method, "norm": norm, "steps": steps, "engine": "eager", "seed": 0}
        attack(model, images, labels, eps=0.01, **options)  # Fills the caches of schedules.
        with CallCounter() as counter, ReadCounter(counter.reads):
            attack(model, images, labels, eps=0.01, **options)
        return counter

    short, long = count_calls(10), count_calls(110)
    extra = long.operators - short.operators
    assert extra.total() == 100 * operator_count
    assert all(name.startswith("thundernna::") for name in extra)
    assert long.reads == short.reads and short.reads


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("method", ["pgd", "apgd", "square", "fab"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_no_iteration_crosses_to_the_host(method, norm, dtype, monkeypatch):
    """A CUDA graph would freeze such a value."""
    model, counter, run_steps = toys.create_linear_model(12), CallCounter(), Executor.run_steps
    images, labels = toys.create_batch(model, (5, 12))

    def run_counted_steps(executor, count):
        run_steps(executor, 1)  # The first one validates the labels.
        with counter, ReadCounter(counter.reads):
            run_steps(executor, 1)

    monkeypatch.setattr(Executor, "run_steps", run_counted_steps)
    images = images if dtype == torch.float32 else (images * 255).byte()
    attack(model, images, labels, eps=0.02, method=method, norm=norm, steps=4, engine="eager")
    assert counter.operators and not counter.reads
    assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::lift_fresh"} & set(
        counter.operators
    )
