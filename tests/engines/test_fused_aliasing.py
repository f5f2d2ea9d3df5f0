"""With views and in-place writes, a fused pass equals the eager pass or raises."""

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tests.engines.test_fused import compute_output_and_grad, fuse_model, get_tensors
from thundernna_ext.core.errors import UnsupportedError
from thundernna_ext.engines.fused import FoldedWeights

SHAPE = (4, 16, 4, 4)
LAST = torch.channels_last

# Each maps two [N, 16, 4, 4] tensors to a new one.
LAYERS = {
    "convolution": lambda net, a, b: net.convolution(a),
    "pointwise": lambda net, a, b: net.pointwise(a),
    "depthwise": lambda net, a, b: net.depthwise(a),
    "linear": lambda net, a, b: net.linear(a),
    "batch_norm": lambda net, a, b: net.batch_norm(a),
    "layer_norm": lambda net, a, b: net.layer_norm(a.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    "relu": lambda net, a, b: a.relu(),
    "silu": lambda net, a, b: functional.silu(a),
    "gelu": lambda net, a, b: functional.gelu(a),
    "max_pool": lambda net, a, b: functional.max_pool2d(a, 3, 1, 1),
    "add": lambda net, a, b: a + b,
    "multiply": lambda net, a, b: a * b,
    "normalize": lambda net, a, b: (a - net.mean) / 0.5,
}
# Each returns an alias of its operand in at least one layout.
ALIASES = {
    "view": lambda a: a.view(len(a), -1).view(SHAPE),
    "view_as": lambda a: a.view_as(torch.empty(1024)).view_as(a),
    "reshape": lambda a: a.reshape(len(a), -1).reshape(SHAPE),
    "flatten": lambda a: torch.flatten(input=a, start_dim=1).unflatten(1, SHAPE[1:]),
    "ravel": lambda a: a.ravel().view_as(a),
    "permuted_reshape": lambda a: a.permute(0, 2, 3, 1).reshape(SHAPE),
    "contiguous": lambda a: a.contiguous(),
    "channels_last": lambda a: a.contiguous(memory_format=LAST),
    "to": lambda a: a.to(memory_format=LAST),
    "float": lambda a: a.float(),
    "dropout": lambda a: functional.dropout(a, training=False),
    "dropout2d": lambda a: functional.dropout2d(a, training=False),
    "transpose": lambda a: a.mT,
    "slice": lambda a: a[:],
}


def write_item(a, b):
    a[:, :8] = 0.25


def write_out(a, b):
    torch.mul(a.detach(), 0.5, out=a.detach())


def write_under_no_grad(a, b):
    with torch.no_grad():
        a.mul_(0.5)


WRITES = {
    "clamp_": lambda a, b: a.clamp_(-0.2, 0.2),
    "relu_": lambda a, b: a.relu_(),
    "silu_": lambda a, b: functional.silu(a, inplace=True),
    "hardtanh_": lambda a, b: functional.hardtanh(a, -0.2, 0.2, inplace=True),
    "add_": lambda a, b: a.add_(b),
    "mul_": lambda a, b: a.mul_(0.5),
    "transpose_": lambda a, b: a.transpose_(2, 3),
    "data": lambda a, b: a.data.mul_(0.5),
    "setitem": write_item,
    "out": write_out,
    "no_grad": write_under_no_grad,
}


class RandomNetwork(nn.Module):
    """Runs (name, i, j) instructions, where i and j count back through the earlier values."""

    def __init__(self, program, output_indices):
        super().__init__()
        torch.manual_seed(0)
        self.program, self.output_indices = program, output_indices
        self.convolution, self.pointwise = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 1)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.linear, self.head = nn.Linear(4, 4), nn.Linear(256, 5)
        self.batch_norm, self.layer_norm = nn.BatchNorm2d(16), nn.LayerNorm(16)
        self.register_buffer("mean", torch.rand(16, 1, 1))
        for tensor in (*self.batch_norm.parameters(), self.batch_norm.running_mean):
            tensor.data.normal_()
        self.requires_grad_(False).eval()

    def forward(self, x):
        values = [x]
        for name, i, j in self.program:
            a, b = values[~(i % len(values))], values[~(j % len(values))]
            if name in WRITES:
                WRITES[name](a, b)
            else:
                values.append(ALIASES[name](a) if name in ALIASES else LAYERS[name](self, a, b))
        outputs = [values[~(index % len(values))] for index in self.output_indices]
        return sum(self.head(output.flatten(1)) for output in outputs)


def assert_equal_or_unsupported(model, x, dtype=torch.float32, tolerance=1e-3):
    """Returns whether the fused pass ran. Each sample is compared separately."""
    expected = compute_output_and_grad(lambda t: model(t.clone()), x)
    try:
        function = fuse_model(model, FoldedWeights(get_tensors(model), dtype))
        actual = compute_output_and_grad(function, x)
    except UnsupportedError:
        return False
    # In 16 bits, rounding moves values across the kinks, so only the outputs are compared.
    for index in range(2 if dtype == torch.float32 else 1):
        reference = expected[index]
        errors = (actual[index] - reference).flatten(1).norm(dim=1)
        assert (errors <= tolerance * reference.flatten(1).norm(dim=1) + 1e-6).all()
    return True


def create_input(device):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(1)).to(device)


INDICES = st.sampled_from([0, 0, 0, 1, 1, 2, 3, 5])
NAMES = st.one_of(*(st.sampled_from(list(table)) for table in (LAYERS, LAYERS, ALIASES, WRITES)))


@settings(max_examples=300)
@given(
    st.lists(st.tuples(NAMES, INDICES, INDICES), min_size=3, max_size=10),
    st.lists(INDICES, min_size=1, max_size=3),
)
@example([("convolution", 0, 0), ("view", 0, 0), ("clamp_", 0, 0)], [1])
def test_random_network_gradient_equals_autograd(device, program, output_indices):
    model, x = RandomNetwork(program, output_indices).to(device), create_input(device)
    try:
        compute_output_and_grad(lambda t: model(t.clone()), x)
    except RuntimeError:  # The program overwrites a saved tensor, or views a strided one.
        assume(False)
    is_fused = assert_equal_or_unsupported(model, x)
    assert is_fused or any(name in WRITES for name, _, _ in program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("write", ["clamp_", "hardtanh_", "data", "setitem", "out", "no_grad"])
def test_write_through_any_alias_is_applied_or_detected(device, dtype, write):
    for alias in ALIASES:
        for target in (0, 1):  # Writes to the alias and reads its base, then the reverse.
            program = [("convolution", 0, 0), (alias, 0, 0), (write, target, 0)]
            model = RandomNetwork(program, [1 - target]).to(device)
            assert_equal_or_unsupported(model, create_input(device), dtype, 0.01)


@pytest.mark.parametrize("alias", ["dropout", "transpose", "slice"])
def test_write_through_an_unconditional_alias_stays_fused(device, alias):
    model = RandomNetwork([("convolution", 0, 0), (alias, 0, 0), ("clamp_", 0, 0)], [1])
    assert assert_equal_or_unsupported(model.to(device), create_input(device))


@pytest.mark.parametrize("get_alias", [lambda t: t, lambda t: t.data, lambda t: t.detach()[:2]])
def test_write_to_a_weight_is_detected(get_alias):
    layer = nn.Conv2d(16, 16, 1).requires_grad_(False)

    def model(x):
        hidden = layer(x)
        get_alias(layer.weight).mul_(0.5)
        return hidden

    function = fuse_model(model, FoldedWeights(get_tensors(layer), torch.float32))
    with pytest.raises(UnsupportedError, match="writes in place"):
        function(create_input("cpu"), None)


def test_metadata_follows_an_in_place_reshape():
    layer = nn.Conv2d(16, 16, 1)

    def model(x):
        hidden = layer(x)
        hidden.unsqueeze_(1)
        return hidden.new_tensor(hidden.shape)

    function = fuse_model(model, FoldedWeights(get_tensors(layer), torch.float32))
    assert function(create_input("cpu"), None).tolist() == [4, 1, 16, 4, 4]
