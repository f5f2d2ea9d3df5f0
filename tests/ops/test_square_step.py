"""The Square Attack operator against its eager equivalent and its contract."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thundernna_ext.ops.square import (
    create_ring_sums,
    draw_bits,
    eager_square_step_,
    square_step_,
)

MUTATED = ("x", "x_accepted", "accepted_loss", "windows")


def create_arguments(device, shape=(3, 9, 7), power=0, dtype=torch.float32, count=4, **overrides):
    """Arguments in the operator's order, for a search that starts at the origin."""
    generator = torch.Generator().manual_seed(0)
    origin = (torch.rand(count, *shape, generator=generator, dtype=dtype) * 1.2 - 0.1).clamp(0, 1)
    arguments = {
        "x": origin.clone(),
        "x_accepted": origin.clone(),
        "accepted_loss": torch.full((count,), -math.inf, dtype=torch.float64),
        "windows": torch.zeros(count, 4, dtype=torch.int32),
        "loss": torch.zeros(count, dtype=dtype),
        "origin": origin,
        "eps": torch.full((count,), 0.1, dtype=torch.float64),
        "low": torch.zeros(math.prod(shape), dtype=dtype),
        "high": torch.ones(math.prod(shape), dtype=dtype),
        "mask": None,
        "active_mask": torch.ones(count, dtype=torch.bool),
        "iteration": torch.arange(count) % 3,
        "random_key": torch.randint(-(2**63), 2**63 - 1, (count,), generator=generator),
        "window_sizes": torch.tensor([[3, 3]], dtype=torch.int32),
        "ring_sums": create_ring_sums(*shape[1:], power, device),
        **dict(zip(("channels", "height", "width"), shape, strict=True)),
        "power": power,
        **overrides,
    }
    return {name: v.to(device) if torch.is_tensor(v) else v for name, v in arguments.items()}


def clone_arguments(arguments):
    return {name: v.clone() if name in MUTATED else v for name, v in arguments.items()}


def test_random_bits_are_splitmix64():
    bits = draw_bits(torch.tensor(0), torch.arange(2)).tolist()
    assert [value % 2**64 for value in bits] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@settings(max_examples=50)
@given(
    shape=st.tuples(st.integers(1, 4), st.sampled_from([1, 2, 7, 24]), st.sampled_from([1, 5, 33])),
    power=st.sampled_from([0, 1, 2]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    eps=st.lists(st.just(0.0) | st.floats(1e-5, 2), min_size=4, max_size=4),
    sizes=st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=5),
    mask_density=st.sampled_from([None, 0.0, 0.05, 0.7]),
)
def test_matches_eager_and_keeps_the_budget(device, shape, power, dtype, eps, sizes, mask_density):
    generator = torch.Generator().manual_seed(1)
    mask = None
    if mask_density is not None:
        mask = torch.rand(4, *shape, generator=generator) < mask_density
    eps, sizes = torch.tensor(eps, dtype=torch.float64), torch.tensor(sizes, dtype=torch.int32)
    arguments = create_arguments(
        device, shape, power, dtype, eps=eps, window_sizes=sizes, mask=mask
    )
    x, origin = arguments["x"], arguments["origin"]
    arguments["high"] = (origin.amax(0).flatten() + 0.01).clamp(max=1)
    for _ in range(5):
        arguments["loss"].copy_(torch.randn(4, generator=generator).log())  # Half are NaN.
        arguments["active_mask"].copy_(torch.rand(4, generator=generator) < 0.8)
        before, expected = clone_arguments(arguments), clone_arguments(arguments)
        square_step_(*arguments.values())
        eager_square_step_(**expected)
        for name in MUTATED:
            tolerance = 1e-6 if power and name == "x" else 0
            torch.testing.assert_close(
                arguments[name], expected[name], rtol=tolerance, atol=tolerance
            )
            is_inactive = ~arguments["active_mask"]
            assert torch.equal(arguments[name][is_inactive], before[name][is_inactive])
        assert mask is None or torch.equal(x.cpu()[~mask], origin.cpu()[~mask])
        if power != 1:
            distance = (x.double() - origin.double()).flatten(1).norm(power or math.inf, dim=1)
            assert (distance <= arguments["eps"]).all()
            assert (x >= 0).all() and (x.flatten(1) <= arguments["high"]).all()
        arguments["iteration"] += 1


@pytest.mark.parametrize("power", [0, 1, 2])
def test_only_a_higher_loss_is_accepted(device, power):
    arguments = create_arguments(device, power=power)
    square_step_(*arguments.values())
    proposal = arguments["x"].clone()
    arguments["loss"].copy_(torch.tensor([1, 0, -1, math.nan]))
    square_step_(*arguments.values())
    assert (proposal != arguments["origin"]).flatten(1).any(1).all()
    assert torch.equal(arguments["x_accepted"][0], proposal[0])
    assert torch.equal(arguments["x_accepted"][1:], arguments["origin"][1:])
    assert arguments["accepted_loss"].tolist() == [1, 0, 0, 0]


def test_linf_windows_are_uniform_and_never_repeat_the_accepted_point(device):
    arguments = create_arguments(device, (1, 4, 5), count=3000)
    for step in range(6):
        arguments["loss"] += 1
        arguments["iteration"] += 1
        square_step_(*arguments.values())
        assert (arguments["x"] != arguments["x_accepted"]).flatten(1).any(1).all()
        if step == 0:
            corners = arguments["windows"][:, 0] * 3 + arguments["windows"][:, 1]
            assert (corners.bincount() - 500).abs().max() < 70 and corners.max() == 5


def test_l2_proposals_use_the_whole_budget(device):
    arguments = create_arguments(device, power=2)
    arguments["low"] -= 1
    arguments["high"] += 1
    for _ in range(20):
        arguments["loss"] += 1
        arguments["iteration"] += 1
        square_step_(*arguments.values())
        distance = (arguments["x"] - arguments["origin"]).flatten(1).norm(dim=1)
        assert (distance > 0.1 * 0.9999).all()


@pytest.mark.parametrize("power", [0, 2])
def test_opcheck(device, power):
    torch.library.opcheck(square_step_, tuple(create_arguments(device, power=power).values()))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"channels": 5}, "1 to 4 channels"),
        ({"height": 8}, "x must be"),
        ({"eps": torch.zeros(4)}, "eps must be"),
        ({"window_sizes": torch.zeros(0, 2, dtype=torch.int32)}, "at least one row"),
        ({"power": 2, "ring_sums": torch.zeros(2, dtype=torch.float64)}, "ring_sums must be"),
    ],
)
def test_invalid_arguments_are_rejected(device, overrides, message):
    with pytest.raises(RuntimeError, match=message):
        square_step_(*create_arguments(device, **overrides).values())
