"""The first-use comparison of a GPU's kernels, and the eager kernels behind it."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from thundernna_ext.methods import decision
from thundernna_ext.runtime import call, kernel_check

COMPARE_WITH_EAGER_KERNELS = """
import torch
from thundernna_ext._native import loader
from thundernna_ext.runtime import call, kernel_check

torch.manual_seed(0)
images = torch.rand(4, 3, 10, 10)
cases = [(norm, method) for norm in ("linf", "l2", "l1") for method in ("apgd", "square", "fab")]
cases += [("linf", "decision"), ("l2", "decision")]
cases += [(norm, method) for norm in ("l0", "l0_pixel", "patch") for method in ("apgd", "square")]

def run_all():
    model = kernel_check._run_toy_model
    results = [call._run_smoke_test(norm, model, images, method) for norm, method in cases]
    return torch.stack(results)

expected = run_all()
calls, score = [], loader._eager_kernels["score"]
loader._eager_kernels["score"] = lambda *arguments: calls.append(1) or score(*arguments)
loader.use_eager_kernels("cpu")
actual = run_all()
assert calls
assert ((actual - expected).abs() < 1e-4).flatten(1).float().mean(1).min() > 0.98
assert (expected != images).flatten(1).any(1).all()
"""


def test_the_eager_kernels_can_replace_the_compiled_ones():
    done = subprocess.run(
        [sys.executable, "-c", COMPARE_WITH_EAGER_KERNELS], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.filterwarnings("error")
def test_correct_kernels_pass(device, norm, monkeypatch):
    fallbacks = []
    monkeypatch.setattr(kernel_check, "_checked", set())
    monkeypatch.setattr(kernel_check, "use_eager_kernels", fallbacks.append)
    indexed_device = torch.empty(0, device=device).device
    kernel_check.check_kernels(
        indexed_device,
        norm,
        ("apgd", "square", "fab", "decision"),
        partial(call._run_smoke_test, norm),
    )
    assert not fallbacks and len(kernel_check._checked) == (3 if norm == "l1" else 4)


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_check_depends_on_what_the_search_on_labels_learns(norm, monkeypatch):
    images, adapt_search_ = (
        torch.rand(4, 3, 10, 10, generator=torch.Generator().manual_seed(0)),
        decision.adapt_search_,
    )
    run = partial(call._run_smoke_test, norm, kernel_check._run_toy_model, images, "decision")
    expected = run()
    monkeypatch.setattr(
        decision, "adapt_search_", lambda mean, *rest: adapt_search_(mean.clone(), *rest)
    )
    assert ((run() - expected).abs() < 1e-4).float().mean() < kernel_check._MIN_AGREEMENT


def test_wrong_kernels_fall_back_once(monkeypatch):
    fallbacks, offsets = [], iter([0, 0.01])
    monkeypatch.setattr(kernel_check, "_checked", set())
    monkeypatch.setattr(kernel_check, "use_eager_kernels", fallbacks.append)
    with pytest.warns(UserWarning, match="only 0% of the elements"):
        for _ in range(2):
            kernel_check.check_kernels(
                torch.device("cpu"), "linf", ["apgd"], lambda _, x, __: x + next(offsets)
            )
    assert fallbacks == ["cpu"]
