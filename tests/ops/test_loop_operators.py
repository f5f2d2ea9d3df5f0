"""The loop's operators against their eager equivalents."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thundernna_ext._native import LOSSES, NORMS
from thundernna_ext.ops import decision, progress, random, score, update

DTYPES = st.sampled_from([torch.float32, torch.float64])
SEEDS = st.integers(0, 999)


def copy_arguments(arguments, device):
    return [v.to(device, copy=True) if isinstance(v, torch.Tensor) else v for v in arguments]


def assert_same_mutation(operator, eager, arguments, device, **tolerances):
    actual, expected = copy_arguments(arguments, device), copy_arguments(arguments, "cpu")
    operator(*actual), eager(*expected)
    for left, right in zip(actual, expected, strict=True):
        if isinstance(left, torch.Tensor):
            torch.testing.assert_close(left.cpu(), right, equal_nan=True, **tolerances)
    return expected


def draw_flags(count, size):
    return list(torch.rand(count, size) < 0.6)


def create_score_arguments(class_count, loss, targeted, has_targets, dtype):
    logits, labels = 3 * torch.randn(7, class_count, dtype=dtype), torch.randint(class_count, (7,))
    logits[0, 0], logits[1, -1], labels[2] = math.nan, math.inf, class_count
    targets = (labels + torch.randint(1, class_count, (7,))) % class_count if has_targets else None
    return [logits, labels, targets, LOSSES[loss], targeted, True]


@settings(max_examples=80)
@given(
    st.sampled_from([2, 3, 4, 10, 1000]),
    st.sampled_from(list(LOSSES)),
    st.booleans(),
    st.booleans(),
    DTYPES,
    SEEDS,
)
def test_score(device, class_count, loss, targeted, has_targets, dtype, seed):
    torch.manual_seed(seed)
    arguments = create_score_arguments(class_count, loss, targeted, has_targets, dtype)
    actual = [v.cpu() for v in score.score(*copy_arguments(arguments, device))]
    tolerance = 1e-6 if dtype == torch.float32 else 1e-7
    torch.testing.assert_close(
        actual, list(score.score_eagerly(*arguments)), equal_nan=True, rtol=tolerance, atol=1e-7
    )
    assert actual[1].isnan().tolist() == [True] * 3 + [False] * 4


def test_score_does_not_saturate_or_trip_on_excluded_classes(device):
    logits = torch.tensor([[900.0, 1.0, -math.inf]], device=device)
    for loss in ("ce", "margin", "probability_margin"):
        _, margin, grad = score.score(logits, logits.argmax(1), None, LOSSES[loss], False, True)
        assert margin.item() == -899 and grad.sign().tolist() == [[-1, 1, 0]]


@pytest.mark.parametrize("mask_value", [-math.inf, torch.finfo(torch.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("loss", ["ce", "margin", "dlr"])
def test_score_has_a_usable_gradient_with_ruled_out_classes(device, loss, mask_value):
    """The rows cover every number of remaining classes, every label and every target class."""
    counts, labels, shifts = torch.cartesian_prod(*map(torch.arange, (6, 6, 5))).T.contiguous()
    logits = torch.randn(len(labels), 6, generator=torch.Generator().manual_seed(0))
    logits.masked_fill_(torch.arange(6) > counts[:, None], mask_value)
    for targets, targeted in (None, False), (None, True), ((labels + shifts + 1) % 6, False):
        arguments = [logits, labels, targets, LOSSES[loss], targeted, True]
        actual = [v.cpu() for v in score.score(*copy_arguments(arguments, device))]
        expected = list(score.score_eagerly(*arguments))
        if loss == "ce":  # logsumexp's gradient loses the ties between such large logits.
            actual[2], expected[2] = (
                v[2].masked_fill(logits <= -1e4, 0) for v in (actual, expected)
            )
        torch.testing.assert_close(actual, expected, equal_nan=True)
        assert actual[2].isfinite().all() and not actual[0][labels <= counts].isnan().any()
        assert (actual[2][counts < 2].abs().amax(1) > 0.1).all()


def create_progress_arguments(count, early_stop, ranks_by_loss, has_infeasible=True):
    loss, margin, *bests = torch.randn(6, count, dtype=torch.float64)
    margin[::5] = math.nan
    iteration = torch.randint(4, (count,))
    is_feasible, *flags = draw_flags(7, count)
    scores = [loss, margin, is_feasible if has_infeasible else None]
    return [*scores, iteration, *flags, *bests, 3, 4, early_stop, ranks_by_loss]


@settings(max_examples=20)
@given(st.sampled_from([1, 50, 2500]), st.booleans(), st.booleans(), st.booleans(), SEEDS)
def test_track_progress(device, count, early_stop, ranks_by_loss, has_infeasible, seed):
    torch.manual_seed(seed)
    arguments = create_progress_arguments(count, early_stop, ranks_by_loss, has_infeasible)
    assert_same_mutation(
        progress.track_progress_, progress.track_progress_eagerly_, arguments, device
    )


def create_apgd_arguments(count):
    loss, *losses = torch.randn(5, count, dtype=torch.float64)
    is_moving, *flags = draw_flags(4, count)
    iteration, windows = torch.randint(1, 5, (count,)), torch.tensor([0, 0, 2, 1])
    return [
        loss,
        iteration,
        windows,
        is_moving,
        *losses,
        torch.randint(3, (count,)).double(),
        *flags,
        0.75,
    ]


@settings(max_examples=10)
@given(st.sampled_from([1, 50, 2500]), SEEDS)
def test_schedule_apgd(device, count, seed):
    torch.manual_seed(seed)
    assert_same_mutation(
        progress.schedule_apgd_,
        progress.schedule_apgd_eagerly_,
        create_apgd_arguments(count),
        device,
    )


def create_search_scalars(count):
    amplitude, best_distance, factor, best_amplitude, gain = torch.rand(5, count).double()
    age, streak = torch.randint(3, (count,)) * 7.0, torch.randint(-11, 9, (count,)).double()
    limits = amplitude / 9, amplitude * (1 + torch.rand(count) / 3)
    scalars = amplitude, *limits, best_distance, factor, best_amplitude, age.double(), streak, gain
    return torch.stack(decision.SearchScalars(*scalars), 1)


def create_search_arguments(size, is_saturated, dtype, count=60):
    directions, scalars = torch.randn(3, count, size, dtype=dtype), create_search_scalars(count)
    iteration = torch.tensor([1, 2, 149, 150, 449, 450, 1050, 1999])[torch.randint(8, (count,))]
    counters = [torch.rand(count).double(), iteration, torch.randint(-(2**62), 2**62, (count,))]
    sequences = torch.randn(3, decision.OFFSET_COUNT + size, dtype=dtype)
    return [*directions, scalars, *draw_flags(3, count), *counters, sequences, 2000, is_saturated]


@settings(max_examples=15)
@given(st.sampled_from([2, 37, 3072]), st.booleans(), DTYPES, SEEDS)
def test_adapt_search(device, size, is_saturated, dtype, seed):
    torch.manual_seed(seed)
    arguments = create_search_arguments(size, is_saturated, dtype)
    operators = decision.adapt_search_, decision.adapt_search_eagerly_
    tolerance = 1e-4 if dtype == torch.float32 else 1e-11
    assert_same_mutation(*operators, arguments, device, rtol=tolerance, atol=tolerance)


def create_query_arguments(size, has_mask, dither, is_saturated, dtype):
    x, origin, delta = *torch.rand(2, 6, size, dtype=dtype), torch.randn(6, size, dtype=dtype)
    tensors = [
        x,
        torch.rand(6).double(),
        delta,
        origin,
        create_search_scalars(6),
        *draw_flags(1, 6),
    ]
    mask = torch.rand(6, size) < 0.7 if has_mask else None
    return [*tensors, origin.amin(0), origin.amax(0), mask, dither, is_saturated]


@settings(max_examples=20)
@given(st.sampled_from([1, 37, 3072]), st.booleans(), st.booleans(), st.booleans(), DTYPES, SEEDS)
def test_write_query(device, size, has_mask, is_dithered, is_saturated, dtype, seed):
    torch.manual_seed(seed)
    arguments = create_query_arguments(size, has_mask, is_dithered / 255, is_saturated, dtype)
    assert_same_mutation(decision.write_query_, decision.write_query_eagerly_, arguments, device)


def create_update_arguments(size, norm, has_momentum, is_reciprocal, dtype):
    origin = torch.rand(6, size, dtype=dtype)
    x, x_best, x_previous, x_peak = (origin + 0.02 * torch.randn(4, 6, size, dtype=dtype)).clamp(
        0, 1
    )
    grad, grad_peak = torch.randn(2, 6, size, dtype=dtype) * 10 ** (4 * torch.rand(6, size) - 2)
    grad[0], grad[1, 0] = 0, math.nan
    low, high = origin.amin(0), origin.amax(0)
    eps, step_size = 0.1 * torch.rand(2, 6, dtype=torch.float64)
    log_odds = torch.randn(6, dtype=torch.float64) if is_reciprocal else None
    momentum = [x_previous, x_peak, grad_peak, *draw_flags(2, 6)] if has_momentum else [None] * 5
    schedule = [step_size, torch.rand(3, dtype=torch.float64), log_odds, torch.randint(1, 4, (6,))]
    if has_momentum:
        momentum[-1] &= schedule[-1] > 1
    flags = [*draw_flags(2, 6), *torch.zeros(2, 6, dtype=torch.bool)]
    return [x, x_best, grad, origin, low, high, eps, *schedule, *flags, *momentum, NORMS[norm]]


@settings(max_examples=60)
@given(
    st.sampled_from([1, 7, 64, 9000]),
    st.sampled_from(["linf", "l2"]),
    st.booleans(),
    st.booleans(),
    DTYPES,
    SEEDS,
)
def test_update(device, size, norm, has_momentum, is_reciprocal, dtype, seed):
    torch.manual_seed(seed)
    arguments = create_update_arguments(size, norm, has_momentum, is_reciprocal, dtype)
    is_exact = norm == "linf" and not (is_reciprocal and dtype == torch.float64)
    tolerances = {"rtol": 0, "atol": 0 if is_exact else 2e-6}
    assert_same_mutation(update.update_, update.update_eagerly_, arguments, device, **tolerances)
    actual = copy_arguments(arguments, device)
    update.update_(*actual)
    delta, is_moving = (actual[0].cpu().double() - arguments[3].double()), arguments[12]
    assert (delta.norm(math.inf if norm == "linf" else 2, dim=1) <= arguments[6])[is_moving].all()


@settings(max_examples=10)
@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=4), st.sampled_from([1, 5000])
)
def test_random_uniform(device, keys, size):
    keys = torch.tensor(keys)
    assert torch.equal(
        random.random_uniform(keys.to(device), size).cpu(),
        random.random_uniform_eagerly(keys, size),
    )


@pytest.mark.parametrize(
    ("operator", "create_arguments"),
    [
        (score.score, lambda: [torch.randn(3, 5), torch.arange(3), None, 0, False, True]),
        (progress.track_progress_, lambda: create_progress_arguments(4, True, False)),
        (progress.schedule_apgd_, lambda: create_apgd_arguments(4)),
        (update.update_, lambda: create_update_arguments(5, "linf", True, False, torch.float32)),
        (random.random_uniform, lambda: [torch.arange(3), 4]),
        (decision.adapt_search_, lambda: create_search_arguments(5, False, torch.float32, 4)),
        (decision.write_query_, lambda: create_query_arguments(5, True, 0.0, True, torch.float32)),
    ],
    ids=lambda value: getattr(value, "__name__", "").removesuffix(".default").strip("<>"),
)
def test_opcheck(device, operator, create_arguments):
    torch.manual_seed(0)
    arguments = [v.nan_to_num() if isinstance(v, torch.Tensor) else v for v in create_arguments()]
    report = torch.library.opcheck(operator, copy_arguments(arguments, device))
    assert set(report.values()) == {"SUCCESS"}
