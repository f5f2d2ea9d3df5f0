"""`evaluate_union` against separate `evaluate` calls."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.evaluation.test_evaluate import create_loader, create_problem
from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.runtime.cliff import EPS, create_cliff_model, create_samples
from thundernna_ext import MaskedGradientWarning, evaluate, evaluate_union
from thundernna_ext.evaluation import Verdict, batches, run
from thundernna_ext.evaluation.report import compute_wilson_interval

# On `create_problem`, each of them fools samples that the others do not.
THREATS = {"linf": 0.05, "l2": 0.145, "l1": 0.26}
RANDOM_STEP = {"method": "pgd", "steps": 2, "precision": "full"}


def assert_equals_separate_calls(union, model, loader, threats, **options):
    assert list(union.evaluations) == list(threats)
    for norm, budgets in threats.items():
        expected = evaluate(model, loader, budgets=budgets, norm=norm, keep_samples=True, **options)
        actual = union.evaluations[norm]
        # The first call on a model spends a few forward passes on choosing an engine.
        ignored = {} if options.get("max_queries") else {"forward_passes": None}
        assert actual.to_dict() | ignored == expected.to_dict() | ignored
        for name in vars(actual.per_sample).keys() - ignored.keys() if actual.per_sample else ():
            values = [getattr(each.per_sample, name) for each in (actual, expected)]
            assert torch.equal(*values) if torch.is_tensor(values[0]) else values[0] == values[1]


@pytest.mark.parametrize("options", [{}, {"max_queries": 60}, {"seed": 3, **RANDOM_STEP}])
def test_each_norm_equals_a_separate_call(options):
    model, images, labels = create_problem(40)
    loader, threats = create_loader(images, labels), THREATS | {"linf": [0.02, 0.05]}
    if "max_queries" in options:  # It would leave the smaller budget untested.
        threats = THREATS
    union = evaluate_union(model, loader, threats, keep_samples=True, **options)
    assert_equals_separate_calls(union, model, loader, threats, **options)
    survived = [each.per_sample.distance.isinf() for each in union.evaluations.values()]
    is_robust = torch.stack(survived).all(0)
    assert torch.equal(union.verdicts == Verdict.ROBUST, is_robust)
    assert 0 < union.robust == is_robust.sum()
    assert (union.samples, union.correct, union.fooled) == (40, 36, 36 - union.robust)
    assert union.accuracy == union.robust / 40
    assert union.interval == pytest.approx(compute_wilson_interval(union.robust, 40))
    assert union.class_accuracy == pytest.approx(
        {k: is_robust[labels == k].double().mean().item() for k in labels.tolist()}
    )


@settings(max_examples=3, deadline=None)
@given(st.integers(1, 40), st.permutations(list(THREATS)))
def test_the_worst_case_depends_on_neither_batches_nor_order(batch_size, norms):
    """The sampler repeats samples, so an index does not identify a row."""
    model, images, labels = create_problem(60)
    rows = sorted([*range(60), *range(0, 60, 7)])
    loader = create_loader(images, labels, batch_size=batch_size, sampler=rows)
    options = {"method": "apgd_targeted", "steps": 5, "precision": "full"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "POOL_SAMPLES", 30)
        union = evaluate_union(model, loader, {norm: THREATS[norm] for norm in norms}, **options)
    whole = evaluate_union(model, [(images, labels)], THREATS, keep_samples=True, **options)
    assert union.verdicts is None and union.robust == (whole.verdicts[rows] == Verdict.ROBUST).sum()
    assert union.robust < min(each.robust[THREATS[n]] for n, each in union.evaluations.items())


def test_a_generator_is_read_once_and_the_audit_reaches_the_worst_case(monkeypatch):
    monkeypatch.setattr(batches, "POOL_SAMPLES", 6)
    monkeypatch.setattr(run, "MEMORY_BYTE_COUNT", 1)
    model, (images, labels, is_vulnerable) = create_cliff_model(), create_samples(9)
    labels[1], threats, seen = 1, {"l2": 0.01, "linf": EPS}, []
    loader = list(zip(images.split(3), labels.split(3), strict=True))
    union = evaluate_union(model, iter(loader), threats, steps=10, on_batch=seen.append)
    assert [each.audit.escalated for each in union.evaluations.values()] == [False, True]
    assert (union.robust, union.fooled) == (5, 3)
    assert_equals_separate_calls(union, model, loader, threats, steps=10)
    assert f"linf: Audit: {union.evaluations['linf'].audit}" in str(union)

    assert torch.cat([each["l2"].indices for each in seen]).tolist() == list(range(9))
    assert torch.equal(
        torch.cat([each["linf"].predictions[:, 0] for each in seen]) == 9, is_vulnerable
    )


def test_the_probe_and_the_clean_pass_are_shared():
    (linear, images, labels), sizes = create_problem(40), []

    def model(x):
        sizes.append(len(x))
        return linear(x)

    clean = evaluate(model, [(images, labels)], budgets=0)
    sizes.clear()
    union = evaluate_union(model, [(images, labels)], THREATS, engine="eager", **RANDOM_STEP)
    charged_count = sum(each.forward_passes for each in union.evaluations.values())
    assert sum(sizes) == charged_count - 2 * clean.forward_passes > 0


@pytest.mark.parametrize("kind", ["ensemble", "mixing", "arguments", "no labels"])
def test_other_models_equal_separate_calls(kind):
    model, images, labels = create_problem(6)
    loader, options = create_loader(images, labels, batch_size=3), {"steps": 5}
    linear, threats = model, {"linf": 0.05, "l2": 0.145}
    if kind == "ensemble":
        model = [nn.Sequential(model, nn.Softmax(1)), create_problem(seed=1)[0]]
    elif kind == "mixing":
        model = lambda x: linear(x - 0.1 * x.mean(0))  # noqa: E731
    elif kind == "arguments":
        model = lambda x, offsets: linear(x) + offsets  # noqa: E731
        options = {"model_kwargs": {"offsets": torch.eye(6)}, **RANDOM_STEP}
    else:
        loader = list(images.split(3))
    union = evaluate_union(model, loader, threats, **options)
    assert_equals_separate_calls(union, model, loader, threats, **options)


def test_a_masked_sample_is_unknown_unless_another_threat_fools_it():
    """The output is NaN once two values have moved, which a step under L1 avoids."""
    images = torch.tensor([[0.5, 0.5, 0.5], [0.3, 0.5, 0.5], [0.1, 0.5, 0.5]])

    def model(x):
        margin = 10 * x[:, :1] + x[:, 1:].sum(1, keepdim=True) - 6.5
        is_moved = (x[:, 1:] - 0.5).abs().amin(1, keepdim=True) > 0.005
        return torch.cat([margin * 0, margin + torch.where(is_moved, torch.nan, 0)], 1)

    loader = [(images, torch.zeros(3, dtype=torch.int64))]
    with pytest.warns(MaskedGradientWarning, match="linf: .* 3 of 3") as warnings:
        union = evaluate_union(model, loader, {"linf": 0.01, "l1": 0.1}, method="fgsm")
    assert len(warnings) == 1
    assert (union.robust, union.fooled, union.masked) == (0, 1, 2)
    assert union.accuracy_range == (0, 2 / 3) and union.interval[1] > 2 / 3
    assert union.notes[0].startswith("linf: The gradient is masked")
    assert str(union).splitlines()[4].split()[:5] == ["worst", "case", "0.0%", "-", "66.7%"]
    assert "Masked" in union.to_latex()


def test_segmentation_takes_each_images_lowest_pixel_accuracy():
    torch.manual_seed(0)
    model, images = nn.Conv2d(3, 4, 1).eval(), torch.rand(12, 3, 4, 4)
    labels = model(images).argmax(1)
    labels[:, 0], options = 255, {"task": "segmentation", "ignore_index": 255, "steps": 5}
    threats = {"linf": 0.06, "l2": 0.17}
    union = evaluate_union(model, [(images, labels)], threats, keep_samples=True, **options)
    predictions = [each.per_sample.predictions[:, 0] for each in union.evaluations.values()]
    counts = (torch.stack(predictions) == labels).sum((2, 3))
    assert union.accuracy == counts.amin(0).sum().item() / (12 * 12)
    assert counts.amin(0).sum() < counts.sum(1).min()
    assert union.to_dict()["miou"] < union.to_dict()["clean_miou"] == 1


@pytest.mark.parametrize(
    ("threats", "options", "error", "message"),
    [
        ({}, {}, ValueError, "a budget for each norm"),
        ([("linf", 0.1)], {}, TypeError, "a budget for each norm"),
        ({"linf": 0.1, "l3": 1}, {}, ValueError, "norm='l3' is unknown"),
        ({"linf": 0.1, "l2": None}, {}, TypeError, "budgets of 'l2'"),
        ({"linf": 0.1, "l2": -1}, {}, ValueError, "budgets of 'l2'"),
        ({"l2": 0.5, "linf": 8}, {}, ValueError, "did you mean 8/255"),
        ({"l2": 0.5, "l0": [1, 1.5, 2]}, {}, ValueError, "1.5"),
        ({"l2": 0.5, "patch": 3}, {}, ValueError, "patch"),
        ({"l2": 0.5, "l0": 3}, {"method": "autoattack"}, ValueError, "support norm='l0'"),
        ({"l2": 0.5, "l0": 3}, {"output": "labels"}, ValueError, "support norm='l0'"),
        (THREATS, {"norm": "l2"}, TypeError, "leave out norm"),
        (THREATS, {"budgets": [0.1]}, TypeError, "leave out budgets"),
        (THREATS, {"method": "pgd", "step_size": 0.01}, ValueError, "units of one norm"),
        (THREATS, {"on_batch": []}, TypeError, "on_batch must be a function"),
    ],
)
def test_invalid_input_raises_before_any_attack(threats, options, error, message, monkeypatch):
    model, images, labels = create_problem(4)
    monkeypatch.delattr(run.Evaluator, "attack_batch")
    with pytest.raises(error, match=message):
        evaluate_union(model, [(images, labels)], threats, **options)
