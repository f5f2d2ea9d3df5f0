"""The L0 operators against their eager equivalents, and the projection against enumeration."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.test_loop_operators import DTYPES, SEEDS, assert_same_mutation, copy_arguments
from thundernna_ext.ops import l0

SHAPES = st.sampled_from([(1, 1), (1, 9), (3, 5), (1, 700), (3, 1024)])


def create_arguments(name, shape, dtype, has_option=True):
    """With values in quarters, so that many gains are equal."""
    count, size = 7, math.prod(shape)
    origin = torch.randint(5, (count, size)).to(dtype) / 4
    x = origin + torch.randint(-6, 7, origin.shape) / 4
    low, high = torch.zeros(size, dtype=dtype), torch.ones(size, dtype=dtype)
    eps = torch.tensor([0, 1, 2, 3.5, shape[1] // 2, shape[1], math.inf], dtype=torch.float64)
    common, keys = [origin, eps, low, high, shape[0]], torch.randint(-(2**62), 2**62, (count,))
    is_moving, is_accepted = torch.rand(2, count) < 0.7
    if name == "project":
        x[:, 0], x[3, -1] = math.nan, math.inf
        return [x, *common]
    if name == "ascend":
        average, grad = torch.randn(2, count, size, dtype=dtype)
        grad[1], grad[2, 0] = 0, math.nan
        return [x, average, grad, is_moving, keys if has_option else None, *common]
    accepted = origin + torch.randn_like(origin)
    for point in (x, accepted):
        l0.project_l0_eagerly_(point, *common)
    mask = torch.rand(count, size) < 0.8 if has_option else None
    return [x, accepted, is_accepted, is_moving, keys, torch.rand(count).double(), mask, *common]


@pytest.mark.parametrize("name", ["project", "ascend", "search"])
@settings(max_examples=20)
@given(shape=SHAPES, dtype=DTYPES, has_option=st.booleans(), seed=SEEDS)
def test_the_eager_equivalent_agrees(device, name, shape, dtype, has_option, seed):
    torch.manual_seed(seed)
    operators = getattr(l0, f"{name}_l0_"), getattr(l0, f"{name}_l0_eagerly_")
    assert_same_mutation(*operators, create_arguments(name, shape, dtype, has_option), device)


@settings(max_examples=20)
@given(st.sampled_from([1, 3]), st.integers(0, 5), SEEDS)
def test_the_projection_is_the_nearest_feasible_point(device, channel_count, eps, seed):
    torch.manual_seed(seed)
    origin = torch.rand(1, channel_count, 5, dtype=torch.float64)
    target = origin + torch.randn_like(origin)
    errors = []
    for positions in itertools.combinations(range(5), eps):
        is_moved = torch.isin(torch.arange(5), torch.tensor(positions))
        errors.append((target.clamp(0, 1).where(is_moved, origin) - target).norm())
    bounds = origin.new_zeros(origin.numel()), origin.new_ones(origin.numel())
    x, *arguments = copy_arguments([target, origin, origin.new_full([1], eps), *bounds], device)
    l0.project_l0_(x, *arguments, channel_count)
    assert (x.cpu() != origin).any(1).sum() <= eps
    torch.testing.assert_close((x.cpu() - target).norm(), min(errors))


@pytest.mark.parametrize("name", ["project", "ascend", "search"])
def test_opcheck(device, name):
    torch.manual_seed(0)
    arguments = create_arguments(name, (3, 5), torch.float32)
    arguments = [v.nan_to_num(0, 9) if isinstance(v, torch.Tensor) else v for v in arguments]
    report = torch.library.opcheck(getattr(l0, f"{name}_l0_"), copy_arguments(arguments, device))
    assert set(report.values()) == {"SUCCESS"}
