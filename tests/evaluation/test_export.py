"""`to_dict` and `to_latex`."""

import json

import pytest
import torch
from torch import nn

from tests.evaluation.test_evaluate import create_problem
from thundernna_ext import Evaluation, evaluate, evaluate_union
from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation.latex import format_latex_budget


def export_json(evaluation):
    summary = evaluation.to_dict()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    return summary


def test_a_dict_has_the_attributes_and_shares_nothing():
    model, images, labels = create_problem(20)
    evaluation = evaluate(model, [(images, labels)], budgets=[0.03, 0.01], steps=5, bounds=None)
    summary = export_json(evaluation)
    for point, eps in zip(summary["budgets"], (0.01, 0.03), strict=True):
        assert (point["eps"], point["robust"]) == (eps, evaluation.robust[eps])
        assert tuple(point["interval"]) == evaluation.interval[eps]
        assert point["class_accuracy"]["2"] == evaluation.class_accuracy[eps][2]
    assert summary["audit"]["rounds"][0]["sample_count"] == evaluation.audit.sample_count > 0
    assert [check["passed"] for check in summary["checks"]] == [c.passed for c in evaluation.checks]
    summary["settings"].clear()
    assert evaluation.settings["method"] == "cascade"


def test_an_unlimited_budget():
    model, images, labels = create_problem(4)
    evaluation = evaluate(model, [(images, labels)], budgets=None)
    assert export_json(evaluation)["budgets"][0]["eps"] is None
    assert r"$\varepsilon = \infty$ & 0.0\%" in evaluation.to_latex()


def test_the_latex_table():
    settings = {"norm": "linf"}
    counts = {8 / 255: 50}, {8 / 255: 30}, {8 / 255: 0}
    assert Evaluation(100, 80, *counts, {}, {}, (), settings).to_latex().splitlines() == [
        r"\begin{tabular}{lrrr}",
        r"\toprule",
        r"Threat & Accuracy & 95\% interval & Samples \\",
        r"\midrule",
        r"Clean & 80.0\% & 71.1--86.7\% & 80/100 \\",
        r"$\ell_{\infty}$, $\varepsilon = 8/255$ & 50.0\% & 40.4--59.6\% & 50/100 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize("norm", THREAT_MODELS)
def test_every_norm_has_a_name_that_latex_accepts(norm):
    name = format_latex_budget(norm, 2)
    assert name.isascii() and not set("".join(name.split("$")[::2])) & set("_&%#")


def test_a_union_ends_in_its_worst_case():
    model, images, labels = create_problem(20)
    union = evaluate_union(model, [(images, labels)], {"l2": 0.1, "linf": [0.01, 0.05]}, steps=5)
    summary, lines = export_json(union), union.to_latex().splitlines()
    assert (summary["robust"], tuple(summary["interval"])) == (union.robust, union.interval)
    assert summary["evaluations"]["l2"] == union.evaluations["l2"].to_dict()
    own_rows = [each.to_latex().splitlines()[5:-2] for each in union.evaluations.values()]
    assert lines[5:-3] == [*own_rows[0], *own_rows[1], r"\midrule"]
    assert lines[-3].startswith(rf"Worst case & {100 * union.accuracy:.1f}\% &")


def test_segmentation_exports_pixel_metrics():
    torch.manual_seed(0)
    model, images = nn.Conv2d(3, 4, 1).eval(), torch.rand(4, 3, 4, 4)
    loader = [(images, model(images).argmax(1))]
    evaluation = evaluate(model, loader, budgets=[0.05], task="segmentation", steps=5)
    (point,) = export_json(evaluation)["budgets"]
    assert (point["accuracy"], point["miou"]) == (evaluation.accuracy[0.05], evaluation.miou[0.05])
    assert r"Threat & Pixel accuracy & mIoU \\" in evaluation.to_latex()
