"""The images, budgets and labels that users bring.

Validation and conversion happen outside the methods, so their tests rotate through the methods
instead of taking the full product.
"""

import math
from itertools import cycle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import assets, toys
from tests.ops.test_step import DTYPES, LAYOUTS
from tests.toys import (
    GRADIENT_METHODS,
    compute_accuracy,
    compute_distance,
    create_short_options,
    each_method,
)
from thundernna_ext import Attack, attack

METHODS = [*GRADIENT_METHODS, "square", "transfer"]


def rotate_methods(names, cases, methods=GRADIENT_METHODS):
    """Parametrizes a test so that every case and every method occurs at least once."""
    rows = zip(range(max(len(cases), len(methods))), cycle(methods), cycle(cases))
    return pytest.mark.parametrize(("method", *names), [(m, *case) for _, m, case in rows], ids=str)


@rotate_methods(
    ["dtype", "casts_model"], [(dtype, flag) for dtype in DTYPES for flag in (False, True)]
)
def test_float_dtypes(case, method, dtype, casts_model):
    model, images, labels = case
    model, images = model.to(dtype) if casts_model else model, images.to(dtype)
    result = Attack(model, **create_short_options(method, eps=8 / 255)).run(images, labels)
    assert result.adversarial.dtype == dtype and result.success.all()
    assert compute_distance(result.adversarial, images).max() <= 8 / 255


@pytest.mark.parametrize("method", METHODS)
def test_budget_below_the_dtype_spacing(case, method):
    model, images, labels = case
    for stored in (images.bfloat16(), images.half(), (images * 255).byte()):
        with pytest.raises(ValueError, match=r"eps=0.0004.*\.float\(\)"):
            attack(model, stored, labels, **create_short_options(method, eps=0.0004))


@each_method
@pytest.mark.parametrize(("norm", "eps"), [("linf", 4.9 / 255), ("l2", 0.4), ("l2", 0.03)])
def test_uint8(case, method, norm, eps):
    model, images, labels = case
    stored = (images * 255).round().byte()
    result = Attack(model, **create_short_options(method, eps=eps, norm=norm)).run(stored, labels)
    levels = compute_distance(result.adversarial, stored, norm)
    assert result.adversarial.dtype == torch.uint8 and (levels <= eps * 255).all()
    assert (levels >= 0.8 * eps * 255).all() or method.startswith(("apgd", "pgd"))
    assert torch.equal(result.predictions, model(result.adversarial / 255).argmax(1))
    floating = Attack(model, **create_short_options(method, eps=eps * 0.8, norm=norm)).run(
        images, labels
    )
    assert result.success.sum() >= floating.success.sum() - 1


@rotate_methods(["layout"], [(name,) for name in LAYOUTS], METHODS)
def test_layouts(case, method, layout):
    model, images, labels = case
    images = LAYOUTS[layout](images.clone().requires_grad_())
    adversarial = attack(model, images, labels, **create_short_options(method, eps=0.004))
    contiguous = images.detach().contiguous()
    assert torch.equal(
        adversarial, attack(model, contiguous, labels, **create_short_options(method, eps=0.004))
    )
    assert (
        adversarial.stride() == torch.empty_like(images).stride() and not adversarial.requires_grad
    )


@each_method
@pytest.mark.parametrize("early_stop", [False, True])
def test_batch_sizes(case, method, early_stop):
    model, images, labels = case
    run = Attack(
        model, **create_short_options(method, eps=0.05, early_stop=early_stop, batch_size=3)
    ).run
    for count in (0, 1, 7):
        result = run(images[:count], labels[:count])
        assert result.adversarial.shape == images[:count].shape
        assert result.success.tolist() == [True] * count
    assert run(images, (labels + 1) % 10).success.all()


@rotate_methods(["shape"], [((4, 30),), ((4, 2, 15),), ((4, 1, 2, 3, 5),)])
def test_any_rank(device, method, shape):
    model = toys.create_linear_model(30).to(device)
    images, labels = toys.create_batch(model, shape, device)
    for norm, eps in [("linf", 0.3), ("l2", 1.5)]:
        adversarial = attack(
            model, images, labels, **create_short_options(method, eps=eps, norm=norm)
        )
        assert adversarial.shape == shape and compute_accuracy(model, adversarial, labels) == 0


@rotate_methods(
    ["dtype", "norm", "eps"],
    [
        (dtype, *budget)
        for dtype in (torch.float32, torch.float16)
        for budget in [("linf", 0.01), ("l2", 0.2)]
    ],
)
def test_normalized_images(case, method, dtype, norm, eps):
    inner, pixels, labels = case
    mean, std = (pixels.new_tensor(v).view(3, 1, 1) for v in (assets.MEAN, assets.STD))
    model, images = (
        toys.WrappedModel(inner, lambda x: x * std + mean),
        ((pixels - mean) / std).to(dtype),
    )
    options = create_short_options(method, eps=eps, norm=norm)
    with pytest.raises(ValueError, match=r"-2.11\d+ to 2.6\d*.*normalized=True"):
        attack(model, images, labels, **options)
    options |= assets.IMAGENET
    result = Attack(model, normalized=True, **options).run(images, labels)
    assert (
        compute_distance(result.adversarial * std.double(), images * std.double(), norm) <= eps
    ).all()
    restored, clean = result.adversarial * std + mean, images * std + mean
    assert (restored >= clean.clamp(max=0)).all() and (restored <= clean.clamp(min=1)).all()
    assert torch.equal(result.predictions, model(result.adversarial.float()).argmax(1))
    assert result.success.sum() >= Attack(model, **options).run(pixels, labels).success.sum() - 1


@rotate_methods(["value"], [(math.nan,), (math.inf,), (-math.inf,)], METHODS)
def test_non_finite_images(case, method, value):
    case[1][5, 1, 2, 3] = value
    with pytest.raises(ValueError, match="Sample 5"):
        attack(*case, **create_short_options(method, eps=0.01, bounds=None))


@pytest.mark.parametrize("method", METHODS)
def test_zero_budget(case, method):
    model, images, labels = case
    result = Attack(model, **create_short_options(method, eps=0)).run(images, labels)
    assert torch.equal(result.adversarial, images) and not result.success.any()
    assert result.adversarial.data_ptr() != images.data_ptr()


@rotate_methods(
    ["eps", "message"], [(-0.1, "eps=-0.1"), (math.nan, "eps=nan"), (8, "8/255")], METHODS
)
def test_invalid_budget(case, method, eps, message):
    for form in (eps, torch.full((8,), eps, device=case[1].device)):
        with pytest.raises(ValueError, match=message):
            attack(*case, **create_short_options(method, eps=form))


@pytest.mark.parametrize("method", ["thundernna", "apgd_targeted", "square"])
def test_label_forms(case, method):
    model, images, labels = case
    options = create_short_options(method, eps=0.004)
    expected, one_hot = attack(*case, **options), functional.one_hot(labels, 10)
    forms = [labels.int(), labels.byte(), labels.float(), labels.cpu(), labels[:, None], None]
    forms += [labels.tolist(), list(labels), np.array(labels.tolist()[::-1])[::-1]]
    for form in [*forms, one_hot, one_hot.float()]:
        assert torch.equal(attack(model, images, form, **options), expected)


@rotate_methods(
    ["labels", "message"],
    [
        ([0] * 7 + [-1], "hold -1 "),
        ([0] * 7 + [-100], "hold -100 "),
        ([0] * 7 + [10], "hold 10 .*0 to 9"),
        ([0] * 7, r"\(7,\): pass 8"),
        ([0.5] * 8, "hold 0.5"),
        (["cat"] * 8, "class numbers"),
        (torch.eye(8), "8 columns"),
        (torch.full((8, 10), 0.1), "not one-hot"),
    ],
    METHODS,
)
def test_invalid_labels(case, method, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attack(*case[:2], labels, **create_short_options(method, eps=0.01, batch_size=2))


@each_method
def test_images_on_another_device_than_the_model(case, method):
    model, images, labels = case
    result = Attack(model, **create_short_options(method, eps=0.05)).run(images.cpu(), labels)
    assert result.adversarial.is_cpu and result.success.is_cpu and result.success.all()


@each_method
def test_recurrent_model_on_signals(device, method):
    torch.manual_seed(0)
    recurrent = nn.LSTM(4, 6, batch_first=True)
    model = toys.WrappedModel(recurrent, after=lambda out: out[0][:, -1] * 50).eval().to(device)
    signals, labels = toys.create_batch(model, (5, 7, 4), device)
    adversarial = attack(model, signals, labels, **create_short_options(method, eps=0.5))
    assert compute_accuracy(model, adversarial, labels) < 1 and torch.backends.cudnn.enabled
