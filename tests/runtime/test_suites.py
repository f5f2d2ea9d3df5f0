"""The cascade and AutoAttack for one batch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests import toys
from thundernna_ext import Attack
from thundernna_ext.runtime.suites import Cascade, cascade


@pytest.fixture(scope="module", autouse=True)
def shorten_black_box_runs():
    """With a dozen features, Square matches the gradient, so every close sample earns them all."""
    stages = [(count // 50, *rest) for count, *rest in cascade._QUERY_STAGES]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(cascade, "_QUERY_STAGES", stages)
        yield


def create_linear_case(class_count, sample_count=60, seed=0):
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Linear(12, class_count)).eval()
    model[0].weight.data = torch.randn(class_count, 12, generator=generator)
    model[0].weight.data *= torch.linspace(0.3, 3, class_count)[:, None]
    model[0].bias.data = -model[0].weight.data.sum(1) / 2
    images = 0.25 + torch.rand(sample_count, 12, generator=generator) / 2
    return model, images, model(images).argmax(1)


def compute_exact_distance(model, images, labels, norm):
    logits, weight = model(images).detach(), model[0].weight.detach()
    gaps = logits.gather(1, labels[:, None]) - logits
    slopes = (weight[None] - weight[labels][:, None]).norm(1 if norm == "linf" else 2, dim=2)
    return (gaps / slopes).nan_to_num(torch.inf).amin(1)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("method", "class_count"), [("cascade", 2), ("cascade", 10), ("cascade", 25), ("autoattack", 4)]
)
def test_verdicts_on_a_linear_model_are_exact(device, method, class_count, norm):
    model, images, labels = create_linear_case(class_count)
    distance = compute_exact_distance(model, images, labels, norm)
    eps = 1.01 * distance.median().item()
    result = Attack(model.to(device), eps=eps, method=method, norm=norm, seed=0).run(images, labels)
    assert torch.equal(result.success, distance < eps) and not result.masked.any()
    assert (result.distance <= eps).all()
    assert ["only 3 of" in note for note in result.notes] == [True] * (method == "autoattack")
    assert torch.equal(result.predictions, model(result.adversarial.to(device)).argmax(1).cpu())
    assert [name is not None for name in result.attacks] == result.success.tolist()
    if method == "autoattack":  # APGD-CE, then APGD-T and FAB-T for each other class, then Square.
        assert (result.gradient_passes[~result.success] == 100 + 3 * 200).all()
        assert (result.forward_passes[~result.success] > 5700).all()


def test_work_follows_each_samples_own_progress(monkeypatch):
    monkeypatch.setattr(Cascade, "is_audited", False)
    model, images, labels = create_linear_case(10)
    distance = compute_exact_distance(model, images, labels, "linf")
    fractions = torch.tensor([0.1, 0.995, 2]).repeat(20)
    result = Attack(
        model, eps=(distance * fractions).clamp_max(0.25), method="cascade", seed=0
    ).run(images, labels)
    far, close, broken = result.gradient_passes.view(20, 3).double().median(0).values.tolist()
    assert broken <= 2 and far < 90 and close > 5 * far


@settings(max_examples=2)
@given(st.lists(st.integers(0, 15), min_size=1, max_size=5, unique=True))
def test_a_verdict_does_not_depend_on_the_other_samples(rows):
    weight = torch.randint(-3, 4, (5, 12), generator=torch.Generator().manual_seed(0))

    def model(x):
        return ((x * 9).sin()[:, None] * weight).double().sum(2).float()

    images, labels = toys.create_batch(model, (16, 12))
    run = Attack(model, eps=0.025, method="cascade", steps=10, seed=3).run
    whole, part = run(images, labels), run(images[rows], labels[rows], indices=rows)
    assert torch.equal(part.adversarial, whole.adversarial[rows])
    assert torch.equal(part.gradient_passes, whole.gradient_passes[rows])
    assert 0 < whole.success.sum() < 16


def test_the_cascade_reaches_targets(case):
    model, images, labels = case
    targets = (labels + 3) % 10
    result = Attack(model, eps=0.15, method="cascade", seed=0).run(images, labels, targets=targets)
    assert result.success.all() and torch.equal(result.predictions, targets)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "cascade", "loss": "dlr"}, "its own loss"),
        ({"method": "cascade", "step_size": 0.1}, "its own step_size"),
        ({"method": "autoattack", "steps": 10}, "its own steps"),
        ({"method": "autoattack", "targets": 1}, "untargeted"),
    ],
)
def test_contradictory_options(case, options, message):
    with pytest.raises(ValueError, match=message):
        Attack(case[0], eps=0.01, **options)(*case[1:])


@pytest.mark.parametrize(
    "options",
    [
        {"method": "cascade", "steps": 3},
        {"steps": 4, "early_stop": True},
        {"method": "pgd", "restarts": 3},
    ],
    ids=["cascade", "early_stop", "restarts"],
)
def test_a_model_that_mixes_samples_always_sees_the_whole_batch(options):
    sizes, normalization = [], nn.BatchNorm1d(10, track_running_stats=False)
    model = nn.Sequential(toys.create_linear_model(20), normalization).eval()
    images, labels = toys.create_batch(model, (9, 20))
    normalization.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    result = Attack(model, eps=0.02, seed=0, **options).run(images, labels)
    assert set(sizes[sizes.index(9) :]) == {9}  # The probe's smaller batches come first.
    assert 0 < result.success.sum() < 9
    assert torch.equal(result.predictions, model(result.adversarial).argmax(1))


def test_a_vote_near_a_tie_gets_more_passes():
    """The model draws once for the whole batch, so 51 passes would flip all of one kind at once."""
    wrong_fractions = torch.tensor([0.42, 0.58, 0.02])

    def model(x):
        is_wrong = torch.rand(()) < x[:, 0]
        return torch.stack([x[:, 1], 2.0 * is_wrong - 1], 1)

    torch.manual_seed(0)
    images = torch.stack([wrong_fractions, torch.zeros(3)], 1)
    run = Attack(model, eps=0, output="logits").run
    for _ in range(12):
        assert run(images, [0, 0, 0]).success.tolist() == [False, True, False]
