"""Models that rule classes out, with a logit of -inf or a large negative one."""

import pytest
import torch

from tests import toys
from tests.models.linear import EPS, count_by_evaluation, count_exactly, create_linear_case
from thundernna_ext import Attack, attack, reference
from thundernna_ext.runtime.suites import autoattack

MASK_VALUES = [-torch.inf, torch.finfo(torch.float32).min, -1e9, -1e4]


def create_masked_case(finite_count, mask_value, dtype=torch.float32):
    """The masked model, the one of only its first classes, images, and their predictions."""
    linear, images, _ = create_linear_case()
    linear, images = linear.to(dtype), images.to(dtype)
    mask = torch.zeros(10, dtype=dtype).masked_fill(torch.arange(10) >= finite_count, mask_value)
    masked = toys.WrappedModel(linear, after=lambda z: z + mask)
    restricted = toys.WrappedModel(linear, after=lambda z: z[:, :finite_count])
    return masked, restricted, images, restricted(images).argmax(1)


@pytest.mark.parametrize("finite_count", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "apgd", "loss": "dlr", "steps": 10},
        {"method": "apgd_targeted", "steps": 3},
        {"method": "fab", "steps": 3},
        {"method": "autoattack"},
    ],
    ids=lambda options: options["method"],
)
def test_robust_accuracy_is_exact(monkeypatch, options, finite_count):
    monkeypatch.setattr(autoattack, "_STEPS", 3)
    monkeypatch.setattr(autoattack, "_QUERY_COUNT", 3)
    monkeypatch.setitem(autoattack._APGD, "steps", 3)
    for mask_value in MASK_VALUES[:2]:
        masked, restricted, images, labels = create_masked_case(finite_count, mask_value)
        expected = count_exactly(restricted, images, labels)
        assert finite_count == 1 or expected[1] < expected[0]
        assert count_by_evaluation(masked, images, labels, seed=0, **options) == expected


@pytest.mark.parametrize("mask_value", MASK_VALUES)
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("finite_count", "is_targeted"), [(2, False), (2, True), (3, True)])
def test_dlr_is_the_margin_without_enough_classes(finite_count, is_targeted, norm, mask_value):
    masked, restricted, images, labels = create_masked_case(finite_count, mask_value)
    options = {"eps": 0.05, "norm": norm, "method": "apgd", "steps": 4, "seed": 0}
    options |= {"targets": (labels + 1) % finite_count} if is_targeted else {}
    expected = attack(restricted, images, labels, loss="margin", **options)
    for function in (attack, reference.attack):
        actual = function(masked, images, labels, loss="dlr", **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("mask_value", MASK_VALUES)
def test_a_ruled_out_target_is_missed_but_not_masked(mask_value):
    masked, _, images, labels = create_masked_case(5, mask_value)
    options = {"method": "apgd", "loss": "dlr", "steps": 3, "targets": 9, "seed": 0}
    result = Attack(masked, eps=EPS, **options).run(images, labels)
    assert not result.success.any() and not result.masked.any() and result.notes == ()


@pytest.mark.parametrize("method", ["apgd_targeted", "fab"])
def test_ruled_out_target_classes_agree_with_the_reference(method):
    masked, _, images, labels = create_masked_case(3, -torch.inf, torch.float64)
    options = {"eps": EPS, "method": method, "steps": 2, "seed": 0}
    actual, expected = (f(masked, images, labels, **options) for f in (attack, reference.attack))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-8)
