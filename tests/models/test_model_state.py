"""Modes, flags and buffers are as before, wherever the modules are held."""

import argparse
import collections
import copy
import dataclasses
import functools
import itertools
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from thundernna_ext.models import ModelAdapter, use_math_attention


def run_model(model, x):
    adapter = ModelAdapter(model, x)
    with adapter.open_scope():
        return adapter(x)


def get_state(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


@dataclasses.dataclass(slots=True)
class Slotted:
    layer: nn.Module


class Holder(nn.Module):
    def __init__(self, container, get_layer):
        super().__init__()
        self.container, self.get_layer = container, get_layer

    def forward(self, x):
        return self.get_layer(self.container)(x * 10)


CONTAINERS = {
    "list": (lambda m: [m], lambda c: c[0]),
    "long_list": (lambda m: [*range(500), m], lambda c: c[-1]),
    "nested": (lambda m: {"a": [({"b": m},)]}, lambda c: c["a"][0][0]["b"]),
    "set": (lambda m: {m}, lambda c: next(iter(c))),
    "deque": (lambda m: collections.deque([m]), lambda c: c[0]),
    "namespace": (lambda m: types.SimpleNamespace(layer=m), lambda c: c.layer),
    "slots": (Slotted, lambda c: c.layer),
    "closure": (lambda m: lambda: m, lambda c: c()),
    "partial": (lambda m: functools.partial(m.forward), lambda c: c),
    "weak_reference": (weakref.ref, lambda c: c()),
    "array": (lambda m: np.array([m], dtype=object), lambda c: c[0]),
    "class_attribute": (lambda m: type("Registry", (), {"layer": m})(), lambda c: c.layer),
    "dict_key": (lambda m: {m: 1}, lambda c: next(iter(c))),
    "iterator": (lambda m: itertools.cycle([m]), next),
    "arguments": (lambda m: argparse.Namespace(layer=m), lambda c: c.layer),
    "weak_set": (lambda m: weakref.WeakSet([m]), lambda c: next(iter(c))),
    "module_in_list": (lambda m: [Holder([m], lambda c: c[0])], lambda c: c[0].container[0]),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_unregistered_module_is_reached(name):
    norm, x = nn.BatchNorm1d(4), torch.rand(6, 4)
    wrap, get_layer = CONTAINERS[name]
    state, expected = get_state(norm), copy.deepcopy(norm).eval()(x * 10)
    assert torch.equal(run_model(Holder(wrap(norm), get_layer).eval(), x), expected)
    assert get_state(norm) == state and norm.training


class BufferWriter(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))

    def forward(self, x):
        self.write(self, x.detach())
        return x * 10


@pytest.mark.parametrize(
    "write",
    [
        lambda m, x: functional.batch_norm(x, m.mean, m.variance, training=True),
        lambda m, x: m.mean[1:].data.add_(1),
        lambda m, x: setattr(m, "mean", x.mean(0)),
    ],
)
def test_buffer_update_is_restored_and_refused(write):
    model = BufferWriter(write)
    state, buffer = get_state(model), model.mean
    with pytest.raises(ValueError, match=r"BufferWriter\.mean.*restored"):
        run_model(model, torch.rand(6, 4))
    assert get_state(model) == state and model.mean is buffer and model.training


def test_buffer_is_restored_after_an_error():
    model = BufferWriter(lambda m, x: (m.mean.add_(1), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        run_model(model, torch.rand(6, 4))
    assert not model.mean.any()


def test_write_that_changes_no_value_is_accepted():
    x = torch.rand(6, 4)
    assert torch.equal(run_model(BufferWriter(lambda m, x: m.variance.fill_(1)), x), x * 10)


def test_train_mode_export_is_restored_and_refused():
    x = torch.rand(6, 4)
    model = torch.export.export(nn.Sequential(nn.BatchNorm1d(4)), (x,)).module()
    state = get_state(model)
    with pytest.raises(ValueError, match=r"model\.eval\(\) before exporting"):
        run_model(model, x)
    assert get_state(model) == state


class MergingLinear(nn.Linear):
    """Merges an update into its weight in eval mode, as LoRA layers do."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1000.1 if mode else 1000.1
        self.bias.requires_grad_(False)
        return super().train(mode)


def test_overridden_train_runs_and_leaves_no_trace():
    model, x = nn.Sequential(MergingLinear(4, 3), nn.Dropout().eval()), torch.rand(2, 4)
    state, expected = get_state(model), copy.deepcopy(model).eval()(x)
    assert torch.equal(run_model(model, x), expected)
    assert get_state(model) == state and model[0].bias.requires_grad
    assert [module.training for module in model.modules()] == [True, True, False]


def enter_in_thread(context):
    """Enters `context` in another thread, and returns a function that makes it exit."""
    entered, released = threading.Event(), threading.Event()

    def hold_context():
        with context:
            entered.set()
            released.wait(30)

    thread = threading.Thread(target=hold_context)
    thread.start()
    assert entered.wait(30)
    return lambda: (released.set(), thread.join())


def test_eval_mode_lasts_until_the_last_thread_exits():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout().eval()), torch.rand(2, 4)
    exit_first = enter_in_thread(ModelAdapter(model, x).open_scope())
    with ModelAdapter(nn.Sequential(model[0]), x).open_scope():
        exit_first()
        assert not model[0].training
    assert [module.training for module in model.modules()] == [True, True, False]


def test_math_attention_lasts_until_the_last_thread_exits():
    exit_first = enter_in_thread(use_math_attention())
    with use_math_attention():
        exit_first()
        assert not torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()
