"""A norm and a task in plain torch, each added by one class and one table entry."""

import pytest
import torch
from torch import nn

from thundernna_ext import Attack, adversarial_loss, attack, evaluate, find_min_perturbation
from thundernna_ext.core.objectives import OBJECTIVES, Objective
from thundernna_ext.core.threat_models import THREAT_MODELS, ThreatModel
from thundernna_ext.evaluation import Verdict
from thundernna_ext.ops.random import random_uniform
from thundernna_ext.runtime import kernel_check

SAMPLE_COUNT, FEATURE_COUNT, BUDGETS = 48, 12, [0.01, 0.03, 0.06]
TOLERANCE = 0.4


def compute_pair_norms(values):
    return values.reshape(len(values), -1, 2).norm(dim=2, keepdim=True)


class PairThreatModel(ThreatModel):
    """The largest Euclidean length of a pair of adjacent features. Its dual norm is their sum."""

    @staticmethod
    def compute_distance(delta):
        return compute_pair_norms(delta).amax((1, 2))

    def sample_direction(self, origin, mask, random_key):
        direction = random_uniform(random_key, self.low.numel()).view_as(origin).to(origin) / 2
        return direction if mask is None else direction * mask

    def project_(self, x, origin, eps):
        delta = (x - origin).view(len(x), -1, 2)
        radius = eps.view(-1, 1, 1) * (1 - 1e-4)  # The margin covers float32 rounding.
        factor = (radius / compute_pair_norms(delta).clamp_min(1e-30)).clamp_max(1)
        return self.clamp_(x.copy_(origin + (delta * factor).view_as(x)))

    def apply_step_(self, x, grad, origin, eps, step_size):
        direction = (grad.view(len(x), -1, 2) / compute_pair_norms(grad)).nan_to_num()
        x += (direction * step_size.view(-1, 1, 1)).view_as(x)
        return self.project_(x, origin, eps)


class UnderestimateObjective(Objective):
    """Regression in which the sum of the outputs may be at most `TOLERANCE` under the label."""

    output_kind = "features"
    loss_names = ("deficit",)
    default_loss = "deficit"

    @staticmethod
    def compute_training_loss(output, labels):
        return (labels - output.sum(1)).square().mean()

    def prepare_labels(self, name, labels, sample_count):
        return torch.as_tensor(labels)

    def predict(self, output):
        return output.sum(1)

    def compute_loss(self, output, labels):
        return labels - self.predict(output)

    def compute_margin(self, output, labels):
        return self.compute_loss(output, labels) - TOLERANCE


@pytest.fixture(autouse=True)
def register_extensions(monkeypatch):
    monkeypatch.setitem(THREAT_MODELS, "pairs", PairThreatModel)
    monkeypatch.setitem(OBJECTIVES, "underestimate", UnderestimateObjective)


def create_problem(task, norm, device="cpu"):
    """A linear model, inputs far from the bounds, labels, and each sample's exact distance."""
    generator = torch.Generator().manual_seed(0)
    model = nn.Linear(FEATURE_COUNT, 2, bias=False).requires_grad_(False)
    weight = model.weight.copy_(torch.randn(2, FEATURE_COUNT, generator=generator))
    weight -= weight.mean(1, keepdim=True)
    inputs = 0.25 + torch.rand(SAMPLE_COUNT, FEATURE_COUNT, generator=generator) / 2
    output = model(inputs)
    if task == "classification":
        labels, normal = output.argmax(1), weight[0] - weight[1]
        gaps = (output[:, 0] - output[:, 1]).abs()
    else:
        gaps, normal = torch.rand(SAMPLE_COUNT, generator=generator), weight.sum(0)
        labels = output.sum(1) + TOLERANCE - gaps
    dual_norm = compute_pair_norms(normal[None]).sum() if norm == "pairs" else normal.abs().sum()
    return model.to(device), inputs.to(device), labels.to(device), gaps / dual_norm


@pytest.mark.parametrize("method", ["pgd", "apgd", "cascade"])
@pytest.mark.parametrize(
    ("task", "norm"),
    [("classification", "pairs"), ("underestimate", "linf"), ("underestimate", "pairs")],
)
def test_evaluate_gives_the_exact_verdicts(device, task, norm, method):
    model, inputs, labels, distances = create_problem(task, norm, device)
    options = {"task": task, "norm": norm, "method": method, "steps": 40, "keep_samples": True}
    result = evaluate(model, [(inputs, labels)], budgets=BUDGETS, **options)
    is_robust = distances[:, None] > torch.tensor(BUDGETS)
    assert is_robust.any(0).all() and not is_robust.all(0).any()
    expected = torch.where(is_robust, Verdict.ROBUST, Verdict.FOOLED)
    assert torch.equal(result.per_sample.verdicts, expected)
    delta = result.per_sample.adversarial.double() - inputs.cpu().double()
    assert (THREAT_MODELS[norm].compute_distance(delta) <= BUDGETS[-1]).all()


def test_new_norm_keeps_the_mask_and_the_uint8_budget():
    model, inputs, labels, _ = create_problem("classification", "pairs")
    levels, mask = (inputs * 255).byte(), torch.arange(FEATURE_COUNT) < 7
    result = Attack(model, eps=0.06, norm="pairs", method="apgd", mask=mask).run(levels, labels)
    assert result.success.any() and (result.distance <= 0.06).all()
    assert torch.equal(result.adversarial[:, ~mask], levels[:, ~mask])


def test_cascade_reports_the_stage_that_it_leaves_out():
    model, inputs, labels, _ = create_problem("classification", "pairs")
    result = Attack(model, eps=0.01, norm="pairs", method="cascade").run(inputs, labels)
    assert any("'square' was left out" in note for note in result.notes)


@pytest.mark.parametrize("method", ["square", "fab", "autoattack"])
def test_unsupported_method_is_an_error(method):
    model, inputs, labels, _ = create_problem("classification", "pairs")
    with pytest.raises(ValueError, match=f"method='{method}' does not support norm='pairs'"):
        attack(model, inputs, labels, eps=0.01, norm="pairs", method=method)


def test_find_min_perturbation_requires_a_hyperplane_move():
    model, inputs, labels, _ = create_problem("classification", "pairs")
    with pytest.raises(ValueError, match="does not support norm='pairs'"):
        find_min_perturbation(model, inputs, labels, norm="pairs")


def test_kernel_check_skips_unsupported_methods():
    def run_method(model, images, method):
        pytest.fail(f"{method} ran")

    kernel_check.check_kernels(torch.device("cpu"), "pairs", ("square", "fab"), run_method)


def test_adversarial_loss_uses_the_training_loss_of_the_task():
    model, inputs, labels, _ = create_problem("underestimate", "pairs")
    options = {"eps": 0.03, "task": "underestimate", "norm": "pairs", "method": "pgd", "seed": 0}
    output = model(attack(model, inputs, labels, **options))
    expected = UnderestimateObjective.compute_training_loss(output, labels)
    torch.testing.assert_close(adversarial_loss(model, inputs, labels, **options), expected)
