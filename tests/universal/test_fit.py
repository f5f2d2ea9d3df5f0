"""`fit_universal`: strength, options, and what it leaves unchanged."""

import copy
import io
import sys

import pytest
import torch
from torch import nn

from tests import assets, toys
from thundernna_ext import MaskedGradientWarning, fit_universal
from thundernna_ext.core.errors import UnsupportedError
from thundernna_ext.engines.sequential import SequentialEngine

BUDGETS = {"linf": 8 / 255, "l2": 0.5, "patch": 5}
each_norm = pytest.mark.parametrize("norm", BUDGETS)


def fit_briefly(model, loader, norm="linf", **options):
    options = {"eps": BUDGETS.get(norm), "epochs": 2, "seed": 0, **options}
    return fit_universal(model, loader, norm=norm, **options)


@pytest.fixture(scope="module")
def cifar(data_dir):
    images, labels = assets.load_cifar10()
    return assets.load_cnn_a(), [(images[:700], labels[:700])], images[700:], labels[700:]


@pytest.mark.parametrize(
    ("norm", "eps", "target"), [("linf", 16 / 255, None), ("l2", 2, None), ("patch", 10, 2)]
)
def test_held_out_success_exceeds_a_random_perturbation(cifar, norm, eps, target):
    model, loader, images, labels = cifar
    normalization = assets.CNN_A_NORMALIZATION
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in normalization.values())
    fitted = fit_briefly(model, loader, norm, eps=eps, targets=target, **normalization)
    is_attacked = (model((images - mean) / std).argmax(1) == labels) & (labels != target)

    def compute_success_rate(perturbation):
        predictions = model((perturbation.apply(images, 0) - mean) / std).argmax(1)
        is_success = predictions != labels if target is None else predictions == target
        return is_success[is_attacked].float().mean()

    assert compute_success_rate(fitted) > compute_success_rate(fitted.randomize(0)) + 0.15


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("target", [None, 0, 1])
def test_a_linear_model_gets_its_known_optimum(device, norm, target):
    model = toys.create_linear_model(48, classes=2).to(device)
    images = torch.full((40, 3, 4, 4), 0.5, device=device)
    loader = [(images, torch.zeros(40, dtype=torch.long))]
    values = fit_briefly(model, loader, norm, eps=0.1, targets=target).values
    direction = (model[1].weight[1] - model[1].weight[0]).detach() * (-1 if target == 0 else 1)
    expected = 0.1 * (direction.sign() if norm == "linf" else direction / direction.norm())
    torch.testing.assert_close(values.flatten(), expected, atol=1e-5, rtol=0)


@each_norm
def test_a_seed_decides_the_result_and_nothing_else_changes(case, norm):
    model, images, labels = case
    model.train()
    state, original, rng_state = (
        copy.deepcopy(model.state_dict()),
        images.clone(),
        torch.get_rng_state(),
    )
    loader = torch.utils.data.DataLoader(list(zip(images, labels, strict=True)), 3, shuffle=True)
    first, second, other = (fit_briefly(model, loader, norm, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.values, second.values)
    assert not torch.equal(first.values, other.values)
    assert first.values.device == images.device and not first.values.requires_grad
    assert torch.equal(torch.get_rng_state(), rng_state) and torch.equal(images, original)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_without_a_seed_the_global_generator_decides(case):
    def fit_after_seeding(seed):
        torch.manual_seed(seed)
        return fit_briefly(case[0], [case[1:]], "patch", seed=None).values

    assert torch.equal(fit_after_seeding(0), fit_after_seeding(0))
    assert not torch.equal(fit_after_seeding(0), fit_after_seeding(1))


@each_norm
def test_equivalent_inputs_give_the_same_values(case, norm):
    model, images, labels = case
    mean, std = (
        torch.tensor(v, device=images.device).view(3, 1, 1) for v in assets.IMAGENET.values()
    )
    normalized = (images - mean) / std
    labels = model(normalized).argmax(1)

    def fit_values(model, *batch, **options):
        return fit_briefly(model, [batch], norm, epochs=1, precision="full", **options).values

    expected = fit_values(lambda x: model((x - mean) / std), images, labels)
    with torch.inference_mode():
        in_inference_mode = fit_values(model, images.clone(), labels, **assets.IMAGENET)
    for values in (
        in_inference_mode,
        fit_values(model, images, **assets.IMAGENET),
        fit_values(model, images, labels, batch_size=3, **assets.IMAGENET),
        fit_values(model, images, labels, engine="fused", **assets.IMAGENET),
        fit_values(model, (images * 255).round().byte(), labels, **assets.IMAGENET),
        fit_values(model, normalized, labels, normalized=True, **assets.IMAGENET),
    ):
        assert ((values - expected).abs() < 1e-3).float().mean() > 0.97


def test_a_mask_limits_the_values_and_their_random_counterpart(case):
    mask = torch.arange(16) < 4
    fitted = fit_briefly(case[0], [case[1:]], "l2", mask=mask)
    for values in fitted.values, fitted.randomize(0).values:
        assert values[..., :4].any() and not values[..., 4:].any()


def test_an_embedding_moves_although_its_clean_gradient_is_zero(case):
    encoder, images = case[0][:-2], case[1]
    fitted = fit_briefly(encoder, [images], task="embedding", epochs=10)
    distances = [
        (1 - torch.cosine_similarity(encoder(each.apply(images)), encoder(images))).mean()
        for each in (fitted, fitted.randomize(0))
    ]
    assert distances[0] > 3 * distances[1]


def test_shared_model_arguments_are_never_sliced():
    weight, images = (
        torch.randn(8, 6, generator=torch.Generator().manual_seed(0)),
        torch.full((8, 6), 0.5),
    )
    options = {"targets": 3, "loss": "logit", "model_kwargs": {"weight": weight}}
    fitted = fit_briefly(lambda x, weight: x @ weight.T, [images], **options)
    assert torch.equal(fitted.values.sign(), weight[3].sign())


def test_a_model_that_mixes_samples_sees_whole_batches(case):
    (model, images, labels), batch_sizes = case, []

    def run_centered(x):
        batch_sizes.append(len(x))
        return model(x - x.mean(0) + 0.5)

    fit_briefly(run_centered, [(images, labels)] * 2, epochs=1)
    assert batch_sizes[-2:] == [len(images)] * 2


@pytest.mark.parametrize("error", [UnsupportedError("declined"), torch.OutOfMemoryError()])
def test_a_failing_engine_loses_no_sample(monkeypatch, error):
    model = toys.create_linear_model(48)
    loader = [toys.create_batch(model, (12, 3, 4, 4))]
    expected, batch_sizes = fit_briefly(model, loader, epochs=1).values, []

    def fail_on_second_pass(self, x, model_kwargs=None, original=SequentialEngine.forward):
        batch_sizes.append(len(x))
        if len(batch_sizes) == 2:
            raise error
        return original(self, x, model_kwargs)

    monkeypatch.setattr(SequentialEngine, "forward", fail_on_second_pass)
    torch.testing.assert_close(fit_briefly(model, loader, epochs=1).values, expected)
    assert len(batch_sizes) >= 2


@pytest.mark.parametrize(
    ("before", "message"),
    [(torch.round, "all zero"), (lambda x: x + 0 * (x - x).sqrt(), "NaN")],
    ids=["flat", "nan"],
)
def test_an_unusable_gradient_gives_one_warning(case, before, message):
    model, images, labels = case
    with pytest.warns(MaskedGradientWarning, match=message) as warnings:
        fitted = fit_briefly(toys.WrappedModel(model, before), [(images, labels)])
    assert len(warnings) == 1 and not fitted.values.any()


def test_a_terminal_shows_the_total_gradient_count(case, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    fit_briefly(case[0], [case[1:]], progress=False)
    assert not terminal.getvalue()
    fit_briefly(case[0], [case[1:]])
    assert "fit_universal" in terminal.getvalue() and "/16" in terminal.getvalue()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "l1", "eps": 1}, "norm='l1' is unknown"),
        ({"eps": 0}, "above 0"),
        ({"eps": [0.1, 0.2]}, "one finite number"),
        ({"eps": 10}, "did you mean 10/255"),
        ({"norm": "patch", "eps": 2.5}, "whole number"),
        ({"norm": "patch", "eps": 17}, "larger than the 16x16"),
        ({"norm": "patch", "bounds": None}, "two finite numbers"),
        ({"norm": "patch", "mask": torch.ones(16)}, "takes no mask"),
        ({"norm": "patch", "scale_range": (1.2, 0.8)}, "scale_range"),
        ({"norm": "patch", "max_rotation": -1}, "max_rotation"),
        ({"max_rotation": 10}, 'requires norm="patch"'),
        ({"mask": torch.ones(8, 1, 1, 1)}, "broadcasts to one sample"),
        ({"targets": 10}, "10 classes"),
        ({"targets": [1, 2]}, "one class for all"),
        ({"epochs": 0}, "epochs=0"),
        ({"steps": 10}, "with epochs"),
        ({"step_size": [0.1]}, "one number"),
        ({"model_kwargs": ["mask"]}, "all samples share"),
        ({"engine": "fast"}, "engine='fast' is unknown"),
        ({"output": "labels"}, "labels only"),
        ({"bounds": (0.2, 0.8)}, "outside the bounds"),
        ({"precison": "full"}, "did you mean 'precision'"),
    ],
)
def test_bad_options_are_named(case, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        fit_briefly(case[0], [case[1:]], **options)


def test_a_model_with_nan_output_is_an_error(case):
    model = nn.Sequential(case[0], nn.Threshold(torch.inf, torch.nan))
    with pytest.raises(ValueError, match="NaN"):
        fit_briefly(model, [case[1:]], output="logits")
