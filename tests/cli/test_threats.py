"""`evaluate --threat`, its gate and its `diff`."""

import numpy as np
import pytest

from tests.models.conftest import shorten_cascade  # noqa: F401
from thundernna_ext.cli.arguments import parse_arguments

from .conftest import IMAGE_COUNT, ONE_STEP, get_model_spec, load_directory, read_tree

THREATS = ["linf:4/255", "l2:0.17"]
VERDICT_ORDER = ["wrong", "fooled", "masked", "robust"]


@pytest.fixture
def run_threats(run_cli, image_directory, label_table):
    def run(*options, threats=THREATS, out="out"):
        inputs = image_directory, "--labels", label_table
        return run_cli("evaluate", *inputs, "--threat", *threats, *options, out=out, eps=None)

    return run


def list_worst_verdicts(run, threats):
    return [
        min((row[f"verdict@{threat}"] for threat in threats), key=VERDICT_ORDER.index)
        for row in run.rows
    ]


def test_each_threat_equals_a_separate_run(run_threats, run_cli, image_directory, label_table):
    options = "--steps", "5", "--save-images"
    threats = ["linf:4/255", "l2:0.17", "linf:1/255"]
    run, budgets = run_threats(*options, threats=threats), []
    assert run.status == 0
    for norm, eps in ("linf", ["1/255", "4/255"]), ("l2", ["0.17"]):
        inputs = image_directory, "--labels", label_table, "--norm", norm, "--eps", *eps
        separate = run_cli("evaluate", *inputs, *options, out=norm)
        budgets += separate.results["budgets"]
        for key in ("attack", "fooled_by", "audit", "checks"):
            assert run.results["norms"][norm][key] == separate.results[key]
        assert read_tree(run.out / "images" / norm) == read_tree(separate.out / "images")
        for row, expected in zip(run.rows, separate.rows, strict=True):
            assert row[f"verdict@{norm}:{eps[0]}"] == expected[f"verdict@{eps[0]}"]
            assert row[f"fooled_by@{norm}"] == expected["fooled_by"]
            assert row[f"distance@{norm}"] == expected["distance"]
            assert (run.out / row[f"adversarial_file@{norm}"]).is_file()
        description = separate.results["audit"]["description"]
        assert f"{norm}: Audit: {description}" in run.text and description in run.report
    assert run.results["budgets"] == budgets
    worst_verdicts, worst_case = list_worst_verdicts(run, threats), run.results["worst_case"]
    assert [row["verdict@worst_case"] for row in run.rows] == worst_verdicts
    assert 0 < worst_case["robust"] == worst_verdicts.count("robust")
    assert worst_case["robust"] < min(each["robust"] for each in budgets)
    for text in (run.text, run.report):
        assert f"is {worst_case['accuracy']:.1%} in the worst case of 3 threats" in text
    assert run.report.count("<svg") == 1 and run.report.count("<figure>") == 2 * 2 * 3
    assert "a Euclidean length of 0.17" in run.report

    assert run_threats(*ONE_STEP, "--overwrite").status == 0
    assert not (run.out / "images").exists()


def test_saved_images_keep_whole_number_budgets(run_threats, image_directory):
    threats = ["l0:3", "l0_pixel:2", "patch:2"]
    run = run_threats(*ONE_STEP, "--save-images", threats=threats)
    originals = load_directory(image_directory).numpy() / np.float32(255)
    values, pixels, patches = (
        np.stack([np.load(run.out / row[f"adversarial_file@{norm}"]) for row in run.rows])
        != originals
        for norm in ("l0", "l0_pixel", "patch")
    )
    assert values.sum((1, 2, 3)).max() == 3 and pixels.any(1).sum((1, 2)).max() == 2
    assert max(np.ptp(np.argwhere(each), 0).max() for each in patches.any(1) if each.any()) == 1
    assert "one square of 2x2 pixels" in run.report and "amplified" not in run.report


def test_an_interrupted_run_resumes_with_the_same_threats_only(
    run_threats, run_with_hook, image_directory, label_table
):
    (image_directory / "03.png").write_bytes(b"")
    expected, inputs = (
        run_threats(*ONE_STEP, out="whole"),
        (image_directory, "--labels", label_table),
    )
    assert (
        run_with_hook("evaluate", *inputs, *ONE_STEP, "--threat", *THREATS, eps=None).status == 130
    )
    refused = run_threats(*ONE_STEP, threats=["linf:4/255", "l2:0.2"])
    assert refused.status == 2 and "differs in: threat" in refused.text
    run = run_threats(*ONE_STEP)
    assert run.status == 3 and "Resuming: 8 of 21" in run.text and run.rows == expected.rows


def test_limits_apply_to_the_threats_in_order_and_then_to_the_worst_case(run_threats):
    def check(*limits):
        options = "--method", "apgd_targeted", "--steps", "5", "--overwrite"
        run = run_threats(*options, "--fail-under", *limits, threats=THREATS[::-1])
        checks = run.results["fail_under"]
        assert run.status == (0 if all(each["passed"] for each in checks) else 1)
        return run, [(each["norm"], each["passed"]) for each in checks]

    run, outcome = check(0)
    l2, linf = (each["accuracy"] for each in run.results["budgets"])
    worst_case = run.results["worst_case"]["accuracy"]
    assert outcome == [(None, True)] and worst_case < min(l2, linf)
    assert check(min(l2, linf))[1] == [(None, False)]
    assert check(l2, linf)[1] == [("l2", True), ("linf", True)]
    run, outcome = check(l2 + 0.01, linf, worst_case)
    assert outcome == [("l2", False), ("linf", True), (None, True)]
    for text in (run.text, run.report):
        assert "FAIL: accuracy at l2:0.17" in text and "PASS: accuracy in the worst case" in text


def test_masked_images_make_the_worst_case_a_range(run_cli, image_directory):
    options = ["--model", get_model_spec("create_constant"), *ONE_STEP, "--fail-under", "0.01"]
    run = run_cli("evaluate", image_directory, "--threat", *THREATS, *options, eps=None)
    assert run.status == 1 and run.results["worst_case"]["accuracy_range"] == [0, 1]
    assert "0.0% to 100.0% in the worst case" in run.report and len(run.results["notes"]) == 1


def test_diff_compares_the_common_threats_and_their_worst_case(
    run_threats, run_cli, image_directory, label_table
):
    before = run_threats(*ONE_STEP, threats=[*THREATS, "l1:4"], out="before")
    after = run_threats(*ONE_STEP, "--model", get_model_spec("create_retrained"), out="after")
    run = run_cli("diff", before.out, after.out)
    assert run.status == 0 and "only one run measured are not compared: l1:4" in run.text
    assert [each["name"] for each in run.results["budgets"]] == THREATS
    old, new = (
        np.array(list_worst_verdicts(each, THREATS)) == "robust" for each in (before, after)
    )
    worst_case = run.results["worst_case"]
    assert (worst_case["gained"], worst_case["lost"]) == ((new & ~old).sum(), (old & ~new).sum())
    assert (
        worst_case["before"] == old.sum() / IMAGE_COUNT > before.results["worst_case"]["accuracy"]
    )
    assert sum(each["lost"] for each in run.results["classes"]) == worst_case["lost"] > 0
    assert {"before@l2:0.17", "after@worst_case"} < run.rows[0].keys()
    assert "Images that changed in the worst case" in run.report

    inputs = image_directory, "--labels", label_table, *ONE_STEP, "--overwrite"
    single = run_cli("evaluate", *inputs, out="single")
    run = run_cli("diff", single.out, before.out, out="mixed")
    assert [(each["name"], each["change"]) for each in run.results["budgets"]] == [(THREATS[0], 0)]
    assert "worst_case" not in run.results
    run_cli("evaluate", *inputs, "--norm", "l2", out="single")
    run = run_cli("diff", single.out, before.out, out="refused")
    assert run.status == 2 and "no threat in common (l2:4/255 and linf:4/255" in run.text


@pytest.mark.parametrize(
    "words",
    [
        ["Linf:8/255", "L2:.5"],
        ["linf:8/255,l2:0.5"],
        ["linf:8/255,", "l2:1/2"],
        ["linf:8/255 l2:0.5"],
    ],
)
def test_threats_as_people_type_them(words):
    arguments = parse_arguments(["evaluate", "in", "--model=m", "--out=out", "--threat", *words])
    assert arguments.threat == [("linf", 8 / 255), ("l2", 0.5)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["l2:0,5"], "'l2:0,5' is not NORM:EPS"),
        (["linf", "8/255"], "'linf' is not NORM:EPS"),
        (["linf=8/255"], "is not NORM:EPS"),
        (["l2:-1"], "is not NORM:EPS"),
        ([""], "is not NORM:EPS"),
        (["l2:0.5", "inf:8/255"], "'inf' is unknown: use one of 'linf'"),
        (["l2:0.5", "linf:8"], "did you mean 8/255"),
        (["l2:0.5", "patch:2.5"], "whole number"),
        (["l2:0.5", "patch:9"], "larger than the images"),
        (["l2:0.5", "l0:3", "--method", "autoattack"], "does not support norm='l0'"),
        (["l2:0.5", "--eps", "0.1"], "leave out --eps"),
        (["l2:0.5", "--norm", "linf"], "leave out --norm"),
        ([*THREATS, "--method", "pgd", "--step-size", "1/255"], "units of one norm"),
        ([*THREATS, "l1:2", "--fail-under", "0.1", "0.2"], "got 2 for 3 threats"),
    ],
)
def test_invalid_threats_are_refused(run_threats, words, message):
    run = run_threats(threats=words)
    assert run.status == 2 and message in run.text and not run.out.exists()
