"""The notes of `method="autoattack"`. test_suites.py checks its verdicts."""

import pytest
import torch
from torch.nn import functional

from tests import toys
from tests.models.linear import EPS, count_exactly, create_linear_case
from thundernna_ext import Attack, evaluate
from thundernna_ext.runtime.suites import autoattack, autoattack_notes


@pytest.fixture(autouse=True)
def shorten_stages(monkeypatch):
    monkeypatch.setattr(autoattack, "_STEPS", 5)
    monkeypatch.setattr(autoattack, "_QUERY_COUNT", 60)
    monkeypatch.setitem(autoattack._APGD, "steps", 5)


def run_suite(model, images, labels, eps=EPS, **options):
    return Attack(model, eps=eps, method="autoattack", seed=0, **options).run(images, labels)


def purify_with_grad(x):
    with torch.enable_grad():
        copy = x.detach().requires_grad_()
        return x - 1e-3 * torch.autograd.grad(copy.square().sum(), copy)[0]


def purify_with_backward(x):
    with torch.enable_grad():
        copy = x.detach().requires_grad_()
        copy.square().sum().backward()
    return x - 1e-3 * copy.grad


def purify_with_transform(x):
    return x - 1e-3 * torch.func.grad(lambda copy: copy.square().sum())(x)


@pytest.mark.parametrize(
    ("wrappers", "options", "expected"),
    [
        ({"before": lambda x: x + 1e-3 * torch.randn_like(x)}, {}, "rand version"),
        ({"after": lambda z: z.softmax(1)}, {}, "converted to logits"),
        ({"after": lambda z: z.softmax(1)}, {"output": "logits"}, "read as logits"),
        ({"before": purify_with_grad}, {}, "calls autograd"),
        ({"before": purify_with_backward}, {}, "calls autograd"),
        ({"before": purify_with_transform}, {}, "calls autograd"),
    ],
)
def test_a_property_of_the_model_gets_a_note(wrappers, options, expected):
    model, images, labels = create_linear_case(5)
    torch.manual_seed(0)
    notes = run_suite(toys.WrappedModel(model, **wrappers), images, labels, **options).notes
    assert sum(expected in note for note in notes) == 1


@pytest.mark.parametrize(
    ("class_count", "expected"),
    [
        (3, ["too few for DLR", "only 2 of"]),
        (4, ["only 3 of"]),
        (9, ["only 8 of"]),
        (10, []),
    ],
)
def test_few_classes_get_a_note(class_count, expected):
    model, images, labels = create_linear_case(5, class_count)
    notes = run_suite(toys.WrappedModel(model), images, labels).notes
    assert all(text in note for text, note in zip(expected, notes, strict=True))


@pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")
def test_a_zero_gradient_and_successes_of_square_get_one_note_for_any_batch_size():
    model, images, labels = create_linear_case(12)
    model = toys.WrappedModel(model, after=lambda z: z.detach() + 0 * z)
    expected = {autoattack_notes.ZERO_GRADIENT, autoattack_notes.SQUARE_SUCCESS}
    result = run_suite(model, images, labels, eps=0.05)
    assert "square" in result.attacks and expected <= set(result.notes)
    loader = list(zip(images.split(6), labels.split(6), strict=True))
    options = {"method": "autoattack", "seed": 0, "progress": False, "batch_size": 6}
    notes = evaluate(model, loader, budgets=[0.05], **options).notes
    assert all(notes.count(note) == 1 for note in expected)


def test_a_criterion_is_met_and_fab_gets_a_note():
    model, images, labels = create_linear_case(20)

    def is_adversarial(logits, labels):
        return (logits + 0.3 * functional.one_hot(labels, 10)).argmax(1) != labels

    result = run_suite(model, images, labels, is_adversarial=is_adversarial)
    offsets = 0.3 * functional.one_hot(labels, 10)
    _, robust_count = count_exactly(lambda x: model(x) + offsets, images, labels)
    assert (~result.success).sum() == robust_count
    assert result.notes == (autoattack_notes.CRITERION,)
