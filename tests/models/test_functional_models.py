"""Models that build modules in each pass, or that run through torch.func."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state

from tests.models.interfaces import each_interface, evaluate_batch, probe
from tests.models.linear import EPS, count_by_evaluation, count_exactly, create_linear_case
from tests.toys import WrappedModel
from thundernna_ext import Attack, attack


class AssignedDropout(WrappedModel):
    def forward(self, x):
        self.dropout = nn.Dropout()
        return super().forward(self.dropout(x))


@pytest.mark.parametrize("form", ["inline", "assigned"])
def test_dropout_that_each_pass_builds_stays_on(form):
    inner, images, labels = create_linear_case()
    inline = WrappedModel(inner, lambda x: nn.Dropout()(x))
    model = (inline if form == "inline" else AssignedDropout(inner)).eval()
    evaluation = evaluate_batch(model, images, labels, 0)
    assert evaluation.correct < 20 and "different outputs" in " ".join(evaluation.notes)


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


def test_modules_that_each_pass_builds_are_not_retained():
    inner, images, labels = create_linear_case()
    layers, live_counts = weakref.WeakSet(), []

    def run_model(x):
        layers.add(layer := nn.ReLU())
        live_counts.append(len(layers))
        return inner(layer(x))

    evaluate_batch(run_model, images, labels, EPS, method="pgd")
    assert max(live_counts) == 1


def test_adapting_a_copy_inside_forward_is_accepted():
    inner, images, labels = create_linear_case()

    def run_adapted_copy(x):
        model = copy.deepcopy(inner)
        model[1].bias.grad = torch.ones(10)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return model(x)

    counts = count_by_evaluation(run_adapted_copy, images, labels)
    assert counts == count_exactly(inner, images, labels)


@each_interface
def test_functional_call_leaves_the_module_its_own_weights(call):
    inner, images, labels = create_linear_case()
    live = copy.deepcopy(inner)
    weight, averaged = nn.init.zeros_(live[1].weight), dict(inner.named_parameters())
    call(lambda x: functional_call(live, averaged, x), images, labels, eps=EPS)
    assert live[1].weight is weight and not weight.any()


def create_stacked_ensemble(model):
    state, base = stack_module_state([model, model]), copy.deepcopy(model).to("meta")
    return lambda x: torch.vmap(lambda *each: functional_call(base, each, x))(*state).mean(0)


TRANSFORMS = {
    "stacked_ensemble": create_stacked_ensemble,
    "in_place": lambda model: torch.vmap(lambda x: model(x[None].clone().relu_())[0]),
    "softmax": lambda model: torch.vmap(lambda x: model(x[None])[0].softmax(0)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_vectorized_model(name):
    inner, images, labels = create_linear_case()
    counts = count_by_evaluation(TRANSFORMS[name](inner), images, labels)
    assert counts == count_exactly(inner, images, labels)


def test_sparse_argument_with_a_row_for_each_sample_is_shared():
    inner, images, labels = create_linear_case()
    adjacency = {"adjacency": torch.eye(len(images)).to_sparse()}
    runner = Attack(lambda x, adjacency: adjacency @ inner(x), eps=EPS, method="fgsm")
    expected = Attack(inner, eps=EPS, method="fgsm").run(images, labels).success
    assert torch.equal(runner.run(images, labels, model_kwargs=adjacency).success, expected)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_attention_that_differs_without_gradients_is_not_randomized():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1).eval()

    def run_model(x):
        padding = torch.arange(6).expand(len(x), 6) >= 4
        return encoder(x[:, 0], src_key_padding_mask=padding).mean(1)

    spec = probe(run_model, create_linear_case()[1]).spec
    assert spec.is_independent and not spec.is_randomized


def test_noise_in_the_passes_that_give_verdicts_is_found():
    inner, images, _ = create_linear_case()
    model = WrappedModel(inner, lambda x: x if torch.is_grad_enabled() else x + torch.rand_like(x))
    assert probe(model, images).spec.is_randomized
