"""What a report says to a reader who does not know the field."""

import html
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thundernna_ext.cli.reporting import glossary
from thundernna_ext.cli.reporting.advice import list_next_steps
from thundernna_ext.cli.reporting.finding import create_finding
from thundernna_ext.cli.reporting.ranking import list_weak_classes
from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.evaluation import Verdict
from thundernna_ext.methods import METHODS

from .conftest import ONE_STEP, get_model_spec

CONSTANT = ["--model", get_model_spec("create_constant")]


def split_sections(report):
    """The text under each heading of the second level."""
    parts = re.split(r"<h2.*?>(.*?)</h2>", report.rpartition("<details>")[0])
    texts = (" ".join(html.unescape(re.sub(r"<.*?>", "", part)).split()) for part in parts[2::2])
    return dict(zip(parts[1::2], texts, strict=True))


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", "--eps", "0.5/255", "8/255", "--steps", "3"],
        ["evaluate", "--eps", "0", *ONE_STEP],
        ["evaluate", "--eps", "4/255", *ONE_STEP, *CONSTANT],
        ["evaluate", "--threat", "l1:2", "patch:2", *ONE_STEP],
        ["evaluate", "--norm", "l2"],
        ["attack", "--eps", "8/255", "--method", "cascade", "--steps", "3", "--target", "3"],
        ["compare", "--eps", "0.5/255", "--normalized-eps"],
        ["universal", "--eps", "0.5/255", "--epochs", "1"],
    ],
    ids=lambda words: "-".join(words[:3]),
)
def test_every_report_has_the_outline_and_no_empty_section(run_cli, image_directory, arguments):
    run = run_cli(arguments[0], image_directory, *arguments[1:], eps=None)
    reports = [run.report]
    if arguments[0] in ("evaluate", "attack"):
        reports.append(run_cli("diff", run.out, run.out, out="diff").report)
    for report in reports:
        sections = split_sections(report)
        assert re.search(r'<main>\s*<section class="finding">\s*<p class="headline', report)
        assert all(len(text) > 20 for text in sections.values())
        *_, checks, untested, last = sections
        assert (checks, untested) == ("Checks against gradient masking", "Not tested")
        assert last.startswith("Next step") and "another stage" not in report
        assert ("finer than an 8-bit file" in report) == ("0.5/255" in arguments)
        tested = {each["norm"] for each in run.results.get("budgets", [{"norm": "linf"}])}
        assert set(re.findall(r"--norm (\w+)", sections[untested])) == THREAT_MODELS.keys() - tested


def test_the_glossary_covers_every_method_norm_and_check(run_cli, image_directory):
    stages = ["apgd-t", "fab-t", "surrogate audit apgd", "early-logit square+pgd", "audit decision"]
    phrases = list(map(glossary.explain_attack, [*METHODS, "cascade", "autoattack", *stages]))
    assert not any("another stage" in phrase for phrase in phrases)
    assert glossary.NORM_SUMMARIES.keys() == THREAT_MODELS.keys()
    assert all(
        "3" in glossary.explain_budget(3.0, norm) for norm in THREAT_MODELS.keys() - {"linf"}
    )
    run = run_cli("evaluate", image_directory, "--steps", "3", eps="64/255")
    assert [check["name"] for check in run.results["checks"]] == list(glossary.CHECK_PURPOSES)


@pytest.mark.parametrize(
    ("eps", "norm", "expected"),
    [(0.99 / 255, "linf", True), (1 / 255, "linf", False), (0.003, "l2", True), (1, "l0", False)],
)
def test_budgets_below_one_level_are_flagged(eps, norm, expected):
    assert ("8-bit" in glossary.explain_budget(eps, norm)) == expected


def create_summary(fooled=10, masked=0, passed=True, **changes):
    point = {"norm": "linf", "eps": 2 / 255, "fooled": fooled, "masked": masked, "interval": (0, 0)}
    return {
        "command": "evaluate",
        "samples": 100,
        "correct": 80,
        "budgets": [point],
        "attack": {"method": "cascade", "estimates_robustness": True},
        "checks": [{"passed": passed}, {"passed": None}],
        "settings": {"labels": "table", "max_queries": None},
        "notes": [],
        "skipped": [],
    } | changes


@pytest.mark.parametrize(
    ("changes", "reliability", "first_step"),
    [
        ({}, "passed 1 of 1", "adversarial_loss"),
        ({"fooled": 0}, "passed 1 of 1", "larger budgets"),
        ({"passed": False}, "failed 1 of 1", "--surrogate"),
        ({"masked": 3}, "no verdict: 3", "--surrogate"),
        ({"correct": 0, "fooled": 0}, "near chance", "Check that the labels"),
        ({"attack": {"method": "pgd", "estimates_robustness": False}}, "(pgd)", "without `--m"),
    ],
)
def test_the_finding_and_the_next_step_follow_the_evidence(changes, reliability, first_step):
    summary = create_summary(**changes)
    finding = create_finding(summary)
    assert reliability in finding.reliability and first_step in list_next_steps(summary)[0]
    assert finding.is_reliable == (reliability == "passed 1 of 1")


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(0, 30)] * 3).filter(any), min_size=1, max_size=5))
def test_a_weak_class_is_below_the_average_even_if_its_masked_images_are_robust(counts):
    kinds = [Verdict.FOOLED, Verdict.MASKED, Verdict.ROBUST]
    verdicts = np.concatenate([np.repeat(kinds, each) for each in counts])
    labels = np.repeat(np.arange(len(counts)), np.sum(counts, 1))
    for each in list_weak_classes(labels, verdicts, "01234"):
        fooled, masked, robust = counts[int(each.name)]
        assert each.image_count == fooled + masked + robust >= 10 and fooled
        assert each.accuracy_range[1] < (verdicts[labels != int(each.name)] == kinds[2]).mean()


def test_weak_classes_are_listed_weakest_first():
    robust_counts = [40, 8, 39, 0, 30]
    verdicts = np.concatenate([1 + 2 * (np.arange(40) < count) for count in robust_counts])
    classes = list_weak_classes(np.repeat(np.arange(5), 40), verdicts, "abcde")
    assert [(each.name, each.other_accuracy) for each in classes] == [
        ("d", 117 / 160),
        ("b", 109 / 160),
    ]


@pytest.mark.parametrize(
    ("robust_counts", "size"), [((99, 100), 100), ((9800, 10000), 10000), ((7, 10), 10)]
)
def test_a_small_or_insignificant_gap_is_not_a_weak_class(robust_counts, size):
    is_robust = np.concatenate([np.arange(size) < count for count in robust_counts])
    verdicts = np.where(is_robust, Verdict.ROBUST, Verdict.FOOLED)
    assert not list_weak_classes(np.repeat([0, 1], size), verdicts, "ab")
