"""Adaptive attacks: early logits, a criterion's classes, far classes, labels and surrogates."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import assets
from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.models.interfaces import evaluate_batch
from tests.models.linear import EPS, count_by_evaluation, count_exactly, create_linear_case
from tests.models.test_model_state import get_state
from thundernna_ext import Attack, adversarial_loss, attack, find_min_perturbation
from thundernna_ext.runtime.suites import cascade, queries


def create_inference_function(model, history):
    """Each statement is valid only under no_grad."""

    @torch.no_grad()
    def forward(x):
        x = (x + 1).log().exp().sub_(1)
        assert not x.requires_grad and x.mean().numpy() < 1
        history.append(x.mean())
        return assets.ReversedMargin(model)(x)

    return forward


POST_PROCESSING = {
    "no_grad": lambda model: torch.no_grad()(model.forward),
    "inference_code": lambda model: create_inference_function(model, []),
    "reversed": assets.ReversedMargin,
    "steep_tanh": lambda model: lambda x: (1e4 * ((z := model(x)) - z.amax(1, True))).tanh(),
    "one_hot": lambda model: lambda x: F.one_hot(model(x).argmax(1), 10).float(),
    "numpy": lambda model: lambda x: torch.from_numpy(model(x).numpy().argsort(1).argsort(1) * 1.0),
    "in_place": lambda model: (
        lambda x: (z := model(x)).sub_(z.detach().amax(1, keepdim=True)).sign_()
    ),
    "vote": lambda model: (
        lambda x: sum(F.one_hot((model(x) * k).argmax(1), 10) for k in (1, 2)) / 2
    ),
    "rounded_input": lambda model: assets.ReversedMargin(
        lambda x: model((x * 2**20).round() / 2**20)
    ),
}


@pytest.mark.parametrize("name", POST_PROCESSING)
def test_post_processing_does_not_change_the_verdicts(name):
    model, images, labels = create_linear_case(16)
    defended = POST_PROCESSING[name](model)
    assert count_by_evaluation(defended, images, labels) == count_exactly(model, images, labels)


def test_no_grad_does_not_hide_the_logits_under_l1():
    model, images, labels = create_linear_case(16)
    defended = torch.no_grad()(assets.ReversedMargin(model).forward)
    attacks = (Attack(f, method="cascade", norm="l1", eps=0.2, seed=0) for f in (model, defended))
    expected, actual = (each.run(images, labels) for each in attacks)
    assert torch.equal(actual.success, expected.success) and 3 < expected.success.sum() < 16
    assert "early-logit screen" in actual.attacks and "square" not in actual.attacks


@pytest.mark.parametrize(
    "step", [lambda x: torch.from_numpy(x.numpy()), lambda x: x * 2**20 // 1 / 2**20]
)
def test_a_gradient_that_only_some_passes_have_stops_no_attack(step):
    model, images, labels = create_linear_case(16)
    defended = torch.no_grad()(lambda x: model(step(x) if len(x) > 4 else x))
    assert (
        count_by_evaluation(defended, images, labels)[1] < count_exactly(model, images, labels)[0]
    )


def test_the_screen_makes_queries_behind_an_uninformative_substitute_gradient(monkeypatch):
    monkeypatch.setattr(cascade, "_FIRST_QUERY_COUNT", 100)
    model, images, labels = create_linear_case(16)
    defended = torch.no_grad()(lambda x: model(x + 1e-4 * (1e8 * x).sin()))
    result = Attack(defended, method="screen", eps=EPS).run(images, labels)
    assert (result.forward_passes - result.gradient_passes)[~result.success].min() > 100


def test_a_zero_gradient_of_the_first_sample_does_not_affect_the_others():
    model, images, labels = create_linear_case(16)
    images[0] = 0
    defended = torch.no_grad()(lambda x: model(x.relu()))
    labels[0] = defended(images).argmax(1)[0]
    assert (
        "early-logit screen"
        in Attack(defended, method="screen", eps=EPS).run(images, labels).attacks
    )


def test_tensors_that_a_model_keeps_under_no_grad_have_no_graph():
    model, images, labels = create_linear_case(16)
    attack = Attack(create_inference_function(model, history := []), method="screen", eps=EPS)
    assert "early-logit screen" in attack.run(images, labels).attacks
    assert not any(each.requires_grad for each in history)


@pytest.mark.parametrize(
    "defend",
    [
        lambda f: torch.inference_mode()(f),
        lambda f: torch.no_grad()(lambda x: f(x + 1e-4 * (1e8 * x).sin())),
        lambda f: torch.no_grad()(lambda x: f(x + 0 * x.unique().sum())),
    ],
    ids=["inference_mode", "uninformative_gradient", "no_derivative"],
)
def test_misleading_scores_without_a_gradient_are_attacked_through_their_labels(
    monkeypatch, defend
):
    monkeypatch.setattr(queries, "DECISION_QUERY_COUNT", 500)
    model, images, labels = create_linear_case(10)
    defended = defend(assets.ReversedMargin(model).forward)
    expected = count_exactly(model, images, labels, 0.04)[1]
    assert evaluate_batch(defended, images, labels, 0.05).robust[0.05] <= expected < 3


@pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")
@pytest.mark.parametrize("class_count", [1, 2])
def test_saturated_binary_scores_are_attacked_through_their_logits(class_count):
    inner, images, _ = create_linear_case(16, class_count)
    center = (lambda z: z) if class_count == 1 else (lambda z: z - z.mean(1, keepdim=True))
    options = {"eps": 0.03, "method": "screen", "output": "logits", "seed": 0}
    bare, saturated = (
        Attack(model, **options).run(images).success
        for model in (inner, lambda x: (1e6 * center(inner(x))).tanh())
    )
    assert torch.equal(saturated, bare) and bare.any()


def test_a_probable_class_is_tried_whatever_its_l2_distance():
    """Under L-infinity a dense row is far nearer than a sparse one of the same L2 norm."""
    model = nn.Linear(400, 100).eval()
    model.weight.data = torch.cat(
        [torch.zeros(1, 400), torch.full((1, 400), 0.01), torch.eye(400)[:98]]
    )
    model.bias.data = -model.weight.data.sum(1) / 2 - torch.tensor([0, 0.1] + [0.11] * 98)
    distance = find_min_perturbation(model, torch.full((1, 400), 0.5)).distance
    assert distance.item() == pytest.approx(0.1 / 4, rel=0.01)


def test_a_temperature_needs_no_second_attack():
    model, images, labels = create_linear_case(16)
    result = evaluate_batch(lambda x: (model(x) / 3).softmax(1), images, labels, EPS)
    assert not any("post-processes" in note for note in result.notes)


def test_smallest_perturbation_behind_post_processing():
    model, images, labels = create_linear_case(4)
    expected = find_min_perturbation(model, images, labels).distance
    actual = find_min_perturbation(assets.ReversedMargin(model), images, labels).distance
    torch.testing.assert_close(actual, expected, rtol=0.04, atol=0)


def find_best_corners(model, images, labels, eps, criterion):
    """Whether the best corner toward any class meets `criterion`: a lower bound."""
    weight = model[1].weight.detach()
    steps = [(weight[k] - weight[labels]).sign().view_as(images) * eps for k in range(len(weight))]
    return torch.stack([criterion(model(images + step), labels) for step in steps]).any(0)


def test_a_reject_class_does_not_absorb_the_attack():
    inner, images, labels = create_linear_case(60)
    level = inner(images).amax(1).min().item() - 0.01

    def is_accepted_error(output, labels):
        return (output[:, :10].amax(1) > level) & (output[:, :10].argmax(1) != labels)

    model = lambda x: F.pad(inner(x), (0, 1), value=level)  # noqa: E731
    result = Attack(model, eps=0.03, method="cascade", is_adversarial=is_accepted_error, seed=0)
    expected = find_best_corners(inner, images, labels, 0.03, is_accepted_error)
    assert (result.run(images, labels).success >= expected).all() and 0 < expected.sum() < 60


def test_clean_accuracy_counts_correct_predictions_under_a_criterion():
    model, images, labels = create_linear_case()
    model[1].weight.data, model[1].bias.data = 5 * model[1].weight.data, 5 * model[1].bias.data

    def is_confident_error(output, labels):
        return (output.argmax(1) != labels) & (output.softmax(1).amax(1) > 0.7)

    evaluation = evaluate_batch(model, images, labels, 0.04, is_adversarial=is_confident_error)
    is_correct = model(images).argmax(1) == labels
    expected = find_best_corners(model, images, labels, 0.04, is_confident_error) & is_correct
    assert evaluation.correct == is_correct.sum() and evaluation.fooled[0.04] >= expected.sum() > 0


@pytest.mark.parametrize("class_count", [100, 1000])
def test_the_nearest_class_may_rank_low(class_count):
    model, images, _ = create_linear_case(12, class_count, (1, 12, 12))
    weight, bias = model[1].weight.data, model[1].bias.data
    images = 0.5 + 0.02 * (images - 0.5)
    bias[0] += 3
    weight[1:4] *= 30
    bias[1:4] = -(images.flatten(1) @ weight[1:4].T).amax(0) - 1
    logits = model(images).detach()
    labels, slopes = logits.argmax(1), (weight - weight[0]).abs().sum(1)
    distances, nearest = ((logits[:, :1] - logits) / slopes)[:, 1:].min(1)
    ranks = (logits > logits.gather(1, nearest[:, None] + 1)).sum(1)
    assert not labels.any() and ranks.min() > 40
    found = find_min_perturbation(model, images, labels).distance
    torch.testing.assert_close(found, distances.double(), rtol=0.01, atol=0)
    result = Attack(model, eps=1.02 * distances, method="cascade", seed=0).run(images, labels)
    assert result.success.all() and result.audit.sample_count == 0


def test_class_indices_get_a_verdict(monkeypatch):
    monkeypatch.setattr(queries, "FULL_QUERY_COUNT", 1500)
    model, images, labels = create_linear_case(10)
    correct, robust = count_by_evaluation(lambda x: model(x).argmax(1), images, labels)
    expected, looser = (count_exactly(model, images, labels, eps) for eps in (EPS, 0.8 * EPS))
    assert correct == expected[0] and expected[1] <= robust <= looser[1] < correct


def hide_gradient(model):
    weight, bias = (each.detach().numpy() for each in model[1].parameters())
    return lambda x: x.flatten(1).numpy() @ weight.T + bias


@pytest.mark.parametrize("is_label_only", [False, True])
@pytest.mark.parametrize("method", ["fgsm", "pgd", "apgd_targeted", "screen", "cascade"])
def test_gradients_come_from_the_surrogate(method, is_label_only):
    twin, images, labels = create_linear_case(12)
    scores = hide_gradient(twin)
    model = (lambda x: scores(x).argmax(1)) if is_label_only else scores
    options = {"eps": EPS, "method": method, "seed": 0, "engine": "eager"}
    result = Attack(model, surrogate=twin, **options).run(images, labels)
    assert torch.equal(result.success, Attack(twin, **options).run(images, labels).success)
    assert torch.equal(result.success, twin(result.adversarial).argmax(1) != labels)
    assert not result.masked.any()


@pytest.mark.parametrize("early_stop", [False, True])
def test_only_the_model_gives_verdicts_and_only_its_passes_count(early_stop):
    model, images, labels = create_linear_case()
    surrogate, counts = nn.Sequential(copy.deepcopy(model), nn.BatchNorm1d(10)), []
    surrogate[0][1].bias.data += torch.randn(10, generator=torch.Generator().manual_seed(0))
    state = get_state(surrogate)
    counted = lambda x: counts.append(len(x)) or model(x)  # noqa: E731
    options = {"eps": EPS, "method": "pgd", "early_stop": early_stop, "seed": 0}
    result = Attack(counted, surrogate=[surrogate, surrogate], **options).run(images, labels)
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != labels)
    assert result.forward_passes.sum() == sum(counts) and result.gradient_passes.max() == 10
    assert get_state(surrogate) == state and surrogate.training


def test_training_and_smallest_perturbations_take_a_surrogate():
    model, images, labels = create_linear_case(4)
    twin, options = copy.deepcopy(model), {"eps": EPS, "seed": 0}
    expected = adversarial_loss(model, images, labels, **options)
    assert adversarial_loss(model, images, labels, surrogate=twin, **options) == expected
    actual = find_min_perturbation(hide_gradient(model), images, labels, surrogate=twin).distance
    expected = find_min_perturbation(model, images, labels).distance
    torch.testing.assert_close(actual, expected, rtol=0.04, atol=0)


def test_unusable_surrogates_are_refused():
    model, images, labels = create_linear_case()
    for message, options in {
        "3 classes and model has 10": {"surrogate": create_linear_case(1, 3)[0]},
        "surrogate has no gradient": {"surrogate": hide_gradient(model)},
        "leave out surrogate": {"surrogate": model, "method": "square"},
        "leave out surrogate,": {"surrogate": model, "method": "autoattack"},
        "This is about surrogate=": {"surrogate": "twin.onnx"},
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            attack(model, images, labels, eps=EPS, **options)
