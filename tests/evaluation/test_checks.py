"""The checklist against gradient masking."""

import torch

from tests import assets
from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.models.interfaces import evaluate_batch
from tests.models.linear import EPS, create_linear_case
from tests.toys import WrappedModel


def get_statuses(model, images, labels, eps=EPS, **options):
    evaluation = evaluate_batch(model, images, labels, eps, **options)
    assert all(check.detail for check in evaluation.checks)
    return [check.passed for check in evaluation.checks], str(evaluation)


def test_a_sound_model_passes():
    model, images, labels = create_linear_case()
    statuses, text = get_statuses(model, images, labels)
    assert statuses == [True, True, None, True, True] and "failed" not in text
    assert get_statuses(model, images, labels, surrogate=model)[0] == [True] * 5


def test_other_methods_apply_what_they_can():
    model, images, labels = create_linear_case(10)
    assert get_statuses(model, images, labels, method="pgd")[0] == [None] * 5
    statuses, _ = get_statuses(model, images, labels, 0.2, method="autoattack")
    assert statuses == [None, True, None, None, None]


def test_a_surrogates_gradient_is_not_the_models_own():
    model, images, labels = create_linear_case(10)
    statuses, _ = get_statuses(lambda x: model(x).argmax(1), images, labels, surrogate=model)
    assert statuses == [None, None, False, None, True]


def test_a_reversed_gradient_fails_against_the_early_logits():
    model, images, labels = create_linear_case()
    statuses, text = get_statuses(assets.ReversedMargin(model), images, labels)
    assert statuses[2] is False and "Check failed: a surrogate does no better" in text


def test_a_zero_gradient_fails_against_queries_and_without_a_budget():
    class ZeroGradient(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad * 0)

    model, images, labels = create_linear_case(16)
    statuses, _ = get_statuses(WrappedModel(model, ZeroGradient.apply), images, labels)
    assert statuses[1] is False and statuses[3] is False


def test_one_step_that_beats_many_is_reported():
    """Only one corner is adversarial. The clean input's cross-entropy points to it, no single
    class's margin does, and every other gradient points away."""

    def model(x):
        shift = (x - 0.5) / EPS
        is_clean = (-1e4 * shift.square().sum(1, keepdim=True)).exp()
        slopes = is_clean * (shift @ torch.tensor([[2.0, -1.0], [-1.0, 2.0]]))
        at_corner = (1e3 * (shift.amin(1, keepdim=True) - 0.998)).clamp(0, 1)
        others = slopes - 0.01 * shift.sum(1, keepdim=True) + 10 * at_corner - 5
        return torch.cat([at_corner * 0, others], 1)

    images, labels = torch.full((4, 2), 0.5), torch.zeros(4, dtype=torch.int64)
    statuses, text = get_statuses(model, images, labels)
    assert statuses[0] is False and "one step then fooled 4 more" in text
