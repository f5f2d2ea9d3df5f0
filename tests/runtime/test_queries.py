"""`max_queries` bounds every pass of the model, as the model itself counts them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import assets
from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.models.interfaces import evaluate_batch
from tests.models.linear import EPS, count_exactly, create_linear_case
from thundernna_ext import Attack, attack, evaluate, find_min_perturbation
from thundernna_ext.runtime.strategies import STRATEGIES

pytestmark = pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")
WRAPPERS = {
    "plain": lambda model: model,
    "labels": lambda model: lambda x: model(x).argmax(1),
    "reversed": assets.ReversedMargin,
    "rounded": lambda model: lambda x: model((x * 255).round() / 255),
    "batch": lambda model: lambda x: model(x) + 0.1 * model(x).mean(0),
    "squeezed": lambda model: lambda x: model(x).squeeze().softmax(1),
}


class CountedModel:
    def __init__(self, model):
        self.model, self.counts = model, []

    def __call__(self, x):
        self.counts.append(len(x))
        return self.model(x)


def assert_within(model, result, max_queries):
    assert sum(model.counts) <= max_queries * len(result.forward_passes)
    assert sum(model.counts) <= result.forward_passes.sum()
    assert result.forward_passes.max() <= max_queries


@pytest.mark.parametrize("method", STRATEGIES)
@settings(max_examples=6)
@given(st.integers(25, 150), st.integers(3, 9), st.sampled_from(list(WRAPPERS)), st.booleans())
def test_every_method_stays_within_the_limit(method, max_queries, count, wrapper, repeats):
    inner, images, labels = create_linear_case(count)
    is_suited = wrapper != "labels" or method in ("decision", "screen", "cascade")
    defended = WRAPPERS[wrapper if is_suited else "plain"](inner)
    options = {"restarts": 3, "steps": 20} if repeats and method != "autoattack" else {}
    model = CountedModel(defended)
    options |= {"eps": EPS, "method": method, "max_queries": max_queries, "seed": 0}
    result = Attack(model, **options).run(images, labels)
    assert_within(model, result, max_queries)
    assert result.distance.max() <= EPS
    output = defended(result.adversarial)
    assert torch.equal(result.success, (output.argmax(1) if output.dim() > 1 else output) != labels)


@pytest.mark.parametrize("max_queries", [20, 60, 900])
@pytest.mark.parametrize("wrapper", ["plain", "labels", "reversed"])
def test_curves_and_distances_stay_within_the_limit(wrapper, max_queries):
    inner, images, labels = create_linear_case(8, 20)
    for budgets in [EPS, 2 * EPS, 0.1], None:
        model, options = CountedModel(WRAPPERS[wrapper](inner)), {"max_queries": max_queries}
        evaluation = evaluate(
            model, [(images, labels)], budgets=budgets, keep_samples=True, **options
        )
        assert_within(model, evaluation.per_sample, max_queries)


def test_what_was_found_within_the_limit_is_returned():
    model, images, labels = create_linear_case()
    evaluation = evaluate_batch(model, images, labels, EPS, max_queries=40)
    assert (evaluation.correct, evaluation.robust[EPS]) == count_exactly(model, images, labels)
    assert any("max_queries=40 cut" in note for note in evaluation.notes)
    actual = find_min_perturbation(model, images, labels, max_queries=40).distance
    torch.testing.assert_close(
        actual, find_min_perturbation(model, images, labels).distance, rtol=0.01, atol=0
    )


def test_a_generous_limit_changes_nothing():
    model, images, labels = create_linear_case()
    options = {"eps": EPS, "method": "pgd", "seed": 0, "engine": "eager"}
    limited = attack(model, images, labels, max_queries=100, **options)
    assert torch.equal(limited, attack(model, images, labels, **options))


def test_a_surrogate_spends_no_queries_on_its_steps():
    inner, images, labels = create_linear_case()
    model, options = CountedModel(inner), {"method": "apgd", "steps": 50, "max_queries": 10}
    result = Attack(model, eps=EPS, surrogate=inner, **options).run(images, labels)
    assert_within(model, result, 10)
    assert (result.gradient_passes == 50).all()


def test_a_surrogate_comes_before_the_limit_is_spent():
    inner, images, labels = create_linear_case()
    model = assets.ReversedMargin(inner)
    evaluation = evaluate_batch(model, images, labels, EPS, max_queries=30, surrogate=inner)
    assert (evaluation.correct, evaluation.robust[EPS]) == count_exactly(inner, images, labels)


@pytest.mark.parametrize("max_queries", [12, 240])
def test_attacks_that_did_not_complete_are_no_evidence(max_queries):
    model, images, labels = create_linear_case()
    evaluation = evaluate_batch(model, images, labels, EPS, max_queries=max_queries)
    assert [check.passed for check in evaluation.checks] == [None] * 5
    assert evaluation.audit.sample_count == 0 and "max_queries left" in str(evaluation.audit)


def test_votes_count_too():
    inner, images, labels = create_linear_case(6)
    model = CountedModel(lambda x: inner(x + 0.05 * torch.randn_like(x)))
    result = Attack(model, eps=EPS, method="cascade", max_queries=700).run(images, labels)
    assert_within(model, result, 700)


@pytest.mark.parametrize("max_queries", [1, 4])
def test_too_small_a_limit_is_an_error_before_it_is_exceeded(max_queries):
    inner, images, labels = create_linear_case(2)
    model = CountedModel(inner)
    with pytest.raises(ValueError, match="max_queries leaves too few passes"):
        attack(model, images, labels, eps=EPS, max_queries=max_queries)
    assert sum(model.counts) <= 2 * max_queries
