"""Each call sees the model as it is then, and leaves what does not run untouched."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.models.interfaces import each_interface, evaluate_batch
from tests.models.linear import EPS, count_by_evaluation, count_exactly, create_linear_case
from tests.models.test_model_state import get_state
from tests.toys import WrappedModel
from thundernna_ext import Attack, adversarial_loss, attack


class SwitchableDefense(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.settings = model, {"sigma": 0.0}
        self.register_buffer("sigma", torch.zeros(()))
        self.register_buffer("step", torch.zeros(()))

    def forward(self, x):
        if sigma := self.sigma + self.settings["sigma"]:
            x = x + sigma * torch.randn_like(x)
        return self.model((x / self.step).round() * self.step if self.step else x)


SWITCHES = {
    "noise": lambda model: model.sigma.fill_(0.25),
    "noise_through_data": lambda model: model.sigma.data.fill_(0.25),
    "noise_in_dict": lambda model: model.settings.update(sigma=0.25),
    "rounding": lambda m: m.load_state_dict(m.state_dict() | {"step": torch.tensor(0.02)}),
}


@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")
def test_defense_that_is_switched_on_later_is_found(name):
    inner, images, labels = create_linear_case(4)
    model = SwitchableDefense(inner).eval()

    def run_interfaces(each):
        torch.manual_seed(0)
        adversarial = attack(each, images, labels, eps=EPS, steps=3, seed=0)
        torch.manual_seed(0)
        return adversarial, evaluate_batch(each, images, labels, EPS, method="screen")

    assert not run_interfaces(model)[1].notes
    SWITCHES[name](model)
    (adversarial, actual), (expected_adversarial, expected) = map(
        run_interfaces, (model, copy.deepcopy(model))
    )
    assert actual == expected and actual.notes
    assert torch.equal(adversarial, expected_adversarial)


class Twins(nn.Module):
    def __init__(self, live, snapshot):
        super().__init__()
        self.live, self.snapshot = live, snapshot

    def forward(self, x):
        return self.snapshot(x)


@each_interface
@pytest.mark.parametrize("holder", ["closure", "module"])
def test_module_that_another_thread_trains_is_untouched(call, holder):
    inner, images, labels = create_linear_case()
    state = SimpleNamespace(live=nn.Sequential(nn.BatchNorm2d(1), copy.deepcopy(inner)).train())
    optimizer, modes = torch.optim.SGD(state.live.parameters(), lr=0.1), []

    def train_one_step():
        modes.append(all(module.training for module in state.live.modules()))
        state.live(images).square().mean().backward()
        optimizer.step()

    def run_other_thread(*_):
        thread = threading.Thread(target=train_one_step)
        thread.start()
        thread.join()

    state.snapshot = inner
    inner.register_forward_hook(run_other_thread)
    model = Twins(state.live, inner) if holder == "module" else lambda x: state.snapshot(x)
    if holder == "module":
        model.training = False
    call(model, images, labels, eps=EPS, method="pgd", steps=2)
    assert modes and all(modes) and state.live[0].num_batches_tracked == len(modes)


@each_interface
def test_batch_norm_behind_a_replaced_forward_is_unchanged(call):
    _, images, labels = create_linear_case(shape=(10,))
    layers = {"norm": nn.BatchNorm1d(10)}
    model, state = nn.Identity().eval(), get_state(layers["norm"])
    model.layers, model.forward = layers, lambda x: model.layers["norm"](x * 10)
    call(model, images, labels, eps=EPS)
    is_training = call.__name__ == "call_adversarial_loss"  # Its last pass is in the caller's mode.
    assert layers["norm"].num_batches_tracked == is_training and layers["norm"].training
    assert is_training or get_state(layers["norm"]) == state


class FunctionalDropout(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def predict(self, x):
        return self.model(nn.functional.dropout(x, 0.5, self.training))

    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.predict, x).result()


class RunningCenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def subtract_mean(self, x):
        return x - (self.mean.lerp_(x.detach().mean(), 0.1) if self.training else self.mean)


def test_method_that_starts_by_updating_a_buffer_is_switched():
    (inner, images, labels), center = create_linear_case(), RunningCenter()
    counts = count_by_evaluation(lambda x: inner(center.subtract_mean(x)), images, labels)
    assert counts == count_exactly(inner, images, labels) and center.mean == 0


@pytest.mark.parametrize("form", ["method", "leaf", "thread"])
def test_module_that_runs_without_a_hook_is_switched(form):
    inner, images, labels = create_linear_case()
    norm = nn.BatchNorm2d(1, eps=0)
    holder, state = FunctionalDropout(nn.Sequential(norm, inner)), get_state(norm)
    models = {"method": lambda x: holder.predict(x), "leaf": lambda x: inner(norm.forward(x))}
    counts = count_by_evaluation(models.get(form, holder), images, labels)
    assert counts == count_exactly(inner, images, labels)
    assert get_state(norm) == state and norm.training and holder.training


def test_model_that_was_created_in_inference_mode_is_switched():
    inner, images, labels = create_linear_case()
    with torch.inference_mode():
        model = nn.Sequential(nn.Dropout(), copy.deepcopy(inner))
    assert torch.equal(*(attack(each, images, labels, eps=EPS) for each in (model, inner)))


@pytest.mark.filterwarnings("ignore:.*(deprecated|not supported)")
def test_scripted_model_in_train_mode():
    inner, images, labels = create_linear_case()
    model = torch.jit._script.script(nn.Sequential(nn.Dropout(), inner))
    assert count_by_evaluation(model, images, labels) == count_exactly(inner, images, labels)
    assert model.training


def test_output_that_becomes_a_probability_between_calls():
    inner, images, labels = create_linear_case()
    heads = [nn.Identity()]
    model = WrappedModel(inner, after=lambda z: heads[0](z))
    expected = adversarial_loss(model, images, labels, eps=EPS, seed=0)
    heads[0] = lambda z: z.softmax(1)
    torch.testing.assert_close(adversarial_loss(model, images, labels, eps=EPS, seed=0), expected)


def test_container_that_a_randomized_model_fills_stays_the_same_object():
    inner, images, labels = create_linear_case(4)
    model = WrappedModel(inner, lambda x: x + 0.1 * torch.randn_like(x))
    model.activations = activations = {}
    inner.register_forward_hook(lambda _, __, output: activations.update(logits=output))
    evaluate_batch(model, images, labels, 0)
    assert model.activations is activations and activations


class AdaptingModel(nn.Module):
    def __init__(self, model, update):
        super().__init__()
        self.model, self.update, self.call_count = model, update, 0
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def forward(self, x):
        self.call_count += 1
        with torch.enable_grad():
            self.model(x.detach()).logsumexp(1).mean().backward()
        self.update(self, self.model[1])
        return self.model(x)


UPDATES = {
    "optimizer": lambda m, _: m.optimizer.step(),
    "data": lambda _, layer: layer.weight.data.sub_(0.1 * layer.weight.grad),
    "new_data": lambda _, layer: setattr(layer.weight, "data", layer.weight.data * 0.9),
    "new_parameter": lambda _, layer: setattr(layer, "weight", nn.Parameter(layer.weight * 0.9)),
}


@each_interface
@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("count, is_registered", [(1, True), (8, True), (8, False)])
def test_weights_that_a_pass_changes_are_restored_and_named(call, name, count, is_registered):
    inner, images, labels = create_linear_case(count)
    model, state = AdaptingModel(inner, UPDATES[name]), get_state(inner)
    with pytest.raises(ValueError, match=r"Linear\.weight"):
        call(model if is_registered else lambda x: model(x), images, labels, eps=EPS)
    assert get_state(inner) == state and inner[1].weight.grad is None and not model.optimizer.state


def test_optimizer_step_in_a_late_pass_is_refused():
    inner, images, labels = create_linear_case()
    model = AdaptingModel(inner, lambda m, _: m.call_count == 20 and m.optimizer.step())
    state = get_state(inner)
    with pytest.raises(ValueError, match=r"Linear\.weight"):
        evaluate_batch(model, images, labels, EPS)
    assert get_state(inner) == state


@each_interface
def test_weight_constraint_is_accepted(call):
    inner, images, labels = create_linear_case()
    model = WrappedModel(inner, lambda x: (inner[1].weight.data.clamp_(-1, 1), x)[1])
    expected = inner[1].weight.clamp(-1, 1)
    call(model, images, labels, eps=EPS)
    assert torch.equal(inner[1].weight, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_weight_that_changes_only_by_rounding_is_accepted(seed, dtype):
    torch.manual_seed(seed)
    inner, images, _ = create_linear_case()
    layer = inner[1].to(dtype)
    layer.reset_parameters()
    layer.register_forward_pre_hook(
        lambda *_: setattr(layer.weight, "data", nn.functional.normalize(layer.weight.data))
    )
    result = Attack(inner, eps=0.1, method="pgd").run(images)
    assert result.success.any() and not result.notes


class LazyMerge(nn.Module):
    def __init__(self, model, sigma):
        super().__init__()
        self.model, self.sigma, self.is_merged = model, sigma, False
        self.weight = model[1].weight

    def train(self, mode=True):
        return super().train(mode)

    def forward(self, x):
        if not self.is_merged:
            self.model[1].weight.data += 1
            self.is_merged = True
        return self.model(x + self.sigma * torch.randn_like(x) if self.sigma else x)


@each_interface
@pytest.mark.parametrize("sigma", [0, 0.01])
def test_weight_that_is_written_once_stays_consistent_with_its_flag(call, sigma):
    inner, images, labels = create_linear_case(4)
    model, expected = LazyMerge(inner, sigma), inner[1].weight + 1
    call(model, images, labels, eps=EPS, method="pgd", steps=4)
    assert model.is_merged and torch.equal(inner[1].weight, expected)


def test_refusal_reverts_a_write_together_with_its_flag():
    inner, images, labels = create_linear_case()
    merging, state = LazyMerge(inner, 0), get_state(inner)
    with pytest.raises(ValueError, match=r"Integrator\.potential"):
        evaluate_batch(Integrator(merging, "attribute"), images, labels, EPS)
    assert get_state(inner) == state and not merging.is_merged


def test_update_on_large_batches_only_is_restored_and_named():
    inner, images, labels = create_linear_case()
    model = AdaptingModel(inner, lambda *_: None)
    model.register_forward_pre_hook(
        lambda _, x: (len(x[0]) > 12 and inner[1].bias.data.add_(1), None)[1]
    )
    state = get_state(inner)
    with pytest.raises(ValueError, match=r"Linear\.bias"):
        evaluate_batch(model, images, labels, EPS)
    assert get_state(inner) == state


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x), nn.Sequential])
def test_dropout_that_the_caller_switched_on_is_kept(wrap):
    inner, images, labels = create_linear_case()
    model = nn.Sequential(nn.Dropout(), inner).eval()
    model[0].train()
    torch.manual_seed(0)
    votes = torch.stack([model(images).argmax(1) == labels for _ in range(400)]).float().mean(0)
    evaluation = evaluate_batch(wrap(model), images, labels, 0)
    assert (votes > 0.6).sum() <= evaluation.correct <= (votes > 0.4).sum() < 20
    assert model[0].training and not model.training
    assert "randomized" in Attack(model, eps=EPS, method="screen").run(images, labels).notes[0]


def test_new_batch_norm_in_a_model_in_eval_mode_is_switched():
    inner, images, labels = create_linear_case()
    expected = count_exactly(inner, images, labels)
    state = get_state(inner.append(nn.BatchNorm1d(10, eps=0)))
    assert count_by_evaluation(inner, images, labels) == expected
    assert get_state(inner) == state and inner[2].training and not inner.training


class Integrator(nn.Module):
    def __init__(self, model, form):
        super().__init__()
        self.model, self.form, self.history = model, form, []
        self.potential = torch.zeros(10) if form == "in_place" else 0

    def forward(self, x):
        logits = self.model(x)
        if self.form == "list":
            self.history.append(logits.detach().mean(0))
            return logits + sum(self.history)
        if self.form == "in_place":
            return logits + self.potential.add_(logits.detach().mean(0))
        self.potential = 0.5 * self.potential + logits
        return self.potential


@each_interface
@pytest.mark.parametrize("form", ["attribute", "in_place", "list"])
def test_stateful_model_is_refused_by_name(call, form):
    inner, images, labels = create_linear_case()
    model = Integrator(inner, form)
    with pytest.raises(ValueError, match=r"state.*Integrator\.(potential|history)"):
        call(model, images, labels, eps=EPS)
    assert not torch.as_tensor(model.potential).any() and not model.history


def test_stateful_model_works_behind_a_reset():
    inner, images, labels = create_linear_case()
    model = Integrator(inner, "attribute")
    counts = count_by_evaluation(
        lambda x: setattr(model, "potential", 0) or model(x), images, labels
    )
    assert counts == count_exactly(inner, images, labels)


class TrainingHolder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = nn.Sequential(nn.Dropout(), model)

    def train(self, trainer=None, **options):
        trainer()

    def forward(self, x):
        return self.model(x)


def test_holder_whose_train_method_starts_training():
    inner, images, labels = create_linear_case()
    model = TrainingHolder(inner)
    assert count_by_evaluation(model, images, labels) == count_exactly(inner, images, labels)
    assert model.training and model.model[0].training


class UnmergingLayer(LazyMerge):
    def train(self, mode=True):
        if mode and self.is_merged:
            self.weight.data.div_(2)
            self.is_merged = False
        return super().train(mode)

    def forward(self, x):
        if not (self.training or self.is_merged):
            self.weight.data.mul_(2)
            self.is_merged = True
        return self.model(x)


@each_interface
def test_merge_that_train_reverts_leaves_the_original_weight(call):
    inner, images, labels = create_linear_case()
    model, state = UnmergingLayer(inner, 0).train(), get_state(inner)
    call(model, images, labels, eps=EPS)
    assert get_state(inner) == state and not model.is_merged


def test_write_without_gradients_is_found_beside_attention():
    inner, images, labels = create_linear_case()

    def shift_bias(x):
        if not torch.is_grad_enabled():
            inner[1].bias.data.add_(1e-6)
        return x

    model, state = WrappedModel(inner, shift_bias), get_state(inner)
    model.attention = nn.MultiheadAttention(4, 1)
    with pytest.raises(ValueError, match=r"Linear\.bias"):
        evaluate_batch(model, images, labels, EPS)
    assert get_state(inner) == state
