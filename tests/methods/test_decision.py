"""`method="decision"`, at fixed budgets and in `find_min_perturbation`."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import assets, toys
from tests.runtime.test_iteration import CallCounter, ReadCounter
from thundernna_ext import Attack, attack, evaluate, find_min_perturbation, reference
from thundernna_ext.runtime.executor import Executor

each_norm = pytest.mark.parametrize("norm", ["linf", "l2"])
DTYPES = [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [(12,), (1, 12), (3, 4, 4), (1, 6, 1), (6, 2, 3), (1, 66, 70)]


def create_problem(shape=(3, 4, 4), count=6, classes=4, dtype=torch.float32):
    model = toys.create_linear_model(math.prod(shape), classes)
    images, labels = toys.create_batch(model, (count, *shape))
    images = (images * 255).round().byte() if dtype == torch.uint8 else images.to(dtype)
    return model.double() if dtype == torch.float64 else model, images, labels


def create_index_model(model):
    return toys.WrappedModel(model, after=lambda logits: logits.argmax(1))


def compute_exact_distances(model, images, norm):
    """To the nearest boundary of a linear model, without bounds."""
    weight, logits = model[1].weight.detach().double(), model(images).detach().double()
    top_logits, labels = logits.max(1)
    slopes = (weight[labels, None] - weight).norm(1 if norm == "linf" else 2, dim=2)
    return ((top_logits[:, None] - logits) / slopes).nan_to_num(math.inf).amin(1)


@settings(max_examples=25)
@given(
    shape=st.sampled_from(SHAPES),
    dtype=st.sampled_from(DTYPES),
    norm=st.sampled_from(["linf", "l2"]),
    eps=st.floats(0.02, 0.49),  # Within the width of the bounds.
    steps=st.integers(1, 25),
    finds_minimum=st.booleans(),
    seed=st.integers(0, 9),
)
def test_results_respect_every_constraint_at_any_batch_size(
    shape, dtype, norm, eps, steps, finds_minimum, seed
):
    model, images, _ = create_problem(shape, 4, dtype=dtype)
    scale = 255 if dtype == torch.uint8 else 1
    images = images.clamp(64, 191) if scale == 255 else images.clamp(0.25, 0.75)
    mask = torch.arange(math.prod(shape)).view(shape) % 3 > 0
    options = {"norm": norm, "steps": steps, "seed": seed, "mask": mask, "bounds": (0.25, 0.75)}
    eps *= 4 if norm == "l2" else 1
    index_model = create_index_model(model)

    def run(images, **more):
        if finds_minimum:
            return find_min_perturbation(index_model, images, max_eps=eps, **options, **more)
        return Attack(index_model, method="decision", eps=eps, **options).run(images, **more)

    result = run(images)
    adversarial, pixels = result.adversarial, result.adversarial.double() / scale
    assert adversarial.dtype == dtype and pixels.min() >= 0.25 and pixels.max() <= 0.75
    assert torch.equal(adversarial[:, ~mask], images[:, ~mask])
    assert (toys.compute_distance(adversarial, images, norm) / scale <= eps).all()
    assert torch.equal(result.predictions, Attack(model).logits(adversarial).argmax(1))
    assert torch.equal(result.success, result.predictions != Attack(model).logits(images).argmax(1))
    assert not result.masked.any()
    assert torch.equal(run(images[2:3], indices=[2]).adversarial, adversarial[2:3])


def test_refilled_slots_give_the_same_results():
    model, images, labels = create_problem(count=9)
    options = {"method": "decision", "eps": 0.06, "steps": 80, "seed": 0, "output": "labels"}
    result = Attack(model, **options).run(images, labels)
    assert 1 < result.success.sum() < 9
    assert torch.equal(result.adversarial, attack(model, images, labels, batch_size=4, **options))


@each_norm
@pytest.mark.parametrize("input_scale", [1e-4, 1, 1e4])
def test_a_linear_model_gives_its_known_distance(norm, input_scale):
    model, images, labels = create_problem((12,), classes=2)
    images = images * input_scale
    result = find_min_perturbation(
        model, images, labels, norm=norm, bounds=None, output="labels", steps=400, seed=0
    )
    ratios = result.distance / compute_exact_distances(model, images, norm)
    assert ratios.min() >= 0.9999 and ratios.max() < 1.15 and ratios.median() < 1.06
    assert set(result.attacks) == {"decision"} and not result.gradient_passes.any()


@each_norm
def test_a_fixed_budget_separates_the_samples_at_their_distance(norm):
    model, images, labels = create_problem((12,), classes=2)
    is_reachable = torch.arange(len(images)) % 2 == 0
    eps = compute_exact_distances(model, images, norm) * torch.where(is_reachable, 1.3, 0.99)
    options = {"method": "decision", "norm": norm, "bounds": None, "steps": 300, "seed": 0}
    result = Attack(create_index_model(model), **options).run(images, labels, eps=eps)
    assert torch.equal(result.success, is_reachable) and not result.masked.any()
    assert result.forward_passes[is_reachable].max() < 300 <= result.forward_passes[1]


@pytest.mark.parametrize("steps", [1, 2, 50])
def test_steps_is_the_query_count(steps):
    model, images, labels = create_problem()
    counts = []
    counting_model = toys.WrappedModel(model, lambda x: counts.append(len(x)) or x)

    def count_passes(step_count):
        counts.clear()
        result = find_min_perturbation(
            counting_model, images, labels, method="decision", steps=step_count, max_eps=1e-5,
            engine="eager",
        )  # fmt: skip
        assert result.forward_passes.sum() == sum(counts)
        return sum(counts)

    assert count_passes(steps + 7) - count_passes(steps) == 7 * len(images)
    assert count_passes(steps) <= (steps + 4) * len(images)


@each_norm
def test_scores_beyond_the_label_are_ignored(norm):
    model, images, labels = create_problem()
    options = {"norm": norm, "steps": 60, "seed": 0, "engine": "eager"}
    on_scores = find_min_perturbation(model, images, labels, method="decision", **options)
    on_indices = find_min_perturbation(create_index_model(model), images, labels, **options)
    assert on_scores.success.all() and torch.equal(on_scores.adversarial, on_indices.adversarial)


@each_norm
def test_targets_are_reached(norm):
    model, images, labels = create_problem()
    options = {"targets": (labels + 1) % 4, "norm": norm, "seed": 0}
    result = find_min_perturbation(create_index_model(model), images, steps=400, **options)
    assert torch.equal(result.predictions, options["targets"])
    assert (result.distance / find_min_perturbation(model, images, **options).distance).max() < 1.4


def test_a_thin_adversarial_region_is_followed():
    """Beyond it a larger amplitude only fails, so the search must return to its best point."""

    def model(x):
        return ((x.sum(1) - 7).abs() < 0.3).long()

    result = find_min_perturbation(model, torch.full((16, 12), 0.5), norm="l2", steps=400, seed=0)
    assert result.distance.median() < 1.1 * 0.7 / 12**0.5


def test_a_custom_criterion_decides():
    model, images, labels = create_problem()

    def is_confidently_wrong(logits, labels):
        return (logits.argmax(1) != labels) & (logits.softmax(1).amax(1) > 0.9)

    options = {"method": "decision", "eps": 0.3, "steps": 200, "seed": 0}
    adversarial = attack(model, images, labels, is_adversarial=is_confidently_wrong, **options)
    assert is_confidently_wrong(model(adversarial), labels).all()


def test_nan_beyond_the_budget_leaves_a_verdict():
    def model(x):
        return torch.cat([torch.ones_like(x), (0.01 - (x - 0.5).abs()).sqrt()], 1)

    options = {"method": "decision", "eps": 0.005, "steps": 10, "output": "logits"}
    result = Attack(model, **options).run(torch.full((2, 1), 0.5))
    assert not result.success.any() and not result.masked.any()


def test_evaluate_gives_verdicts_on_class_indices():
    model, images, labels = create_problem()
    evaluation = evaluate(
        create_index_model(model), [(images, labels)], budgets=[0.5], method="decision", steps=60
    )
    assert evaluation.correct == evaluation.fooled[0.5] == len(images)


@pytest.mark.parametrize("options", [{"method": "decision"}, {"output": "labels"}, {}])
def test_l1_is_an_error(options):
    model, images, _ = create_problem()
    with pytest.raises(ValueError, match='use norm="linf" or norm="l2"'):
        find_min_perturbation(create_index_model(model), images, norm="l1", **options)


@each_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_no_iteration_crosses_to_the_host(norm, dtype, monkeypatch):
    counter, run_steps = CallCounter(), Executor.run_steps

    def run_counted_steps(executor, count):
        run_steps(executor, 1)  # The first one validates the labels.
        with counter, ReadCounter(counter.reads):
            run_steps(executor, 1)

    monkeypatch.setattr(Executor, "run_steps", run_counted_steps)
    options = {"method": "decision", "norm": norm, "steps": 4, "output": "labels"}
    attack(*create_problem(dtype=dtype), eps=0.01, engine="eager", **options)
    assert counter.operators and not counter.reads
    assert not {"aten::_local_scalar_dense", "aten::nonzero"} & set(counter.operators)


@pytest.mark.parametrize(
    ("shape", "dtype", "norm", "eps", "options"),
    [
        ((3, 4, 4), torch.float64, "linf", 0.04, {"steps": 200}),
        ((3, 4, 4), torch.uint8, "linf", 12 / 255, {}),
        ((3, 4, 4), torch.float32, "l2", 0.6, {"targets": [0, 1, 2, 3]}),
        ((12,), torch.float64, "l2", 0.25, {"bounds": None, "mask": torch.arange(12) > 2}),
        ((1, 66, 70), torch.float64, "linf", 0.05, {"restarts": 2, "steps": 40}),
    ],
)
def test_the_reference_agrees(shape, dtype, norm, eps, options):
    problem = create_problem(shape, 4, dtype=dtype)
    options = {"method": "decision", "norm": norm, "eps": eps, "steps": 80, "seed": 0, **options}
    adversarial = attack(*problem, engine="eager", **options)
    assert not torch.equal(adversarial, problem[1])
    torch.testing.assert_close(adversarial, reference.attack(*problem, **options))


@each_norm
def test_labels_come_near_gradients_on_a_robust_cnn(data_dir, norm):
    model, (images, _) = assets.load_cnn_a(), assets.load_cifar10("test", 8)
    options = {"norm": norm, "seed": 0, **assets.CNN_A_NORMALIZATION}
    on_labels = find_min_perturbation(model, images, output="labels", steps=300, **options)
    ratios = on_labels.distance / find_min_perturbation(model, images, **options).distance
    assert ratios.median() < {"linf": 3, "l2": 3.5}[norm]
