"""Verdicts come from the very object that the caller passed."""

import functools

import pytest
import torch
from torch import nn

from tests.models.interfaces import each_interface
from tests.models.linear import EPS, count_by_evaluation, count_exactly, create_linear_case
from tests.models.test_attack_state import process_group  # noqa: F401
from thundernna_ext import Attack, attack


def normalize(x):
    return (x - 0.45) / 0.3 + 0.5


def add_hook(wrapper):
    wrapper.register_forward_pre_hook(lambda _, inputs: normalize(inputs[0]))
    return wrapper


def wrap_function(model):
    compiled = torch.compile(lambda x: model(x), backend="eager")
    return functools.wraps(compiled)(lambda x: compiled(normalize(x)))


class NormalizingParallel(nn.DataParallel):
    def forward(self, x):
        return super().forward(normalize(x))


WRAPPERS = {
    "compiled_hook": lambda model: add_hook(torch.compile(model, backend="eager")),
    "parallel_hook": lambda model: add_hook(nn.DataParallel(model)),
    "distributed_hook": lambda model: add_hook(nn.parallel.DistributedDataParallel(model)),
    "parallel_subclass": NormalizingParallel,
    "wraps": wrap_function,
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.filterwarnings("error:.*global hooks")
def test_normalization_in_a_wrapper_is_kept(name, process_group):  # noqa: F811
    inner, images, labels = create_linear_case()
    expected = count_exactly(lambda x: inner(normalize(x)), images, labels)
    assert expected != count_exactly(inner, images, labels)
    adversarial = attack(lambda x: inner(normalize(x)), images, labels, eps=EPS)
    model = WRAPPERS[name](inner)
    assert count_by_evaluation(model, images, labels) == expected
    assert torch.equal(attack(model, images, labels, eps=EPS), adversarial)


def test_compiled_model_is_not_compiled_for_each_batch_size():
    inner, images, labels = create_linear_case()
    graphs = []
    model = torch.compile(inner, backend=lambda graph, _: graphs.append(graph) or graph)
    assert count_by_evaluation(model, images, labels) == count_exactly(inner, images, labels)
    assert not graphs
    model(images)
    assert len(graphs) == 1


@pytest.mark.parametrize("pack", [lambda z: [z], lambda z: (z, z.argmax(1)), lambda z: {"z": z}])
def test_arrays_in_a_container_are_read(pack):
    inner, images, labels = create_linear_case(10)
    logits = Attack(lambda x: pack(inner(x).numpy(force=True))).logits(images)
    assert torch.equal(logits, inner(images))
    counts = count_by_evaluation(lambda x: pack(inner(x).numpy(force=True)), images, labels)
    assert counts == count_exactly(inner, images, labels)


@each_interface
def test_call_works_under_the_profiler(call):
    inner, images, labels = create_linear_case()
    with torch.profiler.profile(with_stack=True) as profiler:
        call(lambda x: inner(x), images, labels, eps=EPS, method="pgd")
    assert any(event.name.startswith("thundernna::") for event in profiler.events())
