"""An engine gives way only on a declared error, says why, and never escapes the comparison."""

import logging

import numpy as np
import pytest
import torch
from torch import nn

from tests import assets, toys
from tests.toys import WrappedModel
from thundernna_ext import Attack
from thundernna_ext.engines import chain_tracing, factories, policy, sequential
from thundernna_ext.engines.eager import AutogradEngine
from thundernna_ext.engines.fused import rules


def run_engine(model, engine="auto", **options):
    images = toys.create_batch(model)[0]
    return Attack(model, **{"eps": 0.01, "precision": "full", "engine": engine} | options).run(
        images
    )


def assert_equals_eager(model, engine="auto", **options):
    actual, expected = (run_engine(model, name, **options) for name in (engine, "eager"))
    assert ((actual.adversarial - expected.adversarial).abs() < 1e-5).float().mean() > 0.995
    return actual


@pytest.mark.parametrize("error_type", [NameError, RuntimeError, TypeError])
@pytest.mark.parametrize("engine", ["fused", "traced", "sequential"])
def test_a_bug_in_an_engine_reaches_the_caller_and_is_not_remembered(
    engine, error_type, monkeypatch
):
    def raise_error(*_, **__):
        raise error_type("a bug")

    model = assets.create_small_cnn()
    if engine != "sequential":
        model = WrappedModel(model, torch.sin if engine == "fused" else lambda x: x)
    monkeypatch.setattr(policy, "should_fuse", lambda *_: True)
    with monkeypatch.context() as patch, pytest.raises(error_type, match="a bug"):
        patch.setitem(rules.RULES, nn.functional.linear, raise_error)
        patch.setitem(chain_tracing._RULES, nn.functional.linear, raise_error)
        patch.setitem(sequential._PARSERS, nn.Linear, raise_error)
        run_engine(model)
    assert run_engine(model).engine == ("fused" if engine == "fused" else "sequential")


def test_each_fallback_is_logged_with_its_reason(caplog, monkeypatch):
    monkeypatch.setattr(policy, "should_fuse", lambda *_: True)
    model = WrappedModel(assets.create_small_cnn(), lambda x: x.as_strided(x.shape, x.stride()))
    for _ in range(2):  # The second call remembers the reason.
        caplog.clear()
        with caplog.at_level(logging.INFO, "thundernna_ext"):
            assert run_engine(model).engine == "eager"
        assert "engine='traced'" in caplog.text
        assert any("'fused'" in line and "as_strided" in line for line in caplog.messages)


@pytest.mark.parametrize(
    "stride", [2, (2,), [2, 2], np.int64(2), (np.int32(2), np.int64(2))], ids=repr
)
@pytest.mark.parametrize("form", ["sequential", "traced", "fused"])
def test_each_form_of_a_stride(stride, form):
    model = assets.create_small_cnn()
    model[0].stride, model[0].padding, model[0].dilation = stride, 1, np.int64(1)
    model = WrappedModel(model) if form == "traced" else model
    result = assert_equals_eager(model, "fused" if form == "fused" else "auto")
    assert result.engine == ("fused" if form == "fused" else "sequential")


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_patched_convolution(owner, monkeypatch):
    model, original = assets.create_small_cnn(), nn.Conv2d._conv_forward
    run_engine(model)
    if owner == "class":
        monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda m, x, w, b: original(m, x, -w, b))
    else:
        model[0]._conv_forward = lambda x, w, b: original(model[0], x, -w, b)
    assert_equals_eager(model)


def test_traced_log_softmax_keeps_the_gradient_of_one_logit():
    model = WrappedModel(assets.create_small_cnn(), after=nn.LogSoftmax(1))
    assert assert_equals_eager(model, loss="logit").engine == "sequential"


@pytest.mark.parametrize(
    "distort", [lambda grad: 2 * grad, lambda grad: grad.sign() * grad.abs().mean()]
)
@pytest.mark.filterwarnings("ignore:engine=")
def test_a_registered_engine_is_compared_in_magnitude_too(distort, monkeypatch):
    def register_engine(change):
        def create_engine(request):
            def run_model(x, _):
                if x.requires_grad:
                    x = x.clone()
                    x.register_hook(change)
                return request.adapter(x)

            return AutogradEngine(run_model, str, "toy")

        monkeypatch.setitem(
            factories.ENGINE_FACTORIES, "toy", factories.EngineFactory(create_engine)
        )

    model = assets.create_small_cnn()
    register_engine(torch.clone)
    assert assert_equals_eager(model, "toy", norm="l2").engine == "toy"
    register_engine(distort)
    assert assert_equals_eager(model, "toy", norm="l2").engine == "eager"
