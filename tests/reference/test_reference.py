"""The eager engine against `reference.attack`, which shares none of its arithmetic."""

import ast
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from tests import assets, toys
from tests.toys import create_short_options
from thundernna_ext import attack, reference
from thundernna_ext.reference.attacks import METHODS

EXACT = {"engine": "eager", "precision": "full"}
VARIANTS = {
    "defaults": {},
    "margin": {"loss": "margin", "early_stop": True, "steps": 5},
    # With a larger eps a label falls to third, where DLR is constant and its gradient is noise.
    "dlr": {"loss": "dlr", "steps": 12, "eps": 0.002},
    "probability margin": {"loss": "probability_margin", "eot_samples": 2, "steps": 3},
    "custom loss": {"loss": lambda z, y: functional.cross_entropy(z, y, reduction="none")},
    "targets": {"targets": [1, 2, 3, 4, 5, 6, 7, 8]},
    "restarts": {"restarts": 3, "eps": 0.003, "steps": 2},
    "early stop": {"early_stop": True, "steps": 5},
    "per-sample eps and mask": {"eps": torch.linspace(0, 0.01, 8), "mask": torch.eye(16) == 0},
    "batches": {"batch_size": 3, "step_size": 0.002, "random_start": True, "steps": 3},
    "mean and std": {"mean": [0.1, 0, -0.1], "std": [0.9, 1, 1.1], "bounds": None},
}
# FAB's reference finds its roots by another algorithm, so test_l1_and_fab.py compares in float64.
# The search on labels needs longer runs, which test_decision.py compares.
each_method = pytest.mark.parametrize("method", sorted(METHODS.keys() - {"fab", "decision"}))


@each_method
@pytest.mark.parametrize("variant", VARIANTS)
def test_linf_is_bit_identical(case, method, variant):
    options = {"eps": 0.004, **create_short_options(method, **VARIANTS[variant])}
    if method == "apgd_targeted":  # Nine rounds of what the "apgd" rows check in full.
        options["steps"] = 2
    if method == "square":
        options.pop("step_size", None)
    if method == "apgd_targeted" and (options.get("loss", "dlr") != "dlr" or "targets" in options):
        for function in (attack, reference.attack):
            with pytest.raises(ValueError, match='method="apgd"'):
                function(*case, **options)
        return
    adversarial = attack(*case, **options, **EXACT)
    assert torch.equal(adversarial, reference.attack(*case, **options))
    assert not torch.equal(adversarial, case[1])


@each_method
def test_l2_is_close_and_uint8_is_identical(case, method):
    model, images, labels = case
    options = create_short_options(method, eps=0.1, norm="l2")
    expected = reference.attack(*case, **options)
    torch.testing.assert_close(attack(*case, **options, **EXACT), expected, rtol=0, atol=2e-4)
    stored, options = (images * 255).round().byte(), create_short_options(method, eps=2 / 255)
    adversarial = attack(model, stored, labels, **options, **EXACT)
    assert torch.equal(adversarial, reference.attack(model, stored, labels, **options))


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_storage_formats(case, dtype, normalized):
    model, images, labels = case
    options = create_short_options("pgd", steps=3, normalized=normalized, **assets.IMAGENET)
    if normalized:
        mean, std = (images.new_tensor(v).view(3, 1, 1) for v in (assets.MEAN, assets.STD))
        images = (images - mean) / std
    for norm, eps, tolerance in ("linf", 0.01, 0), ("l2", 0.2, 4e-3):
        arguments = {"norm": norm, "eps": eps, **options}
        actual = attack(model, images.to(dtype), labels, **arguments, **EXACT)
        expected = reference.attack(model, images.to(dtype), labels, **arguments)
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("method", ["square", "transfer"])
@pytest.mark.parametrize("shape", [(120,), (2, 60), (40, 3), (1, 10, 12), (2, 3, 4, 5)], ids=str)
def test_sample_shapes(device, method, shape):
    model = toys.create_linear_model(120).to(device)
    images, labels = toys.create_batch(model, (2, *shape), device)
    for norm, eps, tolerance in ("linf", 0.001, 0), ("l2", 0.01, 1e-6):
        options = create_short_options(method, steps=12, norm=norm, eps=eps)
        actual = attack(model, images, labels, **options, **EXACT)
        expected = reference.attack(model, images, labels, **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_default_labels_seed_and_empty_batch(case):
    model, images, _ = case
    results = []
    for function in (attack, reference.attack):
        torch.manual_seed(3)
        results.append(function(model, images, eps=0.004, method="pgd", **EXACT))
        assert function(model, images[:0], eps=0.004).shape == images[:0].shape
    assert torch.equal(*results)


@pytest.mark.parametrize("options", [{"eps_scale": 2.0}, {"is_adversarial": torch.eq}])
def test_an_unimplemented_option_is_an_error(case, options):
    with pytest.raises(ValueError, match=f"does not implement {next(iter(options))}"):
        reference.attack(*case, eps=0.01, **options)


def test_imports_only_validation_and_the_model_adapter():
    shared = {"AttackOptions", "ModelAdapter", "probe_spec", "BatchArguments", "get_strategy"}
    shared |= {"InputCodec", "OBJECTIVES"}  # The arguments of `validate_inputs`.
    for path in Path(reference.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > 1:
                names = {alias.name for alias in node.names} - shared
                assert all(name.startswith("validate_") for name in names), path.name
