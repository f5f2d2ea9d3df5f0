"""The step kernel beside a bare pass over the same memory, eager PyTorch and torch.compile."""

import pytest
import torch

from bench import checks
from bench.comparisons import (
    STEP_EPS,
    STEP_FORMATS,
    compare_bandwidth,
    create_step_operands,
    time_kernels,
)
from bench.timing import time_call
from thundernna_ext import ops, reference


def compute_linf_step(x, grad):
    """The step as one would write it by hand: faster than the reference, but not exact."""
    return (x + (1 / grad).clamp(-STEP_EPS, STEP_EPS)).clamp(0, 1)


def compute_l2_step(x, grad, origin):
    def compute_norm(tensor):
        return tensor.flatten(1).norm(dim=1).view(-1, 1, 1, 1).clamp_min(1e-12)

    delta = x + 0.1 * grad / compute_norm(grad) - origin
    return (origin + delta * (0.5 / compute_norm(delta)).clamp(max=1)).clamp(0, 1)


@pytest.mark.parametrize("format_name", STEP_FORMATS)
def test_bandwidth(device, scale_count, seconds, format_name):
    compare_bandwidth(device, scale_count(512), format_name, seconds)


@pytest.mark.parametrize("batch_size", [1, 50])
def test_step(device, scale_count, seconds, record, batch_size):
    x, grad = create_step_operands(scale_count(batch_size), "float32", device)
    torch.compiler.reset()
    compiled = torch.compile(compute_linf_step, dynamic=False)
    functions = {
        "ours": lambda: ops.step(x, grad, eps=STEP_EPS),
        "compiled": lambda: compiled(x, grad),
        "eager": lambda: compute_linf_step(x, grad),
    }
    results, figures = time_kernels(functions, device, seconds)
    record({"norm": "linf", "batch": len(x)}, figures)
    assert torch.equal(results["ours"], reference.step(x, grad, eps=STEP_EPS))
    torch.testing.assert_close(results["ours"], results["eager"])


@pytest.mark.parametrize("kernel", ["fused", "formula", "reference"])
@pytest.mark.parametrize("format_name", STEP_FORMATS)
def test_kernel_comparison(benchmark, device, scale_count, format_name, kernel):
    """Through pytest-benchmark, so that --benchmark-save and --benchmark-compare apply."""
    x, grad = create_step_operands(scale_count(16), format_name, device)
    function = {
        "fused": lambda: ops.step(x, grad, eps=STEP_EPS),
        "formula": lambda: compute_linf_step(x, grad),
        "reference": lambda: reference.step(x, grad, eps=STEP_EPS),
    }[kernel]
    benchmark.group = f"{device}: step, {format_name}, batch {len(x)}"
    result, _ = benchmark.pedantic(time_call, (function, device), rounds=10, warmup_rounds=1)
    expected = reference.step(x, grad, eps=STEP_EPS)
    tolerance = 2 * torch.finfo(x.dtype).eps if kernel == "formula" else 0
    torch.testing.assert_close(result, expected, rtol=0, atol=tolerance)


def test_l2_step(device, scale_count, seconds, record):
    x, grad = create_step_operands(scale_count(50), "float32", device)
    origin = x.clone()
    functions = {
        "ours": lambda: ops.step(x, grad, origin, eps=0.5, step_size=0.1, norm="l2"),
        "eager": lambda: compute_l2_step(x, grad, origin),
    }
    results, figures = time_kernels(functions, device, seconds)
    record({"norm": "l2", "batch": len(x)}, figures)
    torch.testing.assert_close(results["ours"], results["eager"])


@pytest.mark.parametrize(("batch_size", "side", "eps"), [(200, 32, 6.0), (16, 224, 75.0)])
def test_l1_projection(device, scale_count, seconds, record, batch_size, side, eps):
    """Beside AutoAttack's sort-based projection on the L1 ball and the box."""
    peer = pytest.importorskip("pyautoattack.autopgd_base")
    from thundernna_ext.ops.l1_projection import project_l1_

    torch.manual_seed(0)
    origin = torch.rand(scale_count(batch_size), 3, side, side, device=device)
    delta = 0.1 * torch.randn_like(origin)
    budgets = torch.full((len(origin),), eps, dtype=torch.float64, device=device)
    low = torch.zeros(origin[0].numel(), device=device)
    high = low + 1

    def project():
        x = origin + delta
        project_l1_(x, origin, budgets, low, high, None)
        return x

    functions = {
        "ours": project,
        "pyautoattack": lambda: origin + delta + peer.L1_projection(origin, delta, eps),
    }
    results, figures = time_kernels(functions, device, seconds)
    record({"batch": len(origin), "elements": origin[0].numel()}, figures)
    checks.assert_within_budget(results["ours"], origin, eps, "l1")
    torch.testing.assert_close(results["ours"], results["pyautoattack"], rtol=0, atol=1e-3)
