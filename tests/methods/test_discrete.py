"""The norms l0, l0_pixel and patch, through every interface."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests import assets, toys
from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.runtime.test_iteration import CallCounter, ReadCounter
from thundernna_ext import Attack, adversarial_loss, attack, evaluate, find_min_perturbation
from thundernna_ext.evaluation import Verdict
from thundernna_ext.runtime.executor import Executor
from thundernna_ext.runtime.suites import queries

NORMS = ["l0", "l0_pixel", "patch"]
each_norm = pytest.mark.parametrize("norm", NORMS)
DTYPES = [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
NORMALIZATION = {"mean": [0.4], "std": [0.3]}


def measure_size(adversarial, images, norm):
    """Of one [C, H, W] sample's change."""
    is_changed = adversarial != images
    if norm != "patch":
        return int((is_changed if norm == "l0" else is_changed.any(0)).sum())
    coordinates = is_changed.any(0).nonzero()
    return int((coordinates.amax(0) - coordinates.amin(0)).max()) + 1 if len(coordinates) else 0


def create_problem(shape=(3, 5, 6), count=12, classes=4, device="cpu"):
    model = toys.create_linear_model(math.prod(shape), classes).to(device)
    return model, *toys.create_batch(model, (count, *shape), device)


def compute_exact_distances(model, images, norm):
    """For a linear model on [N, C, H, W] in 0..1."""
    weight, (top_logits, labels) = model[1].weight.detach(), model(images).detach().max(1)
    slopes = (weight - weight[labels, None]).unflatten(2, images.shape[1:])  # [N, classes, C, H, W]
    gains = torch.maximum(slopes * (1 - images[:, None]), -slopes * images[:, None])
    if norm == "patch":
        sides = range(1, min(images.shape[2:]) + 1)
        totals = [F.avg_pool2d(gains.sum(2), side, 1).amax((2, 3)) * side**2 for side in sides]
        totals = torch.stack(totals, 2)
    else:
        gains = (gains if norm == "l0" else gains.sum(2)).flatten(2)
        totals = gains.sort(2, descending=True).values.cumsum(2)
    gaps = top_logits[:, None] - model(images).detach()
    return (totals <= gaps[:, :, None]).sum(2).amin(1) + 1


@pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")  # One query shows none.
@settings(max_examples=40)
@given(
    norm=st.sampled_from(NORMS),
    method=st.sampled_from(["thundernna", "pgd", "apgd", "square"]),
    shape=st.sampled_from([(1, 4, 4), (3, 4, 7), (5, 6, 5)]),
    dtype=st.sampled_from(DTYPES),
    is_normalized=st.booleans(),
    steps=st.integers(1, 12),
    seed=st.integers(0, 9),
)
def test_results_respect_every_constraint_at_any_batch_size(
    device, norm, method, shape, dtype, is_normalized, steps, seed
):
    model, images, _ = create_problem(shape, 5, device=device)
    model = model.double() if dtype == torch.float64 else model
    mask, eps = torch.arange(math.prod(shape)).view(shape) % 5 > 0, torch.arange(5)
    options = {"norm": norm, "method": method, "steps": steps, "seed": seed, "mask": mask}
    low, high = 0, 255 if dtype == torch.uint8 else 1
    if is_normalized and dtype != torch.uint8:
        images, low, high = (images - 0.4) / 0.3, -0.41 / 0.3, 0.61 / 0.3
        options |= NORMALIZATION | {"normalized": True}
    images = (images * 255).round().byte() if dtype == torch.uint8 else images.to(dtype)
    result = Attack(model, **options).run(images, eps=eps)
    adversarial = result.adversarial
    sizes = [measure_size(*pair, norm) for pair in zip(adversarial, images, strict=True)]
    assert sizes == result.distance.tolist() and (result.distance.cpu() <= eps).all()
    assert adversarial.dtype == dtype and low <= adversarial.min() <= adversarial.max() <= high
    assert torch.equal(adversarial[:, ~mask], images[:, ~mask])
    assert torch.equal(result.predictions, Attack(model, **options).logits(adversarial).argmax(1))
    alone = Attack(model, **options).run(images[3:4], eps=3, indices=[3])
    assert torch.equal(alone.adversarial, adversarial[3:4])


@each_norm
@pytest.mark.parametrize("method", ["pgd", "square"])
def test_values_just_outside_the_bounds_cost_no_budget(norm, method):
    model, images, _ = create_problem()
    images = images.where(images < 0.5, 1 + 1e-7)
    adversarial = attack(model, images, eps=2, norm=norm, method=method, steps=9, seed=0)
    assert max(measure_size(*pair, norm) for pair in zip(adversarial, images, strict=True)) == 2


@each_norm
def test_one_step_is_exact_on_a_binary_linear_model(device, norm):
    model, images, labels = create_problem(classes=2, device=device)
    distances, run = compute_exact_distances(model, images, norm), Attack(model, norm=norm).run
    assert run(images, labels, eps=distances).success.all()
    assert not run(images, labels, eps=distances - 1).success.any()


@each_norm
def test_a_curve_and_the_smallest_perturbations_are_exact_on_a_linear_model(device, norm):
    model, images, labels = create_problem(device=device)
    distances, budgets = compute_exact_distances(model, images, norm).cpu(), [0, 1, 2, 3]
    assert distances.min() == 1 < distances.max()
    options = {"norm": norm, "steps": 5, "seed": 0}
    result = evaluate(model, [(images, labels)], budgets=budgets, keep_samples=True, **options)
    expected = torch.where(
        distances[:, None] > torch.tensor(budgets), Verdict.ROBUST, Verdict.FOOLED
    )
    assert torch.equal(result.per_sample.verdicts, expected)
    nearest = find_min_perturbation(model, images, labels, **options)
    assert nearest.distance.tolist() == distances.tolist()
    limited = find_min_perturbation(model, images, labels, max_eps=1, **options)
    assert torch.equal(limited.success.cpu(), distances == 1)


@each_norm
def test_scores_alone_come_near_the_optimum(norm):
    model, images, labels = create_problem(classes=2)
    eps = compute_exact_distances(model, images, norm) + 1
    eps = eps.clamp_max(5) if norm == "patch" else eps
    result = Attack(lambda x: model(x).detach(), norm=norm, method="square", steps=600, seed=0).run(
        images, labels, eps=eps
    )
    assert result.success.sum() >= 11 and not result.gradient_passes.any()


@each_norm
def test_the_cascade_finds_what_no_gradient_shows(norm):
    """A white pixel at one position changes the class, and nothing short of that has an effect."""

    def model(x):
        trigger = (x[:, 0, 2, 3] - 0.9).relu() * 100
        return torch.stack([1 + 1e-3 * x.mean((1, 2, 3)), trigger], 1)

    images, options = torch.full((4, 1, 5, 5), 0.5), {"norm": norm, "steps": 5, "seed": 0}
    assert Attack(model, eps=2, method="cascade", **options).run(images).success.all()


@each_norm
def test_values_between_the_bounds_are_tried(norm):
    def model(x):
        return torch.stack([(x[:, 0, 0, 0] - 0.5).abs(), torch.full_like(x[:, 0, 0, 0], 0.15)], 1)

    images = torch.zeros(8, 1, 2, 3)
    assert Attack(model, eps=1, norm=norm, method="cascade", seed=0).run(images).success.all()


@pytest.mark.parametrize("method", ["fgsm", "square"])
def test_the_units_of_a_feature_change_no_verdict(method):
    model, inputs, labels = create_problem((20,), classes=2)
    scale = torch.tensor([2.0**20] * 5 + [1] * 15)
    options = {"eps": 2, "norm": "l0", "method": method, "steps": 1 + 400 * (method == "square")}
    expected = Attack(model, **options | {"method": "fgsm", "steps": 1}).run(inputs, labels).success
    attack = Attack(lambda x: model(x / scale), bounds=(0, scale), seed=0, **options)
    assert expected.any() and torch.equal(attack.run(inputs * scale, labels).success, expected)


def test_a_zero_gradient_does_not_hide_a_distance_within_max_eps(monkeypatch):
    monkeypatch.setattr(queries, "FULL_QUERY_COUNT", 2000)

    def model(x):
        return torch.stack([torch.full_like(x[:, 0], 0.5), (1e4 * (x[:, 7] - 0.9)).sigmoid()], 1)

    inputs = torch.full((8, 200), 0.5)
    result = find_min_perturbation(model, inputs, norm="l0", max_eps=30, output="logits", seed=0)
    assert (result.distance == 1).all()


@pytest.mark.parametrize(("method", "eps"), [("cascade", 1), ("cascade", 5), ("square", 5)])
def test_a_narrow_maximum_between_the_bounds_is_found(method, eps):
    def model(x):
        return F.pad(50 * (0.03**2 - (x[:, 0, 3, 3:4] - 0.7) ** 2), (1, 0))

    images = torch.rand(16, 1, 8, 8, generator=torch.Generator().manual_seed(0)) / 2
    options = {"eps": eps, "norm": "l0", "method": method, "seed": 0, "output": "logits"}
    assert Attack(model, **options).run(images, [0] * 16).success.all()


def test_a_patch_search_reaches_a_distant_region_of_its_mask():
    def model(x):
        offsets = x[:, 0] - 0.5
        scores = offsets[:, -3:, -3:].sum((1, 2)) + 0.1 * offsets[:, :3, :3].sum((1, 2)) - 3
        return F.pad(scores[:, None], (1, 0))

    mask = torch.zeros(32, 32, dtype=torch.bool)
    mask[:3, :3] = mask[-3:, -3:] = True
    options = {"eps": 3, "norm": "patch", "method": "square", "steps": 1000, "seed": 0}
    images = torch.full((12, 1, 32, 32), 0.5)
    assert Attack(model, mask=mask, **options).run(images, [0] * 12).success.all()


def test_a_patch_search_crosses_a_plateau():
    def model(x):
        return F.one_hot((x[:, 0, 0, 0] > 0.7).long(), 2) * 4.0

    options = {"eps": 4, "norm": "patch", "method": "square", "steps": 1000, "seed": 0}
    assert Attack(model, **options).run(torch.full((24, 1, 12, 12), 0.5), [0] * 24).success.all()


def test_a_random_start_gives_a_patch_a_gradient():
    model, images, _ = create_problem()
    options = {"task": "custom", "loss": lambda output, clean: (output - clean).square().sum(1)}
    clean = model(images).detach()
    adversarial = attack(model, images, clean, eps=2, norm="patch", method="pgd", seed=0, **options)
    assert (adversarial != images).flatten(1).any(1).all()


def test_a_patch_search_stays_near_its_mask():
    model, images, _ = create_problem((1, 40, 40), 2)
    mask, changed_counts = torch.zeros(40, 40), []
    mask[30:35, 3:9] = 1

    def record_query(x):
        changed_counts.append((x[:, 0, 30:35, 3:9] != images[: len(x), 0, 30:35, 3:9]).sum())
        return model(x) * 1e-3 + torch.tensor([9, 0, 0, 0])

    attack(record_query, images, eps=3, norm="patch", method="square", steps=60, mask=mask, seed=0)
    assert min(changed_counts[-45:-5]) > 12


def test_a_patch_finds_a_position_that_the_first_gradient_ranks_low():
    weight = torch.ones(1, 12, 12)
    weight[:, 8:10, 2:4] = 0.2

    def model(x):
        score = ((x - 0.5) * weight).sum((1, 2, 3)) + 9 * (
            x[:, 0, 8:10, 2:4].sum((1, 2)) - 3
        ).relu()
        return torch.stack([torch.full_like(score, 3), score], 1)

    images = torch.full((1, 1, 12, 12), 0.5)
    assert not Attack(model, norm="patch", eps=2).run(images).success
    assert Attack(model, norm="patch", eps=2, method="cosine_pgd", steps=160).run(images).success


@each_norm
def test_targets_are_reached(norm):
    model, images, labels = create_problem()
    targets, eps = (labels + 1) % 4, 4 if norm == "patch" else 25
    adversarial = attack(model, images, eps=eps, norm=norm, targets=targets, method="apgd", seed=0)
    assert torch.equal(model(adversarial).argmax(1), targets)


@each_norm
@pytest.mark.parametrize("recipe", ["madry", "trades"])
def test_adversarial_loss_exceeds_the_clean_loss(norm, recipe):
    model, images, labels = create_problem()
    loss = adversarial_loss(model, images, labels, eps=3, norm=norm, recipe=recipe, seed=0)
    loss.backward()
    assert loss > F.cross_entropy(model(images), labels) + 1 and model[1].weight.grad.any()


@each_norm
@pytest.mark.parametrize("method", ["apgd", "square"])
def test_no_iteration_crosses_to_the_host(norm, method, monkeypatch):
    counter, run_steps = CallCounter(), Executor.run_steps

    def run_counted_steps(executor, count):
        run_steps(executor, 1)  # The first one validates the labels.
        with counter, ReadCounter(counter.reads):
            run_steps(executor, 1)

    monkeypatch.setattr(Executor, "run_steps", run_counted_steps)
    attack(*create_problem(), eps=1, norm=norm, method=method, steps=4, engine="eager")
    assert counter.operators and not counter.reads
    assert not {"aten::_local_scalar_dense", "aten::nonzero"} & set(counter.operators)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "l0", "eps": 8 / 255}, "whole number, got 0.0313"),
        ({"norm": "patch", "eps": [1, 2.5]}, "whole number, got 2.5"),
        ({"norm": "patch", "eps": 6}, "larger than the images, which are 5x6"),
        ({"norm": "l0", "bounds": None}, "requires finite bounds"),
        ({"norm": "l0", "bounds": (torch.zeros(6), math.inf)}, "requires finite bounds"),
        ({"norm": "l0_pixel", "eps_scale": 2.0}, "takes no eps_scale"),
        ({"norm": "patch", "step_size": 0.1}, "has no step size"),
        ({"norm": "l0", "output": "labels", "method": "cascade"}, "does not support norm='l0'"),
        *(
            ({"norm": "l0", "method": method}, f"method='{method}' does not support norm='l0'")
            for method in ("fab", "transfer", "second_order", "apgd_targeted", "autoattack")
        ),
    ],
)
def test_invalid_options_are_errors(options, message):
    with pytest.raises(ValueError, match=message):
        attack(*create_problem(count=2), **{"eps": 1, **options})


@pytest.mark.parametrize(
    ("norm", "shape", "message"),
    [("patch", (9,), "requires images"), *((n, (8, 8, 3), "permute") for n in NORMS[1:])],
)
def test_inputs_without_a_pixel_grid_are_errors(norm, shape, message):
    with pytest.raises(ValueError, match=message):
        attack(*create_problem(shape), eps=1, norm=norm)


def test_few_values_fool_a_robust_cnn_as_often_as_under_sigma_zero(data_dir):
    """Of the 140 correct images, adv-lib's sigma-zero leaves 50 with 1000 gradients each."""
    images, labels = assets.load_cifar10("verified")
    options = {"norm": "l0", "eps": 10, "method": "screen", "seed": 0, **assets.CNN_A_NORMALIZATION}
    assert (~Attack(assets.load_cnn_a(), **options).run(images, labels).success).sum() <= 52
