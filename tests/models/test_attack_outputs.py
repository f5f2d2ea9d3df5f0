"""Attacks on models with each form of output."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import thundernna_ext
from tests import assets, toys
from tests.models.heads import BINARY_HEADS, MULTICLASS_HEADS, attach_head
from tests.models.interfaces import (
    count_successes,
    each_gradient_method,
    each_interface,
    each_method,
    evaluate_batch,
    run_attack,
)
from tests.models.test_output_structures import FeatureModel
from tests.toys import WrappedModel
from thundernna_ext import Attack, adversarial_loss, attack


@pytest.fixture
def binary_case(device):
    model = toys.create_linear_model(20, classes=1).to(device)
    images = toys.create_batch(model, (9, 20), device)[0]
    labels = (model(images)[:, 0] > 0).long()
    assert 0 < labels.sum() < 9
    return model, images, labels


@each_method
@pytest.mark.parametrize("head", [lambda z: z[:, 0], BINARY_HEADS["mean"]], ids=["logit", "mean"])
def test_one_score_with_every_method(binary_case, method, head):
    inner, images, labels = binary_case
    model = attach_head(inner, head, 100)
    assert count_successes(model, images, labels, method, eps=0) == 0
    result = run_attack(model, images, labels, method, eps=0.4)
    assert result.success.all()
    assert torch.equal(result.predictions, (inner(result.adversarial)[:, 0] > 0).long())


@pytest.mark.parametrize("name", ["mean", "reciprocal", "column", "clamp", "exported"])
def test_one_probability_through_every_interface(binary_case, name):
    inner, images, labels = binary_case
    model = attach_head(inner, BINARY_HEADS.get(name, torch.sigmoid))
    if name == "exported":
        model = torch.export.export(model, (images,)).module()
    evaluation = evaluate_batch(model, images, labels, 0.4)
    assert (evaluation.correct, evaluation.fooled[0.4]) == (9, 9)
    adversarial = attack(model, images, labels, eps=0.4)
    assert torch.equal(adversarial, attack(inner, images, labels, eps=0.4))
    assert torch.equal(adversarial, thundernna_ext.reference.attack(model, images, labels, eps=0.4))
    loss = adversarial_loss(model, images, labels, eps=0)
    if name != "clamp":  # There the loss stays finite at 0 and 1.
        expected = functional.binary_cross_entropy(model(images).flatten(), labels.float())
        torch.testing.assert_close(loss, expected)


def test_result_does_not_depend_on_whether_the_logits_lie_in_the_unit_range(binary_case):
    inner, images, labels = binary_case
    model = attach_head(inner, functional.leaky_relu, 0.9 / inner(images).max().item())
    together = run_attack(model, images, labels, "fgsm", eps=0.02)
    alone = run_attack(model, images[labels == 1], labels[labels == 1], "fgsm", eps=0.02)
    assert torch.equal(alone.success, together.success[labels == 1])
    assert torch.equal(alone.adversarial, together.adversarial[labels == 1])


@each_interface
def test_ambiguous_output_names_the_option(binary_case, call):
    inner, images, labels = binary_case
    model = attach_head(inner, lambda z: 0.5 + 0.2 * z.sin())
    with pytest.raises(ValueError, match="output="):
        call(model, images, labels, eps=0.01)
    call(model, images, labels, eps=0.01, output="probabilities")


@each_gradient_method
@pytest.mark.parametrize("name", ["log_of_softmax", "ensemble"])
def test_saturated_softmax_is_attacked_at_full_strength(case, method, name):
    model, images, labels = case
    saturated = attach_head(model, MULTICLASS_HEADS[name], 1000)
    expected = count_successes(*case, method, eps=0.005)
    assert count_successes(saturated, images, labels, method, eps=0.005) >= expected > 0


@pytest.mark.parametrize(
    ("method", "loss"),
    [
        ("thundernna", "ce"),
        ("fgsm", "margin"),
        ("pgd", "ce"),
        ("apgd", "dlr"),
        ("apgd_targeted", "dlr"),
        ("second_order", "ce"),
    ],
)
def test_large_logits_do_not_weaken_the_attack(device, method, loss):
    model = assets.create_small_cnn().to(device)
    images, labels = toys.create_batch(model, (64, 3, 16, 16), device)
    expected = count_successes(model, images, labels, method, eps=0.003, loss=loss)
    assert 10 < expected < 64
    confident = attach_head(model, nn.Identity(), 1000)
    assert count_successes(confident, images, labels, method, eps=0.003, loss=loss) >= expected - 1


@pytest.mark.parametrize("method", ["thundernna", "second_order", "apgd"])
def test_few_classes(device, method):
    for class_count, loss in ((2, "ce"), (2, "margin"), (3, "dlr")):
        model = toys.create_linear_model(20, class_count).to(device)
        assert (
            count_successes(
                model, *toys.create_batch(model, (6, 20), device), method, eps=0.5, loss=loss
            )
            == 6
        )
    model = toys.create_linear_model(20, 2).to(device)
    with pytest.raises(ValueError, match='loss="margin"'):
        run_attack(model, *toys.create_batch(model, (6, 20), device), method, eps=0.5, loss="dlr")


def test_negative_logits_run_on_the_compile_engine(case, monkeypatch):
    model, images, labels = case
    compile_model = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **kwargs: compile_model(f, **kwargs, backend="eager")
    )
    negative = WrappedModel(model, after=lambda z: z - 100)
    assert run_attack(negative, images, labels, eps=0.01, engine="compile").engine == "compile"


@each_method
def test_features_and_logits(method):
    model, logits_only = FeatureModel(lambda h, z: (h, z)), FeatureModel(lambda h, z: z)
    images, labels = toys.create_batch(logits_only, (12, 20))
    actual, expected = (
        run_attack(m, images, labels, method, eps=0.005) for m in (model, logits_only)
    )
    assert torch.equal(actual.predictions, expected.predictions) and not actual.success.all()


@each_interface
@pytest.mark.parametrize("convert", [torch.Tensor.tolist, lambda y: functional.one_hot(y, 10)])
@pytest.mark.parametrize("width", [2, 32])
def test_labels_that_fit_another_item_name_the_option(call, convert, width):
    model = FeatureModel(lambda h, z: (h @ torch.eye(32, width), z))
    images, labels = toys.create_batch(FeatureModel(lambda h, z: z), (12, 20))
    with pytest.raises(ValueError, match="output="):
        call(model, images, convert(labels), eps=0.001)
    call(model, images, convert(labels), eps=0.001, output=lambda items: items[1])


def test_logits_method_reads_the_output_as_verdicts_do(case):
    model, images, _ = case
    wrapped = WrappedModel(model, after=lambda z: {"a": z * 0, "b": z.softmax(1)})
    assert torch.equal(Attack(wrapped, output=lambda out: out["b"]).logits(images), model(images))
