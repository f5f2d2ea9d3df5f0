"""The L1 projection, the L1 step and the least-norm move to a hyperplane."""

import math
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thundernna_ext import ops
from thundernna_ext._native import NORMS, kernels
from thundernna_ext.ops.hyperplane import move_to_hyperplane, move_to_hyperplane_eager
from thundernna_ext.ops.l1_projection import project_l1_, project_l1_eager_
from thundernna_ext.ops.l1_step import step_l1_, step_l1_eager_

ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}


class Batch(NamedTuple):
    origin: torch.Tensor
    vector: torch.Tensor
    amount: torch.Tensor
    low: torch.Tensor
    high: torch.Tensor
    mask: torch.Tensor | None

    def to(self, device):
        return Batch(*(None if tensor is None else tensor.to(device) for tensor in self))

    @property
    def tolerance(self):
        return 1e-4 if self.origin.dtype == torch.float32 else 1e-10


@st.composite
def draw_batches(draw):
    """Rows with ties, zeros, heavy tails, origins on the bounds and infinite bounds."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    dtype = draw(st.sampled_from([torch.float32, torch.float64]))
    shape = (3, draw(st.sampled_from([1, 2, 7, 33, 700, 3000])))
    low = -torch.rand(shape[1], generator=generator, dtype=dtype)
    high = torch.rand(shape[1], generator=generator, dtype=dtype)
    origin = (torch.randn(shape, generator=generator, dtype=dtype) / 2).clamp(low, high)
    if draw(st.booleans()):
        low[::2], high[::3] = -math.inf, math.inf
    vector = torch.randn(shape, generator=generator, dtype=dtype) ** draw(st.sampled_from([1, 5]))
    if draw(st.booleans()):
        vector = vector.round()
    vector *= draw(st.sampled_from([1e-3, 1, 50]))
    amount = torch.rand(3, generator=generator, dtype=torch.float64)
    amount *= draw(st.sampled_from([1, 30, 1e-3, 1e4, 0]))
    mask = torch.rand(shape, generator=generator) < 0.7 if draw(st.booleans()) else None
    return Batch(origin, vector, amount, low, high, mask)


def create_unit_box(size, device):
    return torch.zeros(size, device=device), torch.ones(size, device=device)


@settings(max_examples=150)
@given(batch=draw_batches())
def test_projection_is_feasible_and_equals_the_sorted_solution(device, batch):
    origin, vector, eps, low, high, mask = batch.to(device)
    actual, expected = origin + vector, origin + vector
    project_l1_(actual, origin, eps, low, high, mask)
    project_l1_eager_(expected, origin, eps, low, high, mask)
    for result in (actual, expected):
        assert ((result.double() - origin.double()).abs().sum(1) <= eps).all()
        assert ((low <= result) & (result <= high)).all()
        assert mask is None or torch.equal(result[~mask], origin[~mask])
    error = (actual - expected).abs().amax(1)
    assert (error <= batch.tolerance / 10 * (1 + vector.abs().amax(1))).all()


def test_projection_solves_a_known_case(device):
    origin = torch.tensor([[0.5, 0.9, 0.5, 0.5]], device=device)
    x = origin + torch.tensor([0.5, 2.0, -0.4, 0.1], device=device)
    project_l1_(x, origin, origin.new_tensor([0.6]).double(), *create_unit_box(4, device), None)
    torch.testing.assert_close(x, origin.new_tensor([[0.8, 1.0, 0.3, 0.5]]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_projection_has_exact_zeros(device, dtype):
    x = torch.rand(200, 50, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    box = (bound.to(dtype) for bound in create_unit_box(50, device))
    project_l1_(x, torch.zeros_like(x), x.new_ones(200).double(), *box, None)
    assert x[x > 0].min() > 1e-6


def test_projection_keeps_a_feasible_point_unchanged(device):
    origin, x = torch.rand(2, 2, 100, generator=torch.Generator().manual_seed(0)).to(device)
    expected = x.clone()
    project_l1_(x, origin, x.new_full((2,), 100).double(), *create_unit_box(100, device), None)
    assert torch.equal(x, expected)


@pytest.mark.parametrize("project_", [project_l1_, project_l1_eager_])
def test_projection_handles_extreme_values(device, project_):
    origin = torch.tensor([[0.5] * 4, [0.5] * 4, [1.125, 0.5, 0.5, 0.5]], device=device)
    x = origin.new_tensor([[1e6] * 4, [math.nan, 0.5, 0.5, 1.0], [1.125, 1.0, 0.5, 0.5]])
    project_(x, origin, x.new_full((3,), 0.25).double(), *create_unit_box(4, device), None)
    expected = [[0.5625] * 4, [0.5, 0.5, 0.5, 0.75], [1.0, 0.625, 0.5, 0.5]]
    torch.testing.assert_close(x, x.new_tensor(expected))


@settings(max_examples=100)
@given(batch=draw_batches(), top_k=st.sampled_from([None, 0.0, 2.0, 6.5, 600.0]))
def test_step_equals_the_sorted_solution(device, batch, top_k):
    origin, grad, step_size, low, high, mask = batch.to(device)
    top_k = None if top_k is None else torch.full_like(step_size, top_k)
    actual, expected = origin.clone(), origin.clone()
    step_l1_(actual, grad, step_size, top_k, low, high, mask)
    step_l1_eager_(expected, grad, step_size, top_k, low, high, mask)
    assert ((actual - expected).abs().amax(1) <= batch.tolerance * (1 + step_size)).all()


def test_top_k_step_moves_the_largest_gradients_equally(device):
    x = torch.zeros(1, 5, device=device)
    grad = x.new_tensor([[1, -5, math.nan, 3, -2]])
    infinity = x.new_full((5,), math.inf)
    step_size, top_k = x.new_tensor([[6], [3]]).double()
    step_l1_(x, grad, step_size, top_k, -infinity, infinity, None)
    assert x.tolist() == [[0, -2, 0, 2, -2]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_public_step_fills_the_steepest_elements_within_the_budget(device, dtype):
    x = torch.tensor([[0.75, 0.5], [0.5, 1.0]], dtype=dtype, device=device).T[None]
    grad = x.new_tensor([[[3, -2], [1, 9]]])
    actual = ops.step(x, grad, eps=0.6, norm="l1")
    assert actual.dtype == dtype and actual.stride()[1:] == x.stride()[1:]
    assert (actual.double() - x.double()).abs().sum() <= 0.6
    torch.testing.assert_close(actual, x.new_tensor([[[1, 0.15], [0.5, 1]]]), atol=5e-3, rtol=0)


@pytest.mark.parametrize("norm", ORDERS)
@settings(max_examples=80)
@given(batch=draw_batches())
def test_move_is_as_short_as_the_sorted_solution(device, norm, batch):
    x, normal, offset, low, high, mask = batch.to(device)
    offset = offset * offset.new_tensor([1, -1, 1])
    actual, expected = torch.empty_like(x), torch.empty_like(x)
    move_to_hyperplane(x, normal, offset, low, high, mask, NORMS[norm], actual)
    move_to_hyperplane_eager(x, normal, offset, low, high, mask, NORMS[norm], expected)
    assert ((low - 1e-6 <= x + actual) & (x + actual <= high + 1e-6)).all()
    assert mask is None or not actual[~mask].any()
    gains = [(move.double() * normal).sum(1) for move in (actual, expected)]
    lengths = [move.double().norm(ORDERS[norm], dim=1) for move in (actual, expected)]
    torch.testing.assert_close(*gains, rtol=batch.tolerance, atol=0)
    torch.testing.assert_close(*lengths, rtol=10 * batch.tolerance, atol=0)


@pytest.mark.parametrize(
    ("norm", "expected"),
    [("linf", [0.1, -0.2, 0.2]), ("l2", [0.1, -0.24, 0.12]), ("l1", [0.1, -0.3, 0.0])],
)
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_move_solves_a_known_case_at_any_scale(device, norm, expected, scale):
    x = torch.tensor([[0.9, 0.5, 0.5]], device=device)
    normal, offset = x.new_tensor([[4, -2, 1]]) * scale, x.new_tensor([scale]).double()
    move = torch.empty_like(x)
    move_to_hyperplane(x, normal, offset, *create_unit_box(3, device), None, NORMS[norm], move)
    torch.testing.assert_close(move, x.new_tensor([expected]))


@pytest.mark.parametrize("row_count", [0, 2])
def test_operators_pass_opcheck(device, row_count):
    x, other = torch.rand(2, row_count, 3, 4, device=device)
    amount, box, mask = x.new_ones(row_count).double(), create_unit_box(12, device), other > 0.2
    torch.library.opcheck(kernels.project_l1_, (x, other.clone(), amount, *box, mask))
    torch.library.opcheck(kernels.step_l1_, (x, other.clone(), amount, amount * 3, *box, mask))
    arguments = (x, other.clone(), amount, *box, mask, NORMS["l1"], torch.zeros_like(x))
    torch.library.opcheck(kernels.move_to_hyperplane, arguments)


def test_operators_reject_mismatched_tensors(device):
    x = torch.rand(2, 4, device=device)
    eps = x.new_ones(2).double()
    with pytest.raises(RuntimeError, match="x must be a contiguous"):
        project_l1_(x, x, eps, *create_unit_box(3, device), None)
    with pytest.raises(RuntimeError, match="step_size must be a contiguous"):
        step_l1_(x, x, eps.float(), None, *create_unit_box(4, device), None)
