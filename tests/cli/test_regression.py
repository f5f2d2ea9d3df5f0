"""`diff --fail-on-regression`, and the images that an inconclusive comparison needs."""

import numpy as np
import pytest
from scipy import stats

from thundernna_ext.cli.diff.changes import compare_verdicts
from thundernna_ext.cli.diff.paired import POWER, estimate_sample_count
from thundernna_ext.cli.diff.regression import assess_changes
from thundernna_ext.cli.diff.wording import create_headline, list_details
from thundernna_ext.evaluation import Verdict

from .conftest import IMAGE_COUNT, ONE_STEP, get_model_spec

FOOLED, MASKED, ROBUST = Verdict.FOOLED, Verdict.MASKED, Verdict.ROBUST


def summarize_rows(*rows):
    """Each row counts its images of 200 by (before, after); the first is the clean one."""
    comparisons = []
    for index, counts in enumerate(rows):
        pairs = [pair for pair, count in counts.items() for _ in range(count)]
        before, after = np.array(pairs + [(ROBUST, ROBUST)] * (200 - len(pairs))).T
        comparisons.append(
            {"name": index + 1, "eps": 0.1, "norm": "linf", **compare_verdicts(before, after)}
        )
    summary = {"samples": 200, "clean": comparisons[0], "budgets": comparisons[1:]}
    return summary | {"verdict": assess_changes(summary)}


def assess(*rows):
    return summarize_rows(*rows)["verdict"]


@pytest.mark.parametrize(
    ("rows", "fell", "rose"),
    [
        ([{(ROBUST, FOOLED): 20}, {}], [1], []),
        ([{}, {(FOOLED, ROBUST): 90}, {(ROBUST, FOOLED): 20}], [3], [2]),
        ([{}, {(ROBUST, MASKED): 20}], [2], []),
        ([{}, {(MASKED, MASKED): 50, (MASKED, FOOLED): 50}], [], []),
        ([{}, {(MASKED, ROBUST): 50}], [], []),
        ([{}, {(ROBUST, FOOLED): 6}], [2], []),
        ([{}, {(ROBUST, FOOLED): 6}, {}, {}], [], []),
    ],
    ids=["clean", "trade", "masking", "masked-before", "unmasked", "one-budget", "three-budgets"],
)
def test_a_regression_is_a_significant_fall_in_any_row(rows, fell, rose):
    verdict = assess(*rows)
    assert (verdict["fell"], verdict["rose"]) == (fell, rose)


def test_only_an_open_question_gets_an_image_count():
    small_fall = {(ROBUST, FOOLED): 9, (FOOLED, ROBUST): 5}
    estimate = assess({}, small_fall, {(FOOLED, ROBUST): 40})["to_settle"]
    assert (estimate["name"], estimate["change"]) == (2, -0.02) and estimate["images"] > 1000
    assert assess(small_fall, {(FOOLED, ROBUST): 5})["to_settle"]["name"] == 2
    assert assess({}, {})["to_settle"]["name"] is None
    assert assess(small_fall, {(ROBUST, FOOLED): 40})["to_settle"] is None
    assert assess({}, {(MASKED, ROBUST): 50})["to_settle"] is None


@pytest.mark.parametrize(
    ("gain", "loss", "level"), [(0.02, 0.04, 0.025), (0, 0.01, 0.01), (0.1, 0.25, 0.005)]
)
def test_the_estimated_image_count_has_the_stated_power(gain, loss, level):
    count = estimate_sample_count(loss - gain, loss + gain, level)
    draws = np.random.default_rng(0).multinomial(count, [gain, loss, 1 - gain - loss], 4000)
    p_values = stats.binom.cdf(draws[:, 0], draws[:, 0] + draws[:, 1], 0.5)
    assert POWER - 0.02 < (p_values < level).mean() < 0.97


def test_the_gate_sets_the_exit_status(run_cli, image_directory, label_table):
    options = image_directory, "--labels", label_table, *ONE_STEP
    good = run_cli("evaluate", *options, out="good", eps="1/255").out
    constant = "--model", get_model_spec("create_constant")
    bad = run_cli("evaluate", *options, *constant, out="bad", eps="1/255").out
    failed = run_cli("diff", good, bad, "--fail-on-regression", out="failed")
    assert failed.status == 1 and failed.results["verdict"]["fell"] == ["clean", "1/255"]
    for text in failed.text, failed.report:
        assert "Regression: " in text and "FAIL: " in text
    ungated = run_cli("diff", good, bad, out="ungated")
    assert ungated.status == 0 and "Regression: " in ungated.report and "FAIL" not in ungated.report
    assert run_cli("diff", bad, good, "--fail-on-regression", out="improved").status == 0
    same = run_cli("diff", good, good, "--fail-on-regression", out="same")
    count = same.results["verdict"]["to_settle"]["images"]
    assert same.status == 0 and f"About {count:,} images would settle" in same.report


@pytest.mark.parametrize("eps", ["4/255", None])
def test_an_image_that_one_run_skipped_is_left_out(run_cli, image_directory, eps):
    (image_directory / "00.png").rename(image_directory / "=0.png")
    before = run_cli("evaluate", image_directory, *ONE_STEP * bool(eps), out="before", eps=eps)
    (image_directory / "=0.png").write_bytes(b"")
    after = run_cli("evaluate", image_directory, *ONE_STEP * bool(eps), out="after", eps=eps)
    for pair in (before.out, after.out), (after.out, before.out):
        run = run_cli("diff", *pair, "--fail-on-regression", "--overwrite")
        assert (run.status, run.results["samples"], run.rows) == (3, IMAGE_COUNT - 1, [])
        assert "only one run could read are not compared: 1" in run.report
        assert "by name and label only" in run.report


@pytest.mark.parametrize(
    ("counts", "headline"),
    [
        ({(MASKED, FOOLED): 200}, "Inconclusive: masked images"),
        ({(ROBUST, MASKED): 2}, "Inconclusive: 200 images"),
        ({(ROBUST, MASKED): 200}, "Regression: the later run has masked images"),
        ({(ROBUST, MASKED): 20, (ROBUST, FOOLED): 20}, "Regression: accuracy fell"),
    ],
)
def test_headline_distinguishes_masking_from_a_measured_change(counts, headline):
    summary = summarize_rows({}, counts)
    assert create_headline(summary).startswith(headline)
    details = " ".join(list_details(summary))
    assert "More images do not remove" in details and "would settle" not in details
