"""Chunking, out-of-memory errors, engine fallbacks, and how they are reported."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests import toys
from tests.models import interfaces
from tests.models.interfaces import each_interface, each_method, run_attack
from tests.toys import WrappedModel
from thundernna_ext import MaskedGradientWarning, evaluate
from thundernna_ext.engines import policy


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("thundernna_ext.engines.policy.get_chunk_size", lambda *_: 2)


class MemoryLimit(nn.Module):
    """Raises for a batch above its limit. That is set in a mutable tensor, as free memory is not
    part of a model's fingerprint."""

    def __init__(self, limit, error):
        super().__init__()
        self.limit, self.error = bytearray([limit, 0]), error

    def forward(self, x):
        if len(x) > self.limit[0]:
            raise self.error()
        self.limit[1] = max(self.limit[1], len(x))
        return x


def create_cuda_error():
    return torch.OutOfMemoryError("CUDA out of memory")


def create_cpu_error():
    return RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes")


@each_method
@pytest.mark.filterwarnings("ignore:engine=")
def test_out_of_memory_shrinks_the_chunk_for_one_call(case, method, monkeypatch):
    monkeypatch.setattr(policy, "should_capture_graph", lambda *_: False)
    inner, images, labels = case
    model = nn.Sequential(MemoryLimit(3, create_cuda_error), inner)
    options = {"eps": 0.01, "engine": "fused", "precision": "full"}
    limited = run_attack(model, images, labels, method, **options)
    model[0].limit[0] = 255
    unlimited = run_attack(model, images, labels, method, **options)
    assert model[0].limit[1] >= 8
    assert limited.engine == unlimited.engine == ("eager" if method == "second_order" else "fused")
    assert torch.equal(limited.success, unlimited.success)


@each_interface
@pytest.mark.parametrize("error", [create_cuda_error, create_cpu_error, MemoryError])
def test_out_of_memory_on_one_sample_is_the_callers_error(case, call, error):
    inner, images, labels = case
    with pytest.raises(type(error())):
        call(nn.Sequential(MemoryLimit(0, error), inner), images, labels, eps=0.01)


@pytest.mark.parametrize(
    "call", [interfaces.call_attack, interfaces.call_run, interfaces.evaluate_batch]
)
@pytest.mark.parametrize("has_labels", [False, True])
def test_out_of_memory_on_the_eager_engine(case, call, has_labels):
    inner, images, labels = case
    model = nn.Sequential(MemoryLimit(3, create_cpu_error), inner, nn.Softmax(1))
    call(model, images, labels if has_labels else None, eps=0.01, engine="eager")
    assert 1 < model[0].limit[1] <= 3


def test_one_out_of_memory_error_does_not_disable_the_fast_engine(case, monkeypatch):
    inner, images, labels = case
    monkeypatch.setattr(policy, "should_fuse", lambda *_: True)
    monkeypatch.setattr(policy, "should_run_sequentially", lambda *_: False)
    monkeypatch.setattr(policy, "should_capture_graph", lambda *_: False)
    model = nn.Sequential(MemoryLimit(0, create_cuda_error), inner)
    for limit in (0, 255, 1, 255):
        model[0].limit[0] = limit
        if not limit:
            with pytest.raises(torch.OutOfMemoryError):
                run_attack(model, images, labels, eps=0.01, steps=20)
        else:
            engine = run_attack(model, images, labels, eps=0.01, steps=20).engine
            assert engine == "fused" or limit == 1


def test_batch_statistics_see_the_whole_batch(small_chunks):
    model = nn.Sequential(
        toys.create_linear_model(20), nn.BatchNorm1d(10, track_running_stats=False)
    )
    result = run_attack(model, *toys.create_batch(model, (9, 20)), "thundernna", eps=0.02)
    assert torch.equal(result.predictions, model(result.adversarial).argmax(1))


@pytest.mark.parametrize("affine", [False, True])
def test_instance_norm_is_fused_and_chunked(case, device, small_chunks, affine):
    counter = MemoryLimit(255, None)
    model = nn.Sequential(counter, nn.InstanceNorm2d(3, affine=affine).to(device), case[0])
    result = run_attack(model, case[1], None, eps=0.01, engine="fused")
    assert result.engine == ("fused+graph" if device == "cuda" else "fused")
    assert counter.limit[1] == 3  # The probe's batch. The attack's eight samples are split.


@pytest.mark.filterwarnings("ignore:engine=")
def test_result_names_every_engine_that_ran(case, small_chunks):
    inner, images, labels = case
    images[4:, 0, 0, 0], images[:4, 0, 0, 0] = 1, 0

    def fail_once(x, failures=bytearray(1)):  # noqa: B008
        if x[0, 0, 0, 0] > 0.5 and not failures[0]:
            failures[0] = 1
            raise NotImplementedError
        return x

    result = run_attack(
        WrappedModel(inner, fail_once), images, labels, eps=0.01, engine="fused", precision="full"
    )
    assert result.engine == "fused, eager"


@each_interface
def test_unknown_option_names_no_internal_class(case, call):
    with pytest.raises(TypeError, match="unknown option 'step': did you mean 'steps'") as caught:
        call(*case, eps=0.01, step=3)
    assert "Options" not in str(caught.value)


def test_dataset_serves_as_loader(case):
    model, images, labels = case
    actual = evaluate(model, TensorDataset(images, labels), budgets=[0.05], progress=False)
    assert actual == interfaces.evaluate_batch(*case, 0.05) and actual.samples == 8


@each_interface
@pytest.mark.parametrize("cause", ["masked", "engine"])
def test_warning_points_at_the_caller_once(case, small_chunks, call, cause):
    model, images, labels = case
    if cause == "masked":
        model, category, engine = (
            WrappedModel(model, lambda x: (x * 255).round() / 255),
            MaskedGradientWarning,
            "auto",
        )
    else:
        model.register_forward_hook(lambda *_: None)
        category, engine = UserWarning, "fused"
    with pytest.warns(category) as caught:
        call(model, images, labels, eps=0.001, method="pgd", steps=2, restarts=2, engine=engine)
    assert [warning.filename for warning in caught] == [interfaces.__file__]
