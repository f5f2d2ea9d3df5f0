"""The probe finds randomness, batch dependence, flat operations and detached branches."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from tests import assets, toys
from tests.models.defenses import DETACHED_STEPS, FLAT_STEPS
from tests.models.heads import compute_manual_softmax
from tests.models.interfaces import probe
from tests.toys import WrappedModel
from thundernna_ext import straight_through


def probe_defenses(model):
    return probe(model, torch.rand(2, 3, 16, 16), finds_obstacles=True).spec


def has_flat_operations(spec):
    return any(obstacle.is_flat for obstacle in spec.obstacles)


def create_two_branch_model(step):
    model = toys.create_linear_model(768)
    return lambda x: (model(step(x)) + model(x)) / 2


@pytest.mark.parametrize("name", FLAT_STEPS)
def test_flat_branch_is_detected(name):
    spec = probe_defenses(create_two_branch_model(FLAT_STEPS[name]))
    assert has_flat_operations(spec) and not spec.is_randomized
    assert spec.has_missing_gradient == (name == "floor_divide")  # Its backward pass raises.
    assert "gradient is zero" in spec.describe_defenses()[0]


@pytest.mark.parametrize("name", DETACHED_STEPS)
def test_detached_branch_is_detected(name):
    for model in (
        create_two_branch_model(DETACHED_STEPS[name]),
        WrappedModel(toys.create_linear_model(768), DETACHED_STEPS[name]),
    ):
        spec = probe_defenses(model)
        assert spec.has_missing_gradient and spec.describe_defenses() and not spec.is_randomized


def validate_range(x):
    assert (x >= 0).all() and x.round().max().item() <= 1 and x.detach().numpy().size
    return x


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"before": validate_range},
        {"before": lambda x: x * torch.tensor(2.6).round() + torch.zeros_like(x)},
        {
            "before": lambda x: (
                x + torch.rand(x.shape[1:], generator=torch.Generator().manual_seed(0))
            )
        },
        {"before": straight_through(DETACHED_STEPS["jpeg"])},
        {"before": straight_through(torch.round)},
        {"before": nn.Dropout()},
        {"after": compute_manual_softmax},
        {"after": lambda z: (z, z.argmax(1))},
    ],
)
def test_ordinary_model_has_no_findings(options):
    spec = probe_defenses(WrappedModel(assets.create_small_cnn(), **options))
    assert spec.is_independent and spec.is_differentiable and not spec.describe_defenses()


GENERATORS = {
    "torch": torch.Generator(),
    "numpy": np.random.default_rng(0),
    "python": random.Random(0),
}


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()).item(),
        lambda: np.random.rand(),
        lambda: random.random(),
        lambda: torch.rand((), generator=GENERATORS["torch"]).item(),
        lambda: GENERATORS["numpy"].random(),
        lambda: GENERATORS["python"].random(),
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
    ],
)
def test_randomness_is_detected(draw):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    model = toys.create_linear_model(768)
    spec = probe_defenses(WrappedModel(model, lambda x: x.roll(int(draw() * 16), 3)))
    assert spec.describe_defenses()[0] == "The model is randomized." and spec.is_independent


@pytest.mark.parametrize("generator", [random.Random(1), random, np.random])
def test_randomness_that_often_leaves_the_output_unchanged_is_detected(generator):
    generator.seed(2)
    probability = 0.5 if isinstance(generator, random.Random) else 0.1
    model = WrappedModel(
        toys.create_linear_model(768), lambda x: -x if generator.random() < probability else x
    )
    assert all(probe_defenses(model).is_randomized for _ in range(10))


def test_draw_counts_even_if_it_changes_no_output_of_the_probe():
    model = toys.create_linear_model(768)
    assert probe_defenses(lambda x: model(-x if torch.rand(()) < 1e-9 else x)).is_randomized


@pytest.mark.parametrize(
    "step", [lambda x: x / x.max(), lambda x: x + GENERATORS["numpy"].random()]
)
def test_excluded_class_hides_no_difference(step):
    model, mask = assets.create_small_cnn(), -1e9 * torch.eye(10)[3]
    spec = probe_defenses(lambda x: model(step(x)) + mask)
    assert spec.is_randomized or not spec.is_independent


def test_black_first_image_hides_no_dependence():
    model, x = assets.create_small_cnn(), torch.rand(5, 3, 16, 16)
    x[0] = 0
    assert not probe(lambda x: model(x / (x.max() + 1e-3)), x).spec.is_independent


def test_stock_model_costs_three_passes_of_one_sample():
    assert probe(assets.create_small_cnn(), torch.rand(8, 3, 16, 16)).session.pass_count == 3


MIXING_STEPS = {
    "batch_norm": nn.BatchNorm2d(3, track_running_stats=False),
    "maximum": lambda x: x / x.max().item(),
    "minimum": lambda x: x - x.min().detach(),
    "mean": lambda x: x - x.mean(0),
    "position": lambda x: x + torch.arange(len(x))[:, None, None, None],
    "size": lambda x: x / len(x),
}


@pytest.mark.parametrize("name", MIXING_STEPS)
def test_dependence_on_the_batch_is_detected(name):
    spec = probe_defenses(WrappedModel(assets.create_small_cnn(), MIXING_STEPS[name]))
    assert not spec.is_independent and not spec.is_randomized


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_dependence_on_the_batch_is_detected_under_noise(generator):
    def add_noise(x):
        return x - x.mean(0) + torch.randn(x.shape, generator=generator)

    spec = probe_defenses(WrappedModel(assets.create_small_cnn(), add_noise))
    assert not spec.is_independent and spec.is_randomized


@pytest.mark.parametrize("layer", [nn.InstanceNorm2d(3), nn.BatchNorm2d(3), nn.GroupNorm(1, 3)])
def test_other_normalization_layers_keep_samples_independent(layer):
    assert probe_defenses(nn.Sequential(layer, assets.create_small_cnn())).is_independent


def test_flat_operation_is_found_in_a_model_with_batch_statistics():
    model = nn.Sequential(
        toys.create_linear_model(768), nn.BatchNorm1d(10, track_running_stats=False)
    )
    assert has_flat_operations(probe_defenses(WrappedModel(model, FLAT_STEPS["round"])))
