import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import thundernna_ext
from thundernna_ext.core.errors import UnsupportedError
from thundernna_ext.engines.tvm import engine as engine_module
from thundernna_ext.engines.tvm.engine import TvmEngine

tvm = pytest.importorskip("tvm")
tvm_ffi = pytest.importorskip("tvm_ffi")


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        y += x
        return y


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def create_cnn():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, stride=2, padding=2, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, stride=2, padding=1),
        Residual(nn.Conv2d(8, 8, 3, padding=1)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )
    for tensor in model[1].weight, model[1].running_mean, model[1].running_var:
        nn.init.uniform_(tensor, 0.5, 1.5)
    nn.init.normal_(model[1].bias, mean=1)
    return model.eval()


def create_irregular_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 6, (3, 2), stride=(1, 2), padding=(1, 0), dilation=(2, 1), groups=3),
        nn.MaxPool2d((3, 2), stride=2, ceil_mode=True),
        nn.AvgPool2d(3, stride=2, padding=1),
        nn.AdaptiveAvgPool2d((2, 1)),
        nn.Flatten(),
        nn.Linear(12, 5),
    ).eval()


def create_mlp():
    layers = nn.Linear(3 * 16 * 18, 16), nn.LayerNorm(16), nn.GELU(), nn.Dropout(), nn.Linear(16, 5)
    return nn.Sequential(nn.Flatten(), *layers).eval()


def create_transformer():
    block = nn.TransformerEncoderLayer(18, 2, 8, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), block, nn.Flatten(), nn.Linear(3 * 16 * 18, 5)).eval()


def create_linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 18, 5)).eval()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.getbasetemp() / "untuned"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.rand(3, 3, 16, 18)


@pytest.fixture
def compiled_modules(monkeypatch):
    """The modules that TVM is asked to compile."""
    modules, original_compile = [], tvm.compile

    def compile_and_record(module, *args, **kwargs):
        modules.append(module)
        return original_compile(module, *args, **kwargs)

    monkeypatch.setattr(tvm, "compile", compile_and_record)
    return modules


def run_python(script, env):
    """Run `script` in a new process and return its standard error."""
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


def assert_matches_pytorch(engine, function, images):
    x = images.clone().requires_grad_()
    expected = function(x)
    grad_output = torch.randn_like(expected)
    logits, compute_vjp = engine.forward(images)
    engine.forward(1 - images)  # A later call must not disturb what the compute_vjp has saved.
    assert not logits.requires_grad
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-5)
    gradient = torch.autograd.grad(expected, x, grad_output)[0]
    assert gradient.abs().max() > 1e-3
    torch.testing.assert_close(compute_vjp(grad_output), gradient, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "create_model", [create_cnn, create_irregular_cnn, create_mlp, create_transformer]
)
def test_logits_and_gradient_match_pytorch(create_model, images):
    model = create_model()
    assert_matches_pytorch(TvmEngine(model), model, images)


def test_an_attack_runs_on_tvm_and_agrees_with_eager(images):
    model = create_cnn()
    options = {"eps": 8 / 255, "steps": 2, "precision": "full"}
    result = thundernna_ext.Attack(model, engine="tvm", **options).run(images)
    expected = thundernna_ext.attack(model, images, engine="eager", **options)
    assert result.engine == "tvm"
    assert not torch.equal(result.adversarial, images)
    # A gradient within rounding of zero may take either sign.
    assert torch.isclose(result.adversarial, expected).float().mean() > 0.99


def test_tied_maxima_send_the_gradient_where_pytorch_does(images):
    model = nn.Sequential(nn.MaxPool2d(3, stride=2, padding=1), nn.Flatten())
    assert_matches_pytorch(TvmEngine(model), model, images.round())


def test_new_weights_and_batch_sizes_reuse_the_program(images, compiled_modules):
    model = create_cnn()
    TvmEngine(model).forward(images)
    compiled_modules.clear()
    with torch.no_grad():
        model[0].weight.mul_(-2)
        model[1].running_mean.sub_(0.5)
    engine = TvmEngine(model)
    for batch in images, images[1:].contiguous(memory_format=torch.channels_last), images[:1]:
        assert_matches_pytorch(engine, model, batch)
    assert compiled_modules == []


def test_new_hooks_and_layers_are_seen_and_the_cache_is_bounded(images, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_PROGRAMS", 2)
    monkeypatch.setattr(engine_module, "_programs", {})
    model = create_linear()
    assert_matches_pytorch(TvmEngine(model), model, images)
    model.register_forward_pre_hook(lambda _, args: (args[0] - torch.tensor([[[0.5]]])) / 0.25)
    assert_matches_pytorch(TvmEngine(model), model, images)
    model.append(nn.Tanh())
    assert_matches_pytorch(TvmEngine(model), model, images)
    assert len(engine_module._programs) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_model_is_left_as_it_was_in_any_grad_mode(images, mode):
    model = create_cnn()
    before = copy.deepcopy(model.state_dict())
    with mode():
        logits, compute_vjp = TvmEngine(model).forward(images.clone())
        assert compute_vjp(torch.ones_like(logits)).abs().max() > 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (Apply(lambda x: x if x.sum() > 0 else -x), "cannot be traced"),
        (Apply(torch.lgamma), "lgamma"),
        (Apply(lambda x: x + torch.randn_like(x)), "random"),
        (nn.ConvTranspose2d(3, 3, 1), "transposed convolution"),
        (nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 3, 1)), "only 2-D"),
        (nn.AvgPool2d(3, padding=1, count_include_pad=False), "average pooling"),
        (nn.AdaptiveAvgPool2d(5), "adaptive pooling"),
    ],
)
def test_an_unsupported_model_is_refused_with_the_cause(images, layer, cause):
    with pytest.raises(UnsupportedError, match=cause):
        TvmEngine(nn.Sequential(layer, nn.Flatten())).forward(images)


def test_bad_input_is_refused(images):
    for trials in -1, 2.5, True:
        with pytest.raises(ValueError, match="tuning_trials"):
            TvmEngine(create_linear(), trials)
    with pytest.raises(ValueError, match="CPU only"):
        TvmEngine(create_linear()).forward(images.to("meta"))
    with pytest.raises(ValueError, match="at least one sample"):
        TvmEngine(create_linear()).forward(images[:0])
    with pytest.raises(UnsupportedError, match="float32"):
        TvmEngine(create_linear().double()).forward(images.double())


def test_without_tvm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tvm\]"'):
        TvmEngine(create_linear())


# It finds the stored tuning, and TVM leaves the calling thread's CPU affinity unchanged.
NEW_PROCESS_SCRIPT = """
import psutil, torch
from thundernna_ext.engines.tvm.engine import TvmEngine
get_affinity = getattr(psutil.Process(), "cpu_affinity", list)
torch.set_num_threads(1)
affinity = get_affinity()
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 18, 5))
TvmEngine(model, 4).forward(torch.rand(1, 3, 16, 18))
assert get_affinity() == affinity
"""


def test_tuning_survives_an_interruption_and_is_kept(
    images, tmp_path, monkeypatch, capsys, compiled_modules
):
    from thundernna_ext.engines.tvm import lowering

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    record_directory = tmp_path / "thundernna" / "tvm"
    model, measure = create_linear(), lowering._seconds
    TvmEngine(model).forward(images)

    def interrupt_after_one_kernel(kernel):
        if any(record_directory.glob("*.json")):
            raise KeyboardInterrupt
        return measure(kernel)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lowering, "_seconds", interrupt_after_one_kernel)
        TvmEngine(model, 4).forward(images)
    assert "2/4 trials" in capsys.readouterr().err

    assert_matches_pytorch(TvmEngine(model, 4), model, images)
    progress = capsys.readouterr().err
    assert "4/4 trials" in progress and "1/4" not in progress
    records = [json.loads(path.read_text()) for path in record_directory.iterdir()]
    assert [record["trials"] for record in records] == [2, 2]

    compiled_modules.clear()
    assert_matches_pytorch(TvmEngine(model), model, images)
    (module,) = compiled_modules
    for record in records:
        stored = tvm.ir.load_json(record["kernel"]).without_attr("global_symbol")
        assert any(tvm_ffi.structural_equal(stored, f) for f in module.functions.values())

    environment = {key: value for key, value in os.environ.items() if not key.startswith("TVM_")}
    assert "Tuning" not in run_python(NEW_PROCESS_SCRIPT, environment)

    damaged = next(record_directory.iterdir())
    damaged.write_text("{")
    with pytest.raises(ValueError, match=f"{damaged.name} is damaged"):
        TvmEngine(model, 1).forward(images)
