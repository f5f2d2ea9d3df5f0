"""Slots, refills and fallbacks change no sample's result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import assets, toys
from thundernna_ext import Attack
from thundernna_ext.core.errors import UnsupportedError
from thundernna_ext.engines.checked import CheckedEngine
from thundernna_ext.engines.eager import AutogradEngine
from thundernna_ext.runtime.slots import SlotLoop


def create_case(device, count=40):
    """Sums of a few integers are exact, so the model's output does not depend on the batch."""
    weight = torch.randint(-3, 4, (5, 12), generator=torch.Generator().manual_seed(0)).to(device)

    def model(x):
        return ((x * 6).sin()[:, None] * weight).double().sum(2).float()

    return model, *toys.create_batch(model, (count, 12), device)


def assert_same_results(actual, expected):
    for name in ("adversarial", "success", "predictions", "gradient_passes"):
        assert torch.equal(getattr(actual, name), getattr(expected, name)), name


@settings(max_examples=10)
@given(
    st.sampled_from(["pgd", "apgd", "thundernna"]),
    st.integers(5, 40),
    st.integers(1, 9),
    st.integers(1, 2),
)
def test_results_depend_on_neither_the_slot_count_nor_the_interval(
    device, method, slot_count, interval, restarts
):
    model, images, labels = create_case(device)
    options = {"eps": 0.03, "method": method, "steps": 12, "seed": 0, "restarts": restarts}
    options |= {"early_stop": True, "engine": "eager"}
    expected = Attack(model, **options).run(images, labels)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(SlotLoop, "_get_max_interval", lambda _: interval)
        assert_same_results(
            Attack(model, batch_size=slot_count, **options).run(images, labels), expected
        )
    assert 5 < expected.success.sum() < 35


def test_free_slots_are_refilled(monkeypatch):
    model, images, labels = create_case("cpu", 200)
    sizes, forward = [], AutogradEngine.forward
    monkeypatch.setattr(
        AutogradEngine, "forward", lambda self, x, _: sizes.append(len(x)) or forward(self, x)
    )
    options = {"eps": 0.03, "method": "pgd", "steps": 12, "early_stop": True, "engine": "eager"}
    Attack(model, batch_size=8, seed=0, **options).run(images, labels)
    assert len(sizes) > 100 and set(sizes[:-13]) == {8}


def test_an_unconfirmed_candidate_resumes(monkeypatch):
    model, images, labels = create_case("cpu")
    run = Attack(
        model, eps=0.03, method="pgd", steps=12, early_stop=True, engine="eager", seed=0
    ).run
    expected, forward = run(images, labels), AutogradEngine.forward

    def forward_optimistically(self, x, model_kwargs):
        logits, compute_vjp = forward(self, x, model_kwargs)
        return logits.scatter_add(1, labels_by_row(x), torch.full((len(x), 1), -1e3)), compute_vjp

    def labels_by_row(x):
        return labels[torch.cdist(x, images).argmin(1), None]

    monkeypatch.setattr(AutogradEngine, "forward", forward_optimistically)
    actual = run(images, labels)
    assert torch.equal(actual.success, expected.success)
    assert torch.equal(actual.gradient_passes, expected.gradient_passes)


@pytest.mark.parametrize("early_stop", [False, True])
@pytest.mark.filterwarnings("ignore:engine=")
def test_a_fallback_requeues_only_the_samples_in_flight(early_stop, monkeypatch):
    model = assets.create_small_cnn()
    images, labels = toys.create_batch(model, (24, 3, 16, 16))
    options = {
        "eps": 0.002,
        "steps": 4,
        "batch_size": 4,
        "early_stop": early_stop,
        "precision": "full",
    }
    expected = Attack(model, engine="eager", **options).run(images, labels)
    fused_sizes, eager_sizes = [], []
    forward_checked, forward = CheckedEngine.forward, AutogradEngine.forward

    def fail_late(self, x, model_kwargs):
        fused_sizes.append(len(x))
        if len(fused_sizes) > 14:
            raise UnsupportedError("a late failure")
        return forward_checked(self, x, model_kwargs)

    def count_eager(self, x, model_kwargs):
        eager_sizes.append(len(x) * (self.name == "eager"))
        return forward(self, x, model_kwargs)

    monkeypatch.setattr(CheckedEngine, "forward", fail_late)
    monkeypatch.setattr(AutogradEngine, "forward", count_eager)
    actual = Attack(model, engine="fused", **options).run(images, labels)
    assert actual.engine == "fused, eager" and torch.equal(actual.success, expected.success)
    assert 0 < sum(eager_sizes) < 0.7 * 24 * 5


@pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")
def test_tied_scores_cost_one_verdict_for_each_step(monkeypatch):
    monkeypatch.setattr(SlotLoop, "_get_max_interval", lambda _: 8)
    attack = Attack(lambda x: x[:, :2] * 0, eps=0.1, method="square", steps=100, output="logits")
    result = attack.run(torch.rand(3, 12), [0, 0, 0])
    assert not result.success.any() and result.forward_passes.max() < 220
