"""The fused step against the reference, and both against the contract."""

import math
import os
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thundernna_ext import _native as native
from thundernna_ext import ops, reference

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda t: t.repeat_interleave(2, 3)[..., ::2],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "expanded": lambda t: t[:, :1].expand(t.shape),
}
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    actual, expected = actual.cpu(), expected.cpu()
    assert torch.equal(actual.isnan(), expected.isnan())  # Devices differ in NaN's payload.
    bits = INTEGERS[actual.itemsize]
    a, b = (t.masked_fill(t.isnan(), 0).view(bits) for t in (actual, expected))
    assert torch.equal(a, b), f"{(a != b).sum()} elements differ"


def assert_matches(*tensors, **options):
    """The kernel equals the reference on its own device and on the CPU."""
    actual = ops.step(*tensors, **options)
    assert_same_bits(actual, reference.step(*tensors, **options))
    on_cpu = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in options.items()}
    assert_same_bits(actual, reference.step(*(t.cpu() for t in tensors), **on_cpu))
    return actual


def create_operands(shape, dtype, device, seed=0):
    rng = torch.Generator().manual_seed(seed)
    origin = torch.rand(shape, generator=rng, dtype=torch.float64) ** 3
    x = (origin + 0.02 * torch.randn(shape, generator=rng)).clamp(0, 1)
    grad = torch.randn(shape, generator=rng) * 10 ** (8 * torch.rand(shape, generator=rng) - 4)
    return [t.to(device, dtype) for t in (x, grad, origin)]


def create_special_values(dtype):
    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny * limits.eps, limits.tiny, 0.5, 1.0, 300.0, limits.max, math.inf]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan], dtype=dtype)


def test_known_values(device):
    grad = torch.tensor([0.0, -0.0, math.nan, 1e-45, -1e-45, 2.0, 16.0, -8.0, math.inf])
    x = torch.full_like(grad, 0.5, device=device)
    for step in (ops.step, reference.step):
        moved = step(x, grad.to(device), eps=0.25) - 0.5
        assert moved.tolist() == [0, 0, 0, 0.25, -0.25, 0.25, 0.0625, -0.125, 0]
        for full in ({"rule": "sign"}, {"scale": 0}):
            moved = step(x, grad.to(device), eps=0.25, **full) - 0.5
            assert moved.tolist() == [0, 0, 0, 0.25, -0.25, 0.25, 0.25, -0.25, 0.25]


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (5, 3, 67, 71)], ids=["packed", "ragged"])
def test_layouts(device, dtype, layout, shape):
    x, grad, origin = create_operands(shape, dtype, device)
    apply_layout = LAYOUTS[layout]
    each = torch.linspace(0, 0.05, shape[0], device=device)
    actual = assert_matches(apply_layout(x), apply_layout(grad), apply_layout(origin), eps=4 / 255)
    assert actual.stride() == torch.empty_like(apply_layout(x)).stride()
    assert_matches(
        apply_layout(x), apply_layout(grad), apply_layout(origin), eps=each, scale=each * 20
    )
    assert_matches(x, apply_layout(grad), eps=0.03, step_size=each.double(), rule="sign")
    assert_matches(apply_layout(x), grad, origin, eps=each.double(), mask=x[0, 0] > 0.2)


@each_dtype
@pytest.mark.parametrize("bounds", [(0, 1), (-0.3, 0.7), None])
def test_special_values(device, dtype, bounds):
    values = create_special_values(dtype)
    x, grad, origin = torch.cartesian_prod(values, values, values).to(device).T.contiguous()
    for eps in (0, 1e-42, 1e-7, 0.1, 1e39):
        for options in ({}, {"rule": "sign"}, {"scale": 1e-30}):
            assert_matches(x, grad, origin, eps=eps, bounds=bounds, **options)


@each_dtype
@pytest.mark.parametrize("narrow", DTYPES[:3], ids=str)
def test_gradient_in_another_dtype(device, dtype, narrow):
    x, grad, _ = create_operands((4, 520), dtype, device)
    assert_matches(x, (grad.float() * 1e-6).to(narrow), eps=0.03)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("eps", [1e-7, 1 / 255, 0.3, 2.0])
def test_every_16_bit_value_gets_as_far_as_the_budget_allows(device, dtype, eps):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[x.abs() < 1000].to(device)
    for direction in (1, -1):
        grad = torch.full_like(x, direction)
        actual = assert_matches(x, grad, eps=eps, rule="sign", bounds=None)
        assert ((actual.double() - x.double()).abs() <= eps).all()
        further = actual.nextafter(grad * math.inf)
        assert ((further.double() - x.double()).abs() > eps * (1 - 2**-23)).all()


@settings(max_examples=150)
@given(
    dtype=st.sampled_from(DTYPES),
    shape=st.lists(st.integers(1, 7), min_size=0, max_size=4),
    eps=st.floats(0, 2),
    size=st.floats(0, 3),
    scale=st.floats(0, 2),
    low=st.floats(-2, 0.3),
    high=st.floats(0.4, 2),
    seed=st.integers(0, 999),
)
def test_budget_and_bounds_hold_exactly(device, dtype, shape, eps, size, scale, low, high, seed):
    x, grad, origin = create_operands(shape, dtype, device, seed)
    options = {"eps": eps, "step_size": size, "scale": scale, "bounds": (low, high)}
    actual = assert_matches(x, grad, origin, **options).flatten().tolist()
    for value, center in zip(actual, origin.flatten().tolist(), strict=True):
        assert low <= value <= high
        assert abs(Fraction(value) - Fraction(center)) <= eps or not low <= center <= high


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (3, 3, 67, 71)], ids=["packed", "ragged"])
def test_l2(device, dtype, layout, shape):
    x, grad, origin = map(LAYOUTS[layout], create_operands(shape, dtype, device))
    eps = torch.tensor([0.0, 0.1, 9.0], device=device)
    for options in ({}, {"step_size": 0.5, "mask": x[0] > 0.1}):
        actual = ops.step(x, grad, origin, eps=eps, norm="l2", **options)
        expected = reference.step(x, grad, origin, eps=eps, norm="l2", **options)
        tolerance = {torch.float64: 1e-9, torch.float32: 2e-6}.get(dtype, torch.finfo(dtype).eps)
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
        for result in (actual, expected):
            assert ((result.double() - origin.double()).flatten(1).norm(dim=1) <= eps).all()


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_l2_survives_any_gradient_size(device, dtype):
    limits = torch.finfo(dtype)
    units = [limits.tiny * limits.eps, limits.tiny, 1, limits.max / 4]
    rows = [[3 * unit, -4 * unit, math.nan] for unit in units] + [[0, 0, 0], [math.inf, 1, 0]]
    grad = torch.tensor(rows, dtype=dtype, device=device)
    expected = grad.new_tensor([[0.8, 0.1, 0.5]] * 4 + [[0.5, 0.5, 0.5], [1, 0.5, 0.5]])
    for step in (ops.step, reference.step):
        actual = step(torch.full_like(grad, 0.5), grad, eps=0.5, norm="l2")
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


@given(
    st.sampled_from(DTYPES),
    st.integers(1, 90),
    st.floats(0, 3),
    st.floats(0, 9),
    st.integers(0, 99),
)
def test_l2_budget_holds_exactly(device, dtype, width, eps, size, seed):
    x, grad, origin = create_operands((3, width), dtype, device, seed)
    actual = ops.step(x, grad, origin, eps=eps, step_size=size, norm="l2")
    assert ((actual.double() - origin.double()).norm(dim=1) <= eps).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_out(device, norm):
    x, grad, origin = create_operands((2, 3, 9, 9), torch.float32, device)
    expected = ops.step(x, grad, origin, eps=0.01, norm=norm)
    for out in (LAYOUTS["sliced"](x), LAYOUTS["transposed"](x), x):
        version = out._version
        assert ops.step(x, grad, origin, eps=0.01, norm=norm, out=out) is out
        torch.testing.assert_close(out, expected, rtol=0, atol=0 if norm == "linf" else 1e-7)
        assert out._version > version


def test_empty_and_many_samples(device):
    for shape in [(0, 3), (3, 0), (70_000, 2)]:
        x, grad, _ = create_operands(shape, torch.float32, device)
        eps = torch.rand(shape[0], device=device)
        assert_matches(x, grad, eps=eps)
        actual = ops.step(x, grad, eps=eps, norm="l2")
        torch.testing.assert_close(actual, reference.step(x, grad, eps=eps, norm="l2"))


def test_result_has_no_graph(device):
    x = torch.rand(4, device=device, requires_grad=True)
    assert not ops.step(x, x * 2, eps=0.1).requires_grad


def test_allocates_only_its_output():
    x, grad, origin = create_operands((8, 3, 16, 16), torch.float32, "cpu")
    grad, mask = LAYOUTS["channels_last"](grad).bfloat16(), x[0] > 0.5
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.step(x, grad, origin, eps=0.1, mask=mask)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == x.nbytes


X = torch.rand(4, 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"eps": -0.1}, "eps=-0.1"),
        ({"eps": math.nan}, "eps=nan"),
        ({"eps": "4/255"}, "pass a number"),
        ({"eps": torch.tensor([0.1, 0.1, -2, 0.1])}, "eps=-2"),
        ({"eps": torch.ones(3)}, r"shape \(3,\)"),
        ({"step_size": math.inf}, "step_size=inf"),
        ({"rule": "newton"}, "'newton'.*'sign'"),
        ({"norm": "l0"}, "'l0'.*'l2'"),
        ({"bounds": (1, 0)}, r"bounds=\(1, 0\)"),
        ({"mask": torch.ones(5)}, "broadcasts"),
        ({"grad": X.T}, r"grad has shape \(6, 4\)"),
        ({"grad": X.double()}, "grad is torch.float64"),
        ({"origin": X.half()}, "origin is torch.float16"),
        ({"x": X.long()}, "x is torch.int64"),
    ],
)
@pytest.mark.parametrize("step", [ops.step, reference.step])
def test_bad_arguments(step, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        step(**{"x": X, "grad": X, "eps": 0.1, **arguments})


def test_out_that_would_corrupt_an_input_is_refused():
    line = torch.rand(9)
    with pytest.raises(RuntimeError, match="overlaps x"):
        ops.step(line[:8], torch.ones(8), eps=0.1, out=line[1:])
    with pytest.raises(RuntimeError, match="expanded"):
        ops.step(X, X, eps=0.1, out=torch.zeros(6).expand(4, 6))


@pytest.mark.parametrize("norm", native.NORMS.values())
def test_opcheck(device, norm):
    x, grad, origin = map(
        LAYOUTS["channels_last"], create_operands((2, 3, 4, 4), torch.float32, device)
    )
    arguments = (x, grad, origin, x > 0.1, x[:, 0, 0, 0], None, None, 0.0, 0.1, 1.0, 0.0, 1.0, norm)
    for operator, extra in [("step", ()), ("step_into", (torch.empty_like(x),))]:
        report = torch.library.opcheck(getattr(native.kernels, operator), arguments + extra)
        assert set(report.values()) == {"SUCCESS"}


def test_compiles_without_a_graph_break(device):
    def step_twice(x, grad, eps, out):
        y = ops.step(x, grad, eps=eps, step_size=0.01, mask=x > 0.2)
        return ops.step(y, grad, x, eps=0.015, rule="sign", out=out)

    x, grad, _ = create_operands((4, 9), torch.float32, device)
    eps, out = torch.full((4,), 0.02, device=device), torch.empty_like(x)
    torch.compile(step_twice, fullgraph=True)(x, grad, eps, out)
    assert_same_bits(out, step_twice(x, grad, eps, torch.empty_like(x)))


def test_device_without_a_kernel_runs_the_reference_and_warns_once(monkeypatch):
    monkeypatch.setattr(native, "has_kernels", lambda _: False)
    monkeypatch.setattr(sys.modules["thundernna_ext.ops.step"], "_warned_devices", set())
    with pytest.warns(UserWarning, match="no cpu kernel") as caught:
        results = [ops.step(X, X - 0.5, eps=0.1) for _ in range(2)]
    assert len(caught) == 1
    assert_same_bits(results[1], reference.step(X, X - 0.5, eps=0.1))


@each_dtype
def test_eager_fallback_matches_the_reference_on_special_values(monkeypatch, dtype):
    monkeypatch.setattr(native, "has_kernels", lambda _: False)
    monkeypatch.setattr(sys.modules["thundernna_ext.ops.step"], "_warned_devices", {"cpu"})
    values = create_special_values(dtype)
    x, grad, origin = torch.cartesian_prod(values, values, values).T.contiguous()
    for eps in (0, 1e-42, 0.1, 1e39):
        for bounds in ((0, 1), (-0.3, 0.7), None):
            assert_matches(x, grad, origin, eps=eps, bounds=bounds, mask=origin != 1)


def test_more_than_two_to_the_31_elements(device):
    rows = torch.linspace(0, 0.9, 2049, device=device).bfloat16()[:, None]
    x = rows.expand(2049, 2**20).contiguous()
    ops.step(x, x, eps=0.05, rule="sign", out=x)
    expected = reference.step(rows, rows, eps=0.05, rule="sign")
    assert_same_bits(x[:, [0, 2**19, -1]], expected.expand(-1, 3))


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_narrower_instruction_sets(capability):
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this processor runs a narrower build already")
    chosen = "cpu and (layouts or special or 16_bit or l2 or pool or patchify)"
    files = [__file__, __file__.replace("step", "layer_kernels")]
    command = [sys.executable, "-m", "pytest", "-q", "-x", *files, "-k", chosen]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_follows_the_current_stream_into_a_cuda_graph(norm):
    x, grad, _ = create_operands((4, 4096), torch.float32, "cuda")
    eps, graph = torch.full((4,), 0.1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.step(x, grad, eps=eps, norm=norm)
    grad.neg_(), eps.mul_(0.5)
    graph.replay()
    assert_same_bits(out, ops.step(x, grad, eps=eps, norm=norm))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_cuda_threads_that_take_several_packs(dtype, layout):
    operands = create_operands((3, 3, 1400, 1400), dtype, "cuda")[:2]
    assert_matches(*map(LAYOUTS[layout], operands), eps=torch.tensor([0.01, 0.1, 0.03]).cuda())
