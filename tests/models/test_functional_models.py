"""Models that run through torch.func, or whose path depends on the gradient mode."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state

from tests.models.interfaces import each_interface, evaluate_batch, probe
from tests.models.linear import EPS, count_by_evaluation, count_exactly, create_linear_case
from tests.models.test_model_state import get_state
from tests.toys import WrappedModel
from thundernna_ext import Attack


@each_interface
def test_functional_call_leaves_the_module_its_own_weights(call):
    inner, images, labels = create_linear_case()
    live = copy.deepcopy(inner)
    weight, averaged = nn.init.zeros_(live[1].weight), dict(inner.named_parameters())
    call(lambda x: functional_call(live, averaged, x), images, labels, eps=EPS)
    assert live[1].weight is weight and not weight.any()


class AdapterLinear(nn.Linear):
    """Equals `linear` in both modes, and merges `update` into its weight in eval mode."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features)
        self.update = nn.Parameter(torch.randn_like(linear.weight))
        self.weight.data, self.bias.data = linear.weight - self.update, linear.bias.clone()

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.update.data if mode else self.update.data
        return super().train(mode)

    def forward(self, x):
        weight = self.weight + self.update if self.training else self.weight
        return nn.functional.linear(x.flatten(1), weight, self.bias)


@each_interface
@pytest.mark.parametrize("names", [["weight", "update", "bias"], ["weight"], ["update"]])
def test_functional_call_on_a_layer_that_merges_in_eval_mode(call, names):
    inner, images, labels = create_linear_case()
    layer = AdapterLinear(inner[1])
    state = get_state(layer)
    substitutes = {name: getattr(layer, name).detach().clone() for name in names}
    with pytest.raises(
        ValueError, match=rf"substitute for AdapterLinear\.{names[0]}.*Disable merging"
    ):
        call(lambda x: functional_call(layer, substitutes, x), images, labels, eps=EPS)
    assert get_state(layer) == state and layer.training
    assert all(torch.equal(getattr(layer, name), each) for name, each in substitutes.items())


class AdapterParent(nn.Module):
    """Merges into a child's weight, as loralib's convolutions do."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(36, 10)

    def train(self, mode=True):
        self.linear.weight.data += self.training - mode
        return super().train(mode)

    def forward(self, x):
        return self.linear(x.flatten(1))


def test_merge_into_a_substituted_child_is_refused():
    parent, (_, images, labels) = AdapterParent(), create_linear_case()
    state, substitutes = get_state(parent), copy.deepcopy(parent.state_dict())
    with pytest.raises(ValueError, match=r"substitute for Linear\.weight"):
        count_by_evaluation(lambda x: functional_call(parent, substitutes, x), images, labels)
    assert get_state(parent) == state
    assert torch.equal(substitutes["linear.weight"], parent.linear.weight)


@pytest.mark.parametrize("is_alias", [False, True])
def test_functional_call_with_substitutes_that_are_merged_too(is_alias):
    inner, images, labels = create_linear_case()
    layer = AdapterLinear(inner[1]).train(is_alias)
    substitutes = layer.state_dict() if is_alias else copy.deepcopy(layer.state_dict())
    counts = count_by_evaluation(lambda x: functional_call(layer, substitutes, x), images, labels)
    assert counts == count_exactly(inner, images, labels)


def test_expert_that_runs_late_is_switched_beside_a_built_copy():
    inner, images, labels = create_linear_case()
    experts = [nn.Sequential(inner, nn.BatchNorm1d(10, eps=0)) for _ in range(2)]
    template, state = experts[0].eval(), get_state(experts[1])

    def run_expert(x):
        return (experts[1] if len(x) > 20 else copy.deepcopy(template))(x)

    assert count_by_evaluation(run_expert, images, labels) == count_exactly(inner, images, labels)
    assert get_state(experts[1]) == state and experts[1].training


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
@pytest.mark.parametrize("has_arguments", [False, True])
def test_attention_gives_verdicts_on_its_inference_path(has_arguments):
    torch.manual_seed(0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 1).eval()
    images, lengths = create_linear_case()[1], 2 + torch.arange(40)[:, None] % 3

    def run_model(x, lengths=3):
        padding = torch.arange(6).expand(len(x), 6) >= lengths
        return encoder(6 * x[:, 0] - 3, src_key_padding_mask=padding).mean(1)

    arguments = {"lengths": lengths} if has_arguments else {}
    with torch.no_grad():
        labels = run_model(images, **arguments).argmax(1)
    assert not torch.equal(run_model(images, **arguments).argmax(1), labels)
    evaluation = evaluate_batch(
        run_model, images, labels, 1e-6, method="pgd", model_kwargs=arguments
    )
    assert (evaluation.correct, evaluation.robust[1e-6], evaluation.notes) == (40, 40, ())


def test_noise_in_the_passes_that_give_verdicts_is_found():
    inner, images, _ = create_linear_case()
    model = WrappedModel(inner, lambda x: x if torch.is_grad_enabled() else x + torch.rand_like(x))
    assert probe(model, images).spec.is_randomized
