"""The audit of a whole data set."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.runtime.cliff import DISTANCE, EPS, create_cliff_model, create_samples
from thundernna_ext import evaluate
from thundernna_ext.evaluation import Verdict, batches, run

OPTIONS = {"budgets": [EPS], "steps": 10, "progress": False}


@pytest.fixture(autouse=True)
def use_small_pools(monkeypatch):
    monkeypatch.setattr(batches, "POOL_SAMPLES", 24)


def test_totals_do_not_depend_on_the_loader(monkeypatch):
    """The vulnerable samples come last, as one class of a sorted data set would."""
    model, (images, labels, _) = create_cliff_model(), create_samples(70, slice(50, None))
    whole = evaluate(model, [(images, labels)], **OPTIONS)
    assert whole.robust[EPS] == 50 and whole.audit.escalated and whole.audit.success_count > 0
    assert evaluate(model, DataLoader(TensorDataset(images, labels), 7), **OPTIONS) == whole
    monkeypatch.setattr(run, "MEMORY_BYTE_COUNT", 1)
    generator = zip(images.split(30), labels.split(30), strict=True)
    assert evaluate(model, generator, **OPTIONS) == whole
    assert f"Audit: {whole.audit}" in str(whole) and "not safe" in str(whole.audit)
    assert whole.checks[-1][:2] == ("The audit found nothing", False)


def test_a_curve_descends_after_a_success():
    model, (images, labels, is_vulnerable) = create_cliff_model(), create_samples(9)
    budgets = [0, 0.8 * DISTANCE, 1.2 * DISTANCE, EPS, 2 * EPS]
    evaluation = evaluate(
        model, [(images, labels)], **OPTIONS | {"budgets": budgets}, keep_samples=True
    )
    assert list(evaluation.robust.values()) == [9, 9, 6, 6, 6]
    assert not any(evaluation.masked.values())
    samples = evaluation.per_sample
    assert torch.equal(model(samples.adversarial).argmax(1) == 9, is_vulnerable)
    assert (samples.distance[is_vulnerable] <= budgets[2]).all()
    assert samples.predictions[is_vulnerable].tolist() == [[0, 0, 9, 9, 9]] * 3


def test_each_budget_of_a_curve_has_its_own_draw():
    """Most samples fall at the largest budget, and its few survivors are all vulnerable."""
    cliff, (images, labels, _) = create_cliff_model(), create_samples(400, slice(2))

    def model(x):
        is_weak = (1000 * (0.5 - x[:, 1, :1, 0])).clamp(0, 1)
        rise = is_weak * 300 * (x[:, 0, :1, 0] - images[0, 0, 0, 0])
        return cliff(x) + torch.nn.functional.pad(rise.expand(-1, 8), (1, 1))

    evaluation = evaluate(model, [(images, labels)], **OPTIONS | {"budgets": [EPS / 40, EPS]})
    assert list(evaluation.robust.values()) == [400, 0] and evaluation.audit.escalated


def test_objects_among_the_arguments_keep_their_identity():
    cliff, (images, labels, _) = create_cliff_model(), create_samples(6)
    scales = {type("Key", (), {})(): 1.0 for _ in range(6)}
    loader = [{"images": images, "labels": labels, "keys": list(scales)}]
    model = lambda x, keys: cliff(x) * torch.tensor([[scales[key]] for key in keys])  # noqa: E731
    assert evaluate(model, loader, model_kwargs=["keys"], **OPTIONS).robust[EPS] == 4


def test_on_batch_receives_final_results_in_order():
    model, (images, labels, is_vulnerable) = create_cliff_model(), create_samples(60)
    labels[24:48], seen = 1, []  # The second pool has no survivor.
    loader = list(zip(images.split(24), labels.split(24), strict=True))
    evaluation = evaluate(model, loader, on_batch=seen.append, **OPTIONS)
    assert torch.cat([each.indices for each in seen]).tolist() == list(range(60))
    is_fooled = torch.cat([each.verdicts[:, 0] for each in seen]) == Verdict.FOOLED
    assert torch.equal(is_fooled, is_vulnerable & (labels == 0))
    assert (model(torch.cat([each.adversarial for each in seen])[is_fooled]).argmax(1) == 9).all()
    assert evaluation.forward_passes == sum(int(each.forward_passes.sum()) for each in seen)


def test_survivors_keep_their_own_arguments():
    cliff, (images, labels, is_vulnerable) = create_cliff_model(), create_samples(12)
    offsets = torch.zeros(12, 10)
    offsets[:6, 9], offsets[1::2, 1] = -100, 100  # Protected, and misclassified.
    batch = {"images": images, "labels": labels, "offsets": offsets}
    expected = (~is_vulnerable | (offsets[:, 9] < 0))[::2].sum()
    for loader, model_kwargs in ([batch], ["offsets"]), ([(images, labels)], {"offsets": offsets}):
        model = lambda x, offsets: cliff(x) + offsets  # noqa: E731
        assert evaluate(model, loader, model_kwargs=model_kwargs, **OPTIONS).robust[EPS] == expected
