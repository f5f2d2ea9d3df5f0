"""`evaluate` against a linear model, whose exact robust accuracy is known."""

import json
import warnings
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from thundernna_ext import Attack, MaskedGradientWarning, evaluate
from thundernna_ext.evaluation import Evaluator, Verdict, batches, curve
from thundernna_ext.evaluation.budgets import format_budget
from thundernna_ext.evaluation.report import compute_wilson_interval

BUDGETS = [0.01, 0.03, 0.06, 0.1]
FAST_OPTIONS = {"steps": 10, "precision": "full"}
# Exact on the linear model, and cheaper than the cascade, whose black-box stages run long there.
EXACT_ATTACK = {"method": "apgd_targeted", **FAST_OPTIONS}


def create_problem(samples=101, classes=6, seed=0):
    """A linear model, and samples of which every tenth is mislabelled."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, classes)).eval()
    with torch.no_grad():
        weight = torch.randn(classes, 12, generator=generator)
        model[1].weight.copy_(weight)
        model[1].bias.copy_(-weight.sum(1) / 2)
    images = torch.rand(samples, 3, 2, 2, generator=generator)
    labels = model(images).argmax(1)
    labels[::10] = (labels[::10] + 2) % classes if classes > 2 else 1 - labels[::10]
    return model, images, labels


def compute_exact_robustness(model, images, labels, eps):
    """Whether no class exceeds the label at its worst-case corner of the L-infinity ball."""
    weight, bias, x = model[1].weight, model[1].bias, images.flatten(1)[:, None]
    direction = weight[None] - weight[labels][:, None]
    corner = (x + eps * direction.sign()).clamp(0, 1)
    return ((direction * corner).sum(2) + bias - bias[labels][:, None] <= 0).all(1)


def create_loader(images, labels, **options):
    return DataLoader(TensorDataset(images, labels), **{"batch_size": 16, **options})


@pytest.mark.parametrize("classes", [2, 6])
def test_cascade_finds_the_exact_robust_accuracy(device, classes):
    model, images, labels = create_problem(classes=classes)
    exact = {
        eps: int(compute_exact_robustness(model, images, labels, eps).sum()) for eps in BUDGETS
    }
    result = evaluate(
        model.to(device), create_loader(images, labels), budgets=BUDGETS[::-1], **FAST_OPTIONS
    )
    assert (result.samples, result.correct, result.budgets) == (101, 90, tuple(BUDGETS))
    assert result.robust == exact
    assert exact[0.01] > exact[0.1] > 0
    assert result.clean_accuracy == 90 / 101
    for eps in BUDGETS:
        assert result.interval[eps][0] < result.accuracy[eps] < result.interval[eps][1]
        assert result.fooled[eps] == 90 - exact[eps]
        assert result.masked[eps] == 0
    assert result.notes == ()


@settings(max_examples=5)
@given(
    st.lists(st.sampled_from([0, 0.004, 0.02, 0.05, 0.2]), min_size=1, max_size=4),
    st.integers(0, 99),
)
def test_every_success_has_an_example_and_the_curve_never_rises(budgets, seed):
    model, images, labels = create_problem(12, seed=seed)
    evaluator = Evaluator(model, budgets, steps=3, precision="full")
    results = evaluator.evaluate_batch(images, labels, torch.arange(12))
    fooled = results.verdicts == Verdict.FOOLED
    assert (fooled.int().diff(dim=1) >= 0).all()
    assert not (results.verdicts == Verdict.MASKED).any()
    assert torch.equal(results.predictions == labels[:, None], results.verdicts == Verdict.ROBUST)
    for row in fooled.any(1).nonzero()[:, 0]:
        column = int(fooled[row].int().argmax())
        example = results.adversarial[row]
        assert (example.double() - images[row].double()).abs().max() <= evaluator.budgets[column]
        assert model(example[None]).argmax() == results.predictions[row, column] != labels[row]


def test_a_named_method_runs_alone_at_each_budget():
    model, images, labels = create_problem()
    options = {"method": "pgd", "steps": 1, "step_size": 0.01, "seed": 3, "precision": "full"}
    result = evaluate(model, create_loader(images, labels), budgets=BUDGETS, **options)
    correct = model(images).argmax(1) == labels
    for eps in BUDGETS:
        alone = Attack(model, eps=eps, **options).run(images, labels)
        assert result.robust[eps] == int((correct & ~alone.success).sum())
    assert result.robust[0.1] > compute_exact_robustness(model, images, labels, 0.1).sum()


def test_a_curve_spends_one_failed_cascade_on_each_sample(monkeypatch):
    model, images, labels = create_problem()
    failures, run_attack = [], curve.run_attack

    def record_failures(model, options, images, arguments, has_verdicts, strategy):
        result = run_attack(model, options, images, arguments, has_verdicts, strategy=strategy)
        assert not set(arguments.indices.tolist()) & set(range(0, 101, 10))  # Misclassified.
        if options.method == "cascade" and strategy is None:  # The audit has its own.
            failures.extend(arguments.indices[~result.outcome.success].tolist())
        return result

    monkeypatch.setattr(curve, "run_attack", record_failures)
    result = evaluate(model, create_loader(images, labels), budgets=BUDGETS, **FAST_OPTIONS)
    assert len(failures) == len(set(failures)) == result.robust[BUDGETS[0]]


def test_a_criterion_decides_which_correct_samples_are_fooled():
    model, images, labels = create_problem()

    def misses_top_3(logits, labels):
        return (logits.topk(3).indices != labels[:, None]).all(1)

    options = {"budgets": 0.2, "is_adversarial": misses_top_3, "keep_samples": True}
    result = evaluate(model, [(images, labels)], method="apgd", steps=10, **options)
    is_correct = model(images).argmax(1) == labels
    is_missed = misses_top_3(model(result.per_sample.adversarial), labels)
    assert 0 < result.robust[0.2] == (is_correct & ~is_missed).sum() < result.correct == 90


def test_a_nan_output_is_not_robust_and_leaves_smaller_budgets_their_verdict():
    model, images, _ = create_problem(10)

    def overflow_far_away(x):
        distance = (x[:, None] - images).flatten(2).abs().amax(2).amin(1)
        return model(x) + torch.where(distance > 0.002, torch.nan, 0)[:, None]

    with pytest.warns(MaskedGradientWarning):
        result = evaluate(overflow_far_away, [images], budgets=[0.001, 0.01], **FAST_OPTIONS)
    assert result.robust == {0.001: 10, 0.01: 0} and result.masked[0.01] == 10


def test_a_randomized_model_is_judged_by_its_majority():
    model, images, _ = create_problem(30)
    labels = model(images).argmax(1)

    def sometimes_negate(x):
        return model(x) * torch.where(torch.rand(len(x), 1) < 0.1, -1, 1)

    torch.manual_seed(0)
    result = evaluate(sometimes_negate, [(images, labels)], budgets=1e-5, method="fgsm")
    assert result.correct == result.robust[1e-5] == 30


def test_a_fallback_warns_once_at_the_callers_line(monkeypatch):
    monkeypatch.setattr(batches, "POOL_SAMPLES", 40)
    model, images, labels = create_problem()
    model.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="hooks") as caught:
        evaluate(
            model, create_loader(images, labels), budgets=BUDGETS, method="fgsm", engine="fused"
        )
    assert [warning.filename for warning in caught] == [__file__]


class DoublingLoader(DataLoader):
    def __iter__(self):
        return ((2 * images, labels) for images, labels in super().__iter__())


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return self.items


LOADERS = {
    "one batch": lambda x, y: [(x, y)],
    "batches of one": lambda x, y: create_loader(x, y, batch_size=1),
    "shuffled, tail dropped": lambda x, y: create_loader(x, y, shuffle=True, drop_last=True),
    "distributed sampler": lambda x, y: create_loader(x, y, sampler=DistributedSampler(x, 1, 0)),
    "workers": lambda x, y: create_loader(x, y, num_workers=1),
    "generator": lambda x, y: zip(x.split(7), y.split(7), strict=True),
    "dicts": lambda x, y: [{"pixel_values": x, "labels": y, "id": None}],
    "extra items": lambda x, y: [(x, y.tolist(), "paths")],
    "one-hot": lambda x, y: create_loader(x, nn.functional.one_hot(y).float()),
    "empty batch": lambda x, y: [(x[:0], y[:0]), (x, y)],
    "data set": lambda x, y: TensorDataset(x, y),
    "data set of batches": lambda x, y: Subset([(x[:50], y[:50]), (x[50:], y[50:])], [0, 1]),
    "stream of samples": lambda x, y: Stream(zip(x, y.tolist(), strict=True)),
    "stream of batches": lambda x, y: Stream(zip(x.split(3), y.split(3), strict=True)),
    "subclass": lambda x, y: DoublingLoader(TensorDataset(x / 2, y), batch_size=16),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_kind_of_loader_changes_nothing(name):
    model, images, labels = create_problem()
    options = {"budgets": [0.05], "method": "pgd", "steps": 1, "step_size": 0.02}
    expected = evaluate(model, create_loader(images, labels), **options)
    state = torch.get_rng_state()
    assert evaluate(model, LOADERS[name](images, labels), **options) == expected
    assert name == "subclass" or torch.equal(torch.get_rng_state(), state)


def test_a_sampler_chooses_the_samples():
    model, images, labels = create_problem()
    loader = create_loader(images, labels, sampler=SubsetRandomSampler(range(5, 35)))
    result = evaluate(model, loader, budgets=0.03, **EXACT_ATTACK)
    assert result.samples == 30
    assert result.robust[0.03] == compute_exact_robustness(model, images, labels, 0.03)[5:35].sum()


def test_without_labels_the_predictions_serve():
    model, images, _ = create_problem()
    result = evaluate(model, DataLoader(images, batch_size=40), budgets=[0, 0.03], **EXACT_ATTACK)
    assert result.clean_accuracy == result.accuracy[0] == 1
    assert (
        result.robust[0.03]
        == compute_exact_robustness(model, images, model(images).argmax(1), 0.03).sum()
    )


def test_batches_may_differ_in_shape_and_share_a_buffer():
    model, images, labels = create_problem(100)

    def generate_batches(buffer=torch.empty(25, 3, 2, 2), label_buffer=torch.empty(25).long()):  # noqa: B008
        for index, (x, y) in enumerate(zip(images.split(25), labels.split(25), strict=True)):
            yield (
                buffer.copy_(x).view(25, 12) if index == 3 else buffer.copy_(x),
                label_buffer.copy_(y),
            )

    result = evaluate(model, generate_batches(), budgets=[0.03], **EXACT_ATTACK)
    assert result.robust[0.03] == compute_exact_robustness(model, images, labels, 0.03).sum()


def test_memory_is_bounded_by_one_pool(monkeypatch):
    monkeypatch.setattr(batches, "POOL_SAMPLES", 30)
    model, images, labels = create_problem(10)
    sizes, alive, run = [], [], Evaluator.attack_batch

    def record_batch(self, batch, *rest):
        sizes.append(len(batch))
        assert all(earlier() is None for earlier in alive)
        alive.append(weakref.ref(batch.images))
        return run(self, batch, *rest)

    monkeypatch.setattr(Evaluator, "attack_batch", record_batch)
    evaluate(model, ((images, labels) for _ in range(10)), budgets=[0.03], method="fgsm")
    assert sizes == [30, 30, 30, 10]


def test_per_sample_results_match_the_totals(monkeypatch):
    monkeypatch.setattr(batches, "POOL_SAMPLES", 40)
    model, images, labels = create_problem()
    loader, streamed = create_loader(images, labels, shuffle=True), []
    options = {"keep_samples": True, "on_batch": streamed.append, **FAST_OPTIONS}
    result = evaluate(model, loader, budgets=[0.03, 0.1], **options)
    samples = result.per_sample
    assert samples.indices.tolist() == list(range(101))
    assert torch.equal(samples.labels, labels)
    assert len(streamed) > 1
    assert torch.equal(torch.cat([part.adversarial for part in streamed]), samples.adversarial)
    fooled = samples.verdicts[:, 1] == Verdict.FOOLED
    assert fooled.sum() == result.fooled[0.1] > 0
    assert [name is not None for name in samples.attacks] == fooled.tolist()
    assert (model(samples.adversarial).argmax(1) != labels)[fooled].all()
    distance = (samples.adversarial.double() - images).flatten(1).abs().amax(1)
    assert torch.equal(samples.distance[fooled], distance[fooled])
    assert samples.distance[samples.verdicts[:, 1] == Verdict.ROBUST].isinf().all()
    assert (samples.distance[::10] == 0).all()
    assert result.gradient_passes == samples.gradient_passes.sum() > 0
    assert result.forward_passes == samples.forward_passes.sum() > result.gradient_passes
    settings = json.loads(json.dumps(result.settings))
    assert (settings["method"], settings["norm"], settings["seed"]) == ("cascade", "linf", 0)
    assert settings["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize("max_eps", [None, 0.06])
def test_without_budgets_the_distances_give_the_curve(max_eps):
    model, images, labels = create_problem(30)
    result = evaluate(model, [(images, labels)], budgets=None, max_eps=max_eps, keep_samples=True)
    distance = result.per_sample.distance
    assert result.budgets == (max_eps or torch.inf,) and (distance[::10] == 0).all()
    assert result.robust[result.budgets[0]] == distance.isinf().sum()
    for eps in BUDGETS[:3]:
        assert torch.equal(distance > eps, compute_exact_robustness(model, images, labels, eps))


def test_class_accuracy():
    model, images, labels = create_problem()
    result = evaluate(model, [(images, labels)], budgets=[0.03], **EXACT_ATTACK)
    robust = compute_exact_robustness(model, images, labels, 0.03)
    for label, count in result.class_samples.items():
        assert count == (labels == label).sum()
        assert result.class_accuracy[0.03][label] == int(robust[labels == label].sum()) / count


def test_masked_samples_are_never_plain_robustness():
    model, images, labels = create_problem()
    images = (images * 4).round() / 4

    def round_inputs(x):
        return model((x * 4).round() / 4)

    with pytest.warns(MaskedGradientWarning) as caught:
        result = evaluate(round_inputs, [(images, labels)], budgets=[0.01, 0.1], method="fgsm")
    assert result.correct > 50
    assert result.masked == {0.01: result.correct, 0.1: result.correct}
    assert result.accuracy == {0.01: 0, 0.1: 0}
    assert result.interval[0.1][1] > result.clean_accuracy
    assert "gradient is masked" in str(result)
    assert f"0.0% - {result.clean_accuracy:.1%}" in str(result)
    assert result.accuracy_range[0.1] == (0, result.clean_accuracy)
    assert [warning.filename for warning in caught] == [__file__]


def test_other_signs_of_masking():
    model, images, labels = create_problem()

    def get_notes(model, budgets, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MaskedGradientWarning)
            return " ".join(evaluate(model, [(images, labels)], budgets=budgets, **options).notes)

    def add_noise(x):
        return model(x) + torch.linspace(0, 1, 6)[torch.randperm(6)]

    def ignore_large_perturbations(x):
        far = (x[:, None] - images).flatten(2).abs().amax(2).min(1)
        return model(torch.where(far.values[:, None, None, None] > 0.09, images[far.indices], x))

    weak = {"method": "pgd", "steps": 1, "step_size": 0.001, "random_start": False}
    assert "same gray" in get_notes(model, [0.5], **weak)
    assert "majority" in get_notes(add_noise, [0.01], method="fgsm", engine="eager")
    assert "rises with the budget" in get_notes(
        ignore_large_perturbations, [0.06, 0.1], method="fgsm"
    )
    assert get_notes(model, [0.06, 0.5], method="fgsm") == ""


@pytest.mark.parametrize(
    ("shift", "cause"), [(1, "1-based"), (-1, "background class"), (3, "class order")]
)
def test_accuracy_near_chance_names_its_cause(shift, cause):
    model, images, _ = create_problem()
    labels = (model(images).argmax(1) + shift) % 6
    (note,) = evaluate(model, [(images, labels)], budgets=[0.01], method="fgsm").notes
    assert "near chance" in note and cause in note


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budgets": []}, ValueError, "one or more"),
        ({"budgets": [0.1, float("nan")]}, ValueError, "finite"),
        ({"budgets": [-0.1, 0.1]}, ValueError, "-0.1"),
        ({"budgets": "4/255"}, TypeError, "must be numbers"),
        ({"budgets": [0.4, 8]}, ValueError, "8/255"),
        ({"eps": 0.1}, TypeError, "budgets="),
        ({"targets": [1]}, TypeError, "Attack.run"),
        ({"loss": "dlr"}, ValueError, "name a method"),
        ({"loader": []}, ValueError, "no samples"),
        ({"loader": create_problem()[1:]}, TypeError, r"\[\(images, labels\)\]"),
        ({"loader": [{"a": 1}]}, ValueError, "keys"),
        ({"loader": [("a.png", 1)]}, TypeError, "got str"),
        ({"loader": [(create_problem(2)[1], [0, 6])]}, ValueError, "6"),
        ({"loader": [torch.zeros(1, 12).byte()], "budgets": [1e-3]}, ValueError, "level"),
    ],
)
def test_bad_input(options, error, message):
    model, images, labels = create_problem()
    with pytest.raises(error, match=message):
        evaluate(model, **{"loader": [(images, labels)], "budgets": [0.1], **options})


def test_wilson_matches_newcombes_example():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=5e-5)


@given(st.integers(0, 10**6), st.integers(0, 10**6))
def test_wilson_contains_the_proportion(hits, misses):
    samples = max(1, hits + misses)
    low, high = compute_wilson_interval(hits, samples)
    assert 0 <= low <= hits / samples <= high <= 1 and low < high


def test_budgets_use_their_conventional_notation():
    formatted = [format_budget(eps) for eps in (0, 0.25 / 255, 4 / 255, 0.2, 0.3, 1 / 7)]
    assert formatted == ["0", "0.25/255", "4/255", "0.2", "0.3", "0.142857"]


def test_the_cascade_is_at_least_as_strong_as_targeted_apgd_on_digits(robust_cnn, digits):
    loader = create_loader(*(tensor[:40] for tensor in digits))
    result = evaluate(robust_cnn, loader, budgets=0.3)
    baseline = evaluate(robust_cnn, loader, budgets=0.3, method="apgd_targeted", steps=20)
    assert result.correct == baseline.correct == 39
    assert 0 < result.robust[0.3] + result.masked[0.3] <= baseline.robust[0.3]
