"""The sequential engine equals autograd on plain chains, and declines everything else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision import transforms

from tests import assets
from thundernna_ext import Attack
from thundernna_ext.core.errors import UnsupportedError, require
from thundernna_ext.engines.sequential import create_sequential_engine
from thundernna_ext.models.inventory import ModelInventory
from thundernna_ext.ops import sequential

# Each takes the channel count, a size in 1..3 and a flag.
IMAGE_LAYERS = [
    lambda c, n, flag: nn.Conv2d(c, 3 * n + flag, (n, 2), (1 + flag, n), (n // 2, 1), bias=flag),
    lambda c, n, flag: nn.Conv2d(c, 7 * n, 3, padding="same"),
    lambda c, n, flag: nn.Sequential(nn.Conv2d(c, n, 4, 2, 2), nn.ReLU(flag)),
    lambda c, n, flag: nn.ReLU(flag),
    lambda c, n, flag: nn.BatchNorm2d(c, affine=flag),
    lambda c, n, flag: nn.MaxPool2d(n, 1 + flag),
    lambda c, n, flag: nn.AvgPool2d((n, 1), 1 + flag),
    lambda c, n, flag: nn.AdaptiveAvgPool2d(1),
    lambda c, n, flag: transforms.Normalize([0.1 * n] * c, [0.5]),
    lambda c, n, flag: nn.Dropout2d(),
]
VECTOR_LAYERS = [
    lambda c, n, flag: nn.Linear(c, 11 * n, bias=flag),
    lambda c, n, flag: nn.ReLU(flag),
    lambda c, n, flag: nn.BatchNorm1d(c),
    lambda c, n, flag: nn.Sequential(nn.Dropout(), nn.Identity()),
]


def draw_layers(factories):
    layer = st.tuples(st.sampled_from(factories), st.integers(1, 3), st.booleans())
    return st.lists(layer, min_size=1, max_size=4)


def assert_equals_autograd(engine, function, x):
    original, leaf = x.clone(), x.clone().requires_grad_()
    expected = function(leaf.clone())
    grad_output = torch.randn_like(expected)
    output, compute_vjp = engine.forward(x)
    assert not output.requires_grad and torch.equal(engine.compute_output(x), output)
    torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-5)
    output.zero_()  # The caller owns it.
    (expected_grad,) = torch.autograd.grad(expected, leaf, grad_output)
    torch.testing.assert_close(compute_vjp(grad_output), expected_grad, rtol=1e-4, atol=1e-5)
    assert torch.equal(x, original)


@settings(max_examples=80)
@given(draw_layers(IMAGE_LAYERS), draw_layers(VECTOR_LAYERS), st.sampled_from([1, 2, 19, 37]))
def test_random_chain_equals_autograd(device, image_layers, vector_layers, sample_count):
    torch.manual_seed(0)
    model, x = nn.Sequential(), torch.randn(sample_count, 2, 9, 7)
    hidden = x[:1].clone()
    for create, size, flag in [*image_layers, (lambda *_: nn.Flatten(), 0, 0), *vector_layers]:
        layer = create(hidden.shape[1], size, flag).eval()
        if isinstance(layer, nn.MaxPool2d | nn.AvgPool2d) and min(hidden.shape[2:]) < size:
            continue
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.2, 1.5)
        hidden = model.append(layer)[-1](hidden)
    model.append(nn.Linear(hidden.shape[1], 4))
    model, x = model.to(device), x.to(device)
    engine = create_sequential_engine(model, (0.5, 0.2), (2.0,), x[:1])
    mean = x.new_tensor([0.5, 0.2]).view(2, 1, 1)

    def compute_expected(t):
        t = (t - mean) / 2
        for layer in model:  # An in-place ReLU could overwrite what the previous layer saved.
            t = layer(t.clone())
        return t

    assert_equals_autograd(engine, compute_expected, x)
    engine.chain = sequential.EagerChain(engine.chain.layers)
    assert_equals_autograd(engine, compute_expected, x)


@pytest.mark.parametrize("sample_count", [0, 1, 40])
@pytest.mark.parametrize(
    ("create_model", "shape"),
    [
        (assets.create_mnist_cnn, (1, 28, 28)),
        (lambda: nn.Linear(5, 3), (5,)),
        (lambda: nn.Sequential(nn.ReLU(), nn.Conv1d(2, 4, 3, 2, 1), nn.Flatten()), (2, 9)),
    ],
)
def test_live_weights_and_strided_inputs(device, create_model, shape, sample_count):
    torch.manual_seed(0)
    model = create_model().eval().to(device)
    x = torch.randn(2 * sample_count, *shape, device=device)[::2]
    engine = create_sequential_engine(model, None, None, x)
    for weight in model.parameters():
        weight.data.mul_(-1.5)
    assert_equals_autograd(engine, model, x)


@pytest.mark.parametrize("sample_count", [2, 40])
def test_nan_stays_in_its_sample(sample_count):
    model, x = assets.create_small_cnn(), torch.rand(sample_count, 3, 16, 16)
    x[1, 0, 3, 3] = torch.nan
    output = create_sequential_engine(model, None, None, x).compute_output(x)
    assert torch.equal(output.isnan(), model(x).isnan()) and output[1].isnan().all()


class LinearSubclass(nn.Linear):
    pass


UNSUPPORTED_CHANGES = {
    "hook": lambda m: m[1].register_forward_hook(lambda *_: None),
    "pre_hook": lambda m: m.register_forward_pre_hook(lambda *_: None),
    "backward_hook": lambda m: m[0].register_full_backward_hook(lambda *_: None),
    "instance_forward": lambda m: setattr(m[1], "forward", torch.tanh),
    "subclass": lambda m: m.append(LinearSubclass(10, 2)),
    "parametrization": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
    "unknown_layer": lambda m: m.append(nn.Softmax(1)),
    "final_relu": lambda m: m.append(nn.ReLU()),
    "one_logit": lambda m: m.append(nn.Linear(10, 1)),
    "training_dropout": lambda m: m.append(nn.Dropout()),
    "training_batch_norm": lambda m: m.append(nn.BatchNorm1d(10)),
    "batch_statistics": lambda m: m.append(nn.BatchNorm1d(10, track_running_stats=False).eval()),
    "reflection_padding": lambda m: setattr(m[0], "padding_mode", "reflect"),
    "dilation": lambda m: m.insert(2, nn.Conv2d(16, 16, 3, 1, 2, 2)),
    "groups": lambda m: m.insert(2, nn.Conv2d(16, 16, 1, groups=2)),
    "padded_pool": lambda m: m.insert(2, nn.MaxPool2d(3, 1, 1)),
    "linear_on_rows": lambda m: m.insert(0, nn.Linear(28, 28)),
    "wrong_shape": lambda m: m.append(nn.Linear(11, 2)),
    "float64": lambda m: m.double(),
    "channels_last": lambda m: m.to(memory_format=torch.channels_last),
    "large": lambda m: m.append(nn.Linear(10, 120_000)),
}


def get_engine_name(model, x):
    return Attack(model, eps=0.01, engine="sequential", bounds=None).run(x).engine


@pytest.mark.parametrize("change", UNSUPPORTED_CHANGES)
def test_unsupported_model_is_declined(change):
    model, x = assets.create_mnist_cnn().eval(), torch.rand(2, 1, 28, 28)
    assert get_engine_name(model, x) == "sequential"
    UNSUPPORTED_CHANGES[change](model)
    with pytest.raises(UnsupportedError):
        require(ModelInventory(model).is_stock)
        create_sequential_engine(model, None, None, x)


@pytest.mark.filterwarnings("ignore:engine=")
def test_global_hook_and_patched_class_are_declined(monkeypatch):
    model, x = nn.Linear(4, 2), torch.rand(1, 4)
    assert get_engine_name(model, x) == "sequential"
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert get_engine_name(model, x) == "eager"
    monkeypatch.setattr(nn.Linear, "forward", lambda _, t: t * 9)
    assert get_engine_name(model, x) == "eager"


def test_operators_pass_opcheck_and_reject_a_resized_weight():
    model, x = assets.create_small_cnn().requires_grad_(False), torch.rand(2, 3, 16, 16)
    chain = create_sequential_engine(model, None, None, x).chain
    masks, out = torch.zeros(2, chain.mask_count, 2, dtype=torch.int16), torch.ones(2, 10)
    arguments = chain.program, chain.eps, chain.tensors, 1, masks
    torch.library.opcheck(sequential._forward, (x, *arguments, out))
    torch.library.opcheck(sequential._backward, (out, *arguments, x))
    model[0].weight.data = torch.zeros(3)
    with pytest.raises(RuntimeError, match="each weight must be"):
        chain.run(x, False)
