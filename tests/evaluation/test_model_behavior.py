"""`evaluate` keeps the loader's batches where they matter, and reports all that it did."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.models.linear import EPS, create_linear_case
from tests.toys import WrappedModel
from thundernna_ext import Attack, evaluate
from thundernna_ext.runtime import verification
from thundernna_ext.runtime.min_perturbation import strategy

BATCH_STATISTICS = {
    "maximum": lambda x: x.clamp(max=0.7 * x.max().item()),
    "batch_norm": nn.BatchNorm2d(1, track_running_stats=False),
}


@pytest.mark.parametrize("name", BATCH_STATISTICS)
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("method", ["cascade", "pgd"])
def test_batches_of_a_model_that_mixes_samples_are_not_pooled(name, batch_size, method):
    inner, images, _ = create_linear_case(12)
    model = WrappedModel(inner, BATCH_STATISTICS[name])
    labels = torch.cat([model(part).argmax(1) for part in images.split(batch_size)])
    assert not torch.equal(labels, model(images).argmax(1))
    labels[5] = (labels[5] + 1) % 10
    loader = DataLoader(TensorDataset(images, labels), batch_size)
    evaluation = evaluate(model, loader, budgets=[1e-6, EPS], method=method)
    assert evaluation.correct == evaluation.robust[1e-6] == 11 > evaluation.robust[EPS]


def test_smallest_perturbations_of_a_model_that_mixes_samples_need_single_samples():
    inner, images, _ = create_linear_case(4)
    model = WrappedModel(inner, BATCH_STATISTICS["batch_norm"])
    with pytest.raises(ValueError, match="batch_size=1"):
        evaluate(model, [images], budgets=None)
    assert evaluate(model, [images], budgets=None, batch_size=1).fooled[torch.inf] == 4


def test_model_that_accepts_only_its_loaders_batches():
    inner, images, _ = create_linear_case(12)
    loader = DataLoader(TensorDataset(images, inner(images).argmax(1)), 4)
    evaluation = evaluate(lambda x: inner(x.view(4, 36)), loader, budgets=EPS)
    assert evaluation.robust == evaluate(inner, loader, budgets=EPS).robust


@pytest.mark.parametrize("method", ["fgsm", "pgd", "cascade"])
def test_nan_in_the_gradient_is_a_note(method):
    inner, images, labels = create_linear_case()
    images[:, 0, 0] = 0
    model = WrappedModel(inner, lambda x: x + 0 * x.sqrt())
    notes = evaluate(model, [(images, labels)], budgets=EPS, method=method).notes
    assert any("gradient" in note and "NaN elements did not move" in note for note in notes)


@pytest.mark.parametrize("method", ["fgsm", "apgd", "fab", "square", "cascade", "distances"])
@pytest.mark.parametrize("step", [torch.sin, torch.round, lambda x: x + 0.1 * torch.randn_like(x)])
@pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")
def test_every_forward_pass_is_counted(method, step, monkeypatch):
    monkeypatch.setattr(strategy, "_MAX_CASCADE_COUNT", 1)
    monkeypatch.setattr(verification, "VOTE_COUNT", 11)
    monkeypatch.setattr(verification, "_MAX_VOTE_COUNT", 22)
    inner, images, labels = create_linear_case(9)
    sizes = []

    def model(x):
        sizes.append(len(x))
        return inner(step(x)).softmax(1)

    options = {"steps": 3, "eot_samples": 2} | ({} if method == "distances" else {"method": method})
    budgets = None if method == "distances" else [EPS / 2, EPS]
    loader = DataLoader(TensorDataset(images, labels), 4)
    evaluation = evaluate(model, loader, budgets=budgets, keep_samples=True, **options)
    assert (
        evaluation.forward_passes == sum(sizes) and evaluation.per_sample.forward_passes.min() > 0
    )
    sizes.clear()
    assert Attack(model, eps=EPS, **options).run(images, labels).forward_passes.sum() == sum(sizes)
