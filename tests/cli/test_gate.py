"""--fail-under and --fail-under-clean"""

from argparse import Namespace

import pytest

from thundernna_ext import Evaluation
from thundernna_ext.cli.gate import check_limits, describe_check

from .conftest import ONE_STEP


def test_limits_pair_with_budgets_in_the_given_order(run_cli, image_directory):
    options = [image_directory, *ONE_STEP, "--overwrite", "--eps", "8/255", "1/255"]
    high, low = (each["accuracy"] for each in run_cli("evaluate", *options).results["budgets"])
    assert low < high
    assert run_cli("evaluate", *options, "--fail-under", low, high).status == 0
    run = run_cli("evaluate", *options, "--fail-under", high, low)
    assert run.status == 1
    assert [check["passed"] for check in run.results["fail_under"]] == [False, True]
    for text in (run.text, run.report):
        assert f"FAIL: accuracy at 8/255 is {low:.1%}" in text and f"limit of {high:.1%}" in text


def test_skipped_images_never_help_to_pass(run_cli, image_directory):
    (image_directory / "00.png").write_bytes(b"")
    options = [image_directory, *ONE_STEP, "--overwrite", "--fail-under"]
    run = run_cli("evaluate", *options, "1", eps="0")
    assert run.results["budgets"][0]["accuracy"] == 1
    assert run.status == 1 and "(20/21)" in run.text
    assert run_cli("evaluate", *options, "0.95", eps="0").status == 3


def test_masked_images_never_help_to_pass_and_a_near_miss_shows_its_digits():
    evaluation = Evaluation(10_000, 10_000, {0.1: 4999}, {0.1: 1}, {0.1: 5000}, {}, {}, ())
    (check,) = check_limits(
        Namespace(eps=[0.1], fail_under=[0.5], fail_under_clean=None), evaluation, 0
    )
    assert not check["passed"]
    assert "49.99%" in describe_check(check) and "50.00%" in describe_check(check)


@pytest.mark.parametrize(
    ("eps", "limits", "message"),
    [("4/255", ["0.1", "0.2"], "2 for 1"), (None, ["0.1"], "--eps"), ("4/255", ["80"], "0..1")],
)
def test_invalid_limits_are_refused(run_cli, image_directory, eps, limits, message):
    run = run_cli("evaluate", image_directory, "--fail-under", *limits, eps=eps)
    assert run.status == 2 and message in run.text and not run.out.exists()


@pytest.mark.parametrize(
    ("options", "robust_check_count"),
    [
        ([], 0),
        (["--eps", "4/255", *ONE_STEP], 0),
        (["--eps", "4/255", "--fail-under", "0", *ONE_STEP], 1),
        (["--threat", "linf:4/255", "l2:0.1", *ONE_STEP], 0),
        (["--threat", "linf:4/255", "l2:0.1", "--fail-under", "0", "0", "0", *ONE_STEP], 3),
    ],
)
def test_clean_limit(run_cli, image_directory, label_table, options, robust_check_count):
    options = [image_directory, "--labels", label_table, *options, "--fail-under-clean", "0.95"]
    run = run_cli("evaluate", *options, eps=None)
    assert run.status == 1
    passed = [check["passed"] for check in run.results["fail_under"]]
    assert passed == [True] * robust_check_count + [False]
    for text in (run.text, run.report):
        assert "FAIL: accuracy on the clean images is 90.5% (19/21)" in text
        assert "--fail-under-clean 0.95" in text


def test_clean_limit_counts_skipped_images_as_misclassified(run_cli, image_directory, label_table):
    options = [image_directory, "--labels", label_table, *ONE_STEP, "--overwrite"]
    assert run_cli("evaluate", *options, "--fail-under-clean", "19/21").status == 0
    (image_directory / "20.png").write_bytes(b"")
    run = run_cli("evaluate", *options, "--fail-under-clean", "0.9")
    assert run.results["clean_accuracy"] == 0.9
    assert run.status == 1 and "(18/21)" in run.text and "misclassified: 1" in run.text


def test_clean_limit_without_labels_is_refused(run_cli, image_directory):
    run = run_cli("evaluate", image_directory, "--fail-under-clean", "0")
    assert run.status == 2 and "needs labels" in run.text and not run.out.exists()
