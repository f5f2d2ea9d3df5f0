"""Whole iterations as CUDA graphs. On the CPU, conftest.py's stub tests the slots, the padding
and the cache."""

import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests import assets, toys
from thundernna_ext import Attack
from thundernna_ext.engines import policy
from thundernna_ext.runtime import cuda_graphs
from thundernna_ext.runtime.cuda_graphs import GraphExecutor

FUSED = {"engine": "fused", "precision": "full", "seed": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"method": "thundernna"},
        {"method": "pgd", "mask": torch.eye(16) == 0, "mean": 0.1, "std": 0.9},
        {"method": "apgd", "steps": 20, "norm": "l2"},
        {"method": "apgd", "steps": 20, "early_stop": True, "batch_size": 40},
        {"method": "square", "steps": 30},
        {"method": "fab", "steps": 4},
        {"method": "cascade", "steps": 10},
    ],
    ids=lambda options: "-".join(map(str, list(options.values())[:3]))[:20],
)
def test_graphs_are_reused_and_agree_with_plain_launches(device, captures, options, monkeypatch):
    model = assets.create_small_cnn().to(device)
    images, labels = toys.create_batch(model, (50, 3, 16, 16), device)
    eps = torch.linspace(1e-4, 0.006, 50) * (20 if "norm" in options else 1)
    run = Attack(model, eps=eps, **FUSED, **options).run
    for _ in range(4 if options["method"] == "thundernna" else 1):
        first = run(images.flip(0), labels.flip(0))
    kept, capture_count = first.adversarial.clone(), len(captures)
    actual = run(images, labels)
    assert "fused+graph" in actual.engine and torch.equal(first.adversarial, kept)
    assert 0 < capture_count <= len(captures) <= 1.5 * capture_count + 1 and set(captures) <= {
        16,
        32,
        40,
        50,
    }
    monkeypatch.setattr(policy, "should_capture_graph", lambda *_: False)
    expected = run(images, labels)
    assert expected.engine == "fused" and (actual.success == expected.success).float().mean() > 0.97
    assert ((actual.adversarial - expected.adversarial).abs() < 1e-5).float().mean() > 0.97


def test_a_graph_reads_the_live_weights(device, captures):
    model = assets.create_small_cnn().to(device)
    images, labels = toys.create_batch(model, device=device)
    fast = Attack(model, eps=0.01, steps=4, **FUSED)
    before = fast(images, labels)
    model[4].weight.data.neg_()
    actual, expected = (
        fast.run(images, labels),
        Attack(model, eps=0.01, steps=4, engine="eager")(images, labels),
    )
    assert actual.engine == "fused+graph" and captures == [8]
    assert (
        (actual.adversarial == expected).float().mean() > 0.98 > (before == expected).float().mean()
    )


def assert_equals_eager(result, model, images, labels):
    expected = Attack(model, eps=0.01, steps=4, engine="eager")(images, labels)
    assert (result.adversarial == expected).float().mean() > 0.98


def test_a_stale_graph_is_captured_again(device, captures, monkeypatch, caplog):
    """A graph freezes the value of `settings` that the model's Python read in the capture."""
    settings, record = {"shift": 0}, GraphExecutor._record

    class ShiftedClasses(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x).roll(settings["shift"], 1)

    def record_frozen(executor, work):
        frozen = dict(settings)
        return record(executor, mock.patch.dict(settings, frozen)(work))

    monkeypatch.setattr(GraphExecutor, "_record", record_frozen)
    model = ShiftedClasses(assets.create_small_cnn()).to(device)
    images, labels = toys.create_batch(model, device=device)
    run = Attack(model, eps=0.01, steps=4, **FUSED).run
    run(images, labels)
    settings["shift"] = 1
    with caplog.at_level(logging.INFO, "thundernna_ext"):
        result = run(images, labels)
    assert "graphs are stale" in caplog.text
    assert result.engine == "fused+graph" and captures == [8, 8]
    assert_equals_eager(result, model, images, labels)


@pytest.mark.parametrize(
    ("limit_name", "limit", "expected"),
    [("_MAX_CAPTURE_COUNT", 2, [3, 4, 5, 4]), ("_MAX_STATE_FRACTION", 0, [3, 4, 3, 5, 3, 4])],
)
def test_the_least_recently_used_graph_is_evicted(
    case, captures, monkeypatch, limit_name, limit, expected
):
    monkeypatch.setattr(cuda_graphs, limit_name, limit)
    model, images, labels = case
    run = Attack(model, eps=0.01, steps=4, **FUSED).run
    for count in 3, 4, 3, 5, 3, 4:
        result = run(images[:count], labels[:count])
        assert result.engine == "fused+graph"
        assert_equals_eager(result, model, images[:count], labels[:count])
    assert captures == expected


@pytest.mark.parametrize(
    "record",
    [
        mock.Mock(return_value=SimpleNamespace(replay=lambda: None)),
        mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing")),
    ],
    ids=["replay_differs", "capture_fails"],
)
def test_a_faulty_graph_gives_way_to_plain_launches(case, captures, monkeypatch, record):
    monkeypatch.setattr(GraphExecutor, "_record", record)
    model, images, labels = case
    run = Attack(model, eps=0.01, steps=4, **FUSED).run
    for result in run(images, labels), run(images, labels):
        assert result.engine == "fused"
        assert_equals_eager(result, *case)
    assert captures == [8]
