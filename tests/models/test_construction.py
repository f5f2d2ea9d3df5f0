"""Models whose passes build modules."""

import copy
import functools
import io
import pdb
import sys
import weakref

import pytest
import torch
from torch import nn

from tests.models.interfaces import evaluate_batch
from tests.models.linear import EPS, count_by_evaluation, count_exactly, create_linear_case
from tests.models.test_changing_models import Integrator
from tests.models.test_model_state import MergingLinear, get_state
from tests.toys import WrappedModel
from thundernna_ext import adversarial_loss, attack


def get_or_register(model, build):
    if not hasattr(model, "layer"):
        model.layer = build()
    return model.layer


DROPOUT_BUILDERS = {
    "inline": lambda _: nn.Dropout(),
    "copied": lambda _, template=nn.Dropout(): copy.deepcopy(template),  # noqa: B008
    "assigned": lambda model: setattr(model, "dropout", nn.Dropout()) or model.dropout,
    "registered_once": lambda model: get_or_register(model, nn.Dropout),
    "nested_once": lambda model: get_or_register(model, lambda: nn.ModuleList([nn.Dropout()]))[0],
}


@pytest.mark.parametrize("name", DROPOUT_BUILDERS)
def test_dropout_that_a_pass_builds_stays_on(name):
    inner, images, labels = create_linear_case()
    model = WrappedModel(inner, lambda x: DROPOUT_BUILDERS[name](model)(x)).eval()
    evaluation = evaluate_batch(model, images, labels, 0)
    assert evaluation.correct < 20 and "different outputs" in " ".join(evaluation.notes)
    assert "thundernna_ext" not in map(sys.monitoring.get_tool, range(6))


@pytest.mark.parametrize("steps", [1, 5])
def test_batch_norm_that_each_pass_builds_uses_the_batch(steps):
    inner, images, labels = create_linear_case()
    inline = lambda x: nn.BatchNorm1d(10)(inner(x))  # noqa: E731
    functional = lambda x: nn.functional.batch_norm(inner(x), None, None, training=True)  # noqa: E731
    actual, expected = (
        attack(each, images, labels, eps=EPS, method="pgd", steps=steps, seed=0)
        for each in (inline, functional)
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("build", [nn.ReLU, nn.ReLU()._replicate_for_data_parallel])
def test_modules_that_each_pass_builds_are_not_retained(build):
    inner, images, labels = create_linear_case()
    layers, live_counts = weakref.WeakSet(), []

    def run_model(x):
        layers.add(layer := build())
        live_counts.append(len(layers))
        return inner(layer(x))

    evaluate_batch(run_model, images, labels, EPS, method="pgd")
    assert max(live_counts) == 1


@pytest.mark.parametrize("is_parametrized", [False, True])
def test_adapting_a_copy_inside_forward_is_accepted(is_parametrized):
    inner, images, labels = create_linear_case()
    expected = count_exactly(inner, images, labels)
    if is_parametrized:  # It is then copied without `__setstate__`.
        nn.utils.parametrize.register_parametrization(inner[1], "weight", nn.Identity())

    def run_adapted_copy(x):
        model = copy.deepcopy(inner)
        model[1].bias.grad = torch.ones(10)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model(x)

    assert count_by_evaluation(run_adapted_copy, images, labels) == expected


def test_model_from_a_cached_loader_is_switched_and_unchanged():
    inner, images, labels = create_linear_case()
    create_model = lambda: nn.Sequential(copy.deepcopy(inner), nn.BatchNorm1d(10, eps=1e-12))  # noqa: E731
    load_model = functools.cache(create_model)
    counts = count_by_evaluation(lambda x: load_model()(x), images, labels)
    assert counts == count_exactly(inner, images, labels)
    assert get_state(load_model()) == get_state(create_model()) and load_model().training


def test_statistics_that_a_loader_calibrates_are_kept():
    inner, images, labels = create_linear_case()

    def create_model():
        model = nn.Sequential(copy.deepcopy(inner), nn.BatchNorm1d(10))
        model(images)
        return model.eval()

    load_model = functools.cache(create_model)
    attack(lambda x: load_model()(x), images, labels, eps=EPS)
    assert get_state(load_model()) == get_state(create_model())


@pytest.mark.parametrize("build", [functools.partial(nn.BatchNorm2d, 1), nn.LazyBatchNorm2d])
def test_lazy_batch_norm_counts_only_training_passes(build):
    inner, images, labels = create_linear_case()
    model = WrappedModel(inner, lambda x: get_or_register(model, build)(x))
    adversarial_loss(model.train(), images, labels, eps=EPS)
    assert model.layer.num_batches_tracked == 1
    assert model.layer.running_mean.item() == pytest.approx(0.1 * images.mean().item(), abs=0.005)


def test_state_in_a_kept_module_is_refused_with_its_loaded_weights_intact():
    inner, images, labels = create_linear_case()

    @functools.cache
    def load_model():
        model = nn.Sequential(nn.Flatten(), nn.Linear(36, 10))
        nn.init.zeros_(model[1].weight)
        model[1].weight = nn.Parameter(model[1].weight.data)  # As weight_norm shares its storage.
        model.load_state_dict(inner.state_dict())
        return Integrator(model, "attribute"), model

    with pytest.raises(ValueError, match=r"Integrator\.potential"):
        evaluate_batch(lambda x: load_model()[0](x), images, labels, EPS)
    assert get_state(load_model()[1]) == get_state(inner)


def test_cached_layer_that_merges_in_eval_mode_is_accepted():
    load_layer, images = functools.cache(lambda: MergingLinear(4, 3)), torch.rand(6, 4)
    first, second = (attack(lambda x: load_layer()(x), images, eps=EPS) for _ in range(2))
    assert torch.equal(first, second) and load_layer().training


def test_kept_batch_norm_with_several_updates_is_refused():
    inner, images, labels = create_linear_case()
    load_layer = functools.cache(lambda: nn.BatchNorm2d(1))
    with pytest.raises(ValueError, match="BatchNorm2d and ran it several times"):
        evaluate_batch(lambda x: inner(load_layer()(load_layer()(x))), images, labels, EPS)


@pytest.mark.parametrize("batch_count", [1, 5])
def test_statistics_that_are_loaded_after_a_dry_run_are_kept(batch_count):
    (inner, images, labels), trained = create_linear_case(), nn.BatchNorm2d(1)
    for _ in range(batch_count):
        trained(images)

    @functools.cache
    def load_layers():
        layers = nn.BatchNorm2d(1), nn.BatchNorm2d(1)
        for layer in layers:
            layer(torch.zeros_like(images))
            layer.load_state_dict(trained.state_dict())
        return layers

    attack(lambda x: inner(load_layers()[0](x)), images, labels, eps=EPS)
    assert list(map(get_state, load_layers())) == [get_state(trained)] * 2


def test_statistics_that_are_loaded_into_a_lazy_layer_are_kept():
    (inner, images, labels), trained = create_linear_case(), nn.BatchNorm2d(1)
    trained.running_mean.fill_(0.25)

    @functools.cache
    def load_layer():
        (layer := nn.LazyBatchNorm2d())(images)
        layer.load_state_dict(trained.state_dict())
        return layer

    attack(lambda x: inner(load_layer()(x)), images, labels, eps=EPS)
    assert get_state(load_layer()) == get_state(trained)


def test_layer_that_is_pruned_after_a_dry_run_is_accepted():
    inner, images, labels = create_linear_case()

    @functools.cache
    def load_layer():
        (layer := nn.BatchNorm2d(3, eps=1e-12, affine=False))(images.expand(-1, 3, -1, -1))
        layer.running_mean, layer.running_var = torch.zeros(1), torch.ones(1)
        return layer

    counts = count_by_evaluation(lambda x: inner(load_layer()(x)), images, labels)
    assert counts == count_exactly(inner, images, labels)


class PythonBatchNorm(nn.BatchNorm2d):
    def forward(self, x):
        if self.training:
            self.running_mean.lerp_(x.detach().mean((0, 2, 3)), self.momentum)
        return x - self.running_mean


@pytest.mark.parametrize("cls", [PythonBatchNorm, nn.BatchNorm2d])
@pytest.mark.parametrize("momentum, call_count", [(0.1, 1), (0, 2)])
def test_kept_batch_norm_is_judged_by_its_statistics(cls, momentum, call_count):
    inner, images, labels = create_linear_case()
    load_layer = functools.cache(lambda: cls(1, momentum=momentum))
    model = lambda x: nn.Sequential(*[load_layer()] * call_count, inner)(x)  # noqa: E731
    assert count_by_evaluation(model, images, labels) == count_exactly(inner, images, labels)
    assert get_state(load_layer()) == get_state(cls(1))
    assert not load_layer()._forward_hooks


def test_first_pass_that_raises_leaves_the_statistics_as_built():
    images, load_layer = create_linear_case()[1], functools.cache(lambda: nn.BatchNorm2d(1))
    with pytest.raises(KeyError):
        attack(lambda x: {}[load_layer()(x).shape], images[:1], eps=EPS)
    assert get_state(load_layer()) == get_state(nn.BatchNorm2d(1))


def test_inline_batch_norm_without_statistics():
    inner, images, labels = create_linear_case()

    def run_model(x):
        layer = nn.BatchNorm1d(10)
        layer.running_mean = layer.running_var = None
        return layer(inner(x))

    tracked = lambda x: nn.BatchNorm1d(10)(inner(x))  # noqa: E731
    assert torch.equal(*(attack(each, images, labels, eps=EPS) for each in (run_model, tracked)))


class LazyScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.is_ready = nn.Buffer(torch.zeros(())), False

    def forward(self, x):
        if not self.is_ready:
            self.scale.fill_(1)
            self.is_ready = True
        return x * self.scale


def test_buffer_that_a_kept_module_initializes_stays():
    (inner, images, labels), load_layer = create_linear_case(), functools.cache(LazyScale)
    counts = count_by_evaluation(lambda x: inner(load_layer()(x)), images, labels)
    assert counts == count_exactly(inner, images, labels)


class InlineScale(nn.Module):
    def __init__(self):
        scale = torch.full((), 2.0)
        scale /= 2
        super().__init__()
        self.scale = scale

    def forward(self, x):
        return x * self.scale


def test_write_before_a_module_is_initialized():
    inner, images, labels = create_linear_case()
    counts = count_by_evaluation(lambda x: inner(InlineScale()(x)), images, labels)
    assert counts == count_exactly(inner, images, labels)


def test_inline_dropout_at_a_debugger_prompt_is_an_error():
    (inner, images, labels), results = create_linear_case(), []

    def run_at_prompt():
        results.append(count_by_evaluation(lambda x: inner(x), images, labels))
        count_by_evaluation(lambda x: inner(nn.Dropout()(x)), images, labels)

    commands, output = io.StringIO("run_at_prompt()\ncontinue\n"), io.StringIO()
    pdb.Pdb(stdin=commands, stdout=output, nosigint=True).runcall(
        lambda run_at_prompt: None, run_at_prompt
    )
    assert results == [count_exactly(inner, images, labels)]
    assert "unregistered Dropout in train mode" in output.getvalue()
