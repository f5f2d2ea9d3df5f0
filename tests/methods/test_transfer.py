"""`method="transfer"` and lists of models. tests/reference/ checks its trajectory."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tests import assets, toys
from tests.runtime.test_iteration import CallCounter, ReadCounter
from thundernna_ext import Attack, MaskedGradientWarning, attack
from thundernna_ext.methods.transforms import AffineTransform


@settings(max_examples=15)
@given(key=st.integers(-(2**63), 2**63 - 1), height=st.integers(24, 48), width=st.integers(24, 48))
def test_inverse_warp_approximates_the_adjoint(key, height, width):
    generator = torch.Generator().manual_seed(0)
    grad = functional.interpolate(
        torch.randn(1, 3, 6, 6, generator=generator), (height, width), mode="bilinear"
    )
    transform = AffineTransform.draw(torch.tensor([key]), torch.ones(1).double(), grad.shape[2:])
    (adjoint,) = torch.func.vjp(transform.apply, grad)[1](grad)
    assert (
        functional.cosine_similarity(adjoint.flatten(), transform.invert(grad).flatten(), 0) > 0.95
    )


@pytest.mark.parametrize("eot_samples", [1, 3])
def test_each_step_costs_eot_samples_gradients(case, eot_samples):
    inner, images, labels = case
    sizes = []
    model = toys.WrappedModel(inner, before=lambda x: sizes.append(len(x) * x.requires_grad) or x)
    options = {"steps": 4, "eot_samples": eot_samples, "engine": "eager"}
    result = Attack(model, eps=0.1, method="transfer", **options).run(images, labels)
    assert (result.gradient_passes == 4 * eot_samples).all()
    assert sum(size == 8 for size in sizes) == 4 * eot_samples


@pytest.mark.parametrize("shape", [(4, 3, 16, 16), (4, 768), (4, 2, 384)], ids=str)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 2.5)])
def test_reaches_targets_inside_a_mask(device, shape, norm, eps):
    model = toys.create_linear_model(768).to(device)
    images, labels = toys.create_batch(model, shape, device)
    targets, mask = (labels + 3) % 10, torch.arange(shape[-1], device=device) > 1
    options = {"eps": eps, "norm": norm, "targets": targets, "mask": mask, "steps": 40}
    result = Attack(model, method="transfer", seed=0, **options).run(images, labels)
    assert torch.equal(result.predictions, targets) and (result.distance <= eps).all()
    assert torch.equal(result.adversarial[..., :2], images[..., :2])


def test_result_depends_only_on_seed_and_index(case):
    model, images, _ = case
    model, images, options = (
        model.double(),
        images.double(),
        toys.create_short_options("transfer", eps=0.03),
    )
    expected = attack(model, images, **options)
    tail = Attack(model, batch_size=2, **options)(images[3:], indices=range(3, 8))
    assert torch.equal(tail, expected[3:])
    assert not torch.equal(attack(model, images, **options | {"seed": 1}), expected)


@pytest.mark.parametrize("shape", [(2, 1, 8, 8), (2, 64)], ids=str)
def test_an_iteration_reads_no_value(shape):
    model, reads = toys.create_linear_model(64), []
    for steps in (2, 2, 6):  # The first call fills caches.
        with CallCounter() as counter, ReadCounter(counter.reads):
            attack(
                model, torch.rand(shape), eps=0.1, method="transfer", steps=steps, engine="eager"
            )
        reads.append(counter.reads)
    assert reads[1] == reads[2]


def test_uniform_eps_scale_equals_a_scaled_budget(case):
    options = toys.create_short_options("transfer", engine="eager")
    scaled = attack(*case, eps=0.01, eps_scale=torch.full((16, 16), 2.0), **options)
    assert ((scaled - attack(*case, eps=0.02, **options)).abs() < 1e-6).float().mean() > 0.99


def test_unusable_gradients_are_reported(case):
    inner, images, labels = case
    for before, message in (torch.round, "masked"), (lambda x: x + (x * 0).sqrt(), "NaN"):
        with pytest.warns(MaskedGradientWarning, match=message):
            adversarial = attack(
                toys.WrappedModel(inner, before),
                images,
                labels,
                **toys.create_short_options("transfer", eps=0.1),
            )
        assert torch.equal(adversarial, images)


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_a_list_of_models_is_the_mean_of_their_logits(case, engine):
    first, images, labels = case
    second = assets.create_small_cnn().to(images.device).train()
    second[-1].weight.data = second[-1].weight.data.flip(1)
    models = [
        first,
        lambda x: {"logits": second(x)},
        toys.WrappedModel(first, after=lambda z: z.softmax(1)),
    ]
    options = toys.create_short_options("transfer", eps=0.05, precision="full")
    result = Attack(models, engine=engine, **options).run(images, labels)
    assert second.training

    def compute_mean_logits(x):
        return (2 * first(x) + second.eval()(x)) / 3

    expected = attack(compute_mean_logits, images, labels, **options)
    assert (result.adversarial == expected).float().mean() > 0.99
    assert torch.equal(result.predictions, compute_mean_logits(result.adversarial).argmax(1))


def test_invalid_lists_of_models(case):
    model, images, labels = case
    other = assets.create_small_cnn(classes=5).to(images.device)
    for models, message in ([], "empty"), ([model, other], "same classes"), ([model, "vit"], "str"):
        with pytest.raises((ValueError, TypeError), match=message):
            attack(models, images, labels, eps=0.1, method="transfer")
