import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from thundernna_ext.cli.diff.changes import compare_verdicts
from thundernna_ext.cli.diff.paired import compute_mcnemar_p_value, compute_tango_interval
from thundernna_ext.evaluation import Verdict

from .conftest import IMAGE_COUNT, ONE_STEP, get_model_spec, read_tree, save_noise


@settings(max_examples=30)
@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 1000))
def test_paired_statistics_agree_with_scipy(gained, lost, unchanged):
    count = gained + lost + unchanged
    expected = stats.binomtest(gained, gained + lost).pvalue
    assert compute_mcnemar_p_value(gained, lost) == pytest.approx(expected, rel=1e-9)
    for limit, sign in zip(compute_tango_interval(gained, lost, count), (1, -1), strict=True):
        # At each limit the score statistic, with a numerically fitted variance, is 1.96.
        loss_probability = optimize.brentq(
            lambda q, d=limit: gained / (q + d) + lost / q - 2 * unchanged / (1 - 2 * q - d),
            max(0, -limit) + 1e-12,
            (1 - limit) / 2 - 1e-12,
        )
        variance = count * (2 * loss_probability + limit * (1 - limit))
        score = (gained - lost - count * limit) / variance**0.5
        assert score == pytest.approx(sign * stats.norm.ppf(0.975), abs=1e-5)


def test_no_discordant_pair_still_has_an_interval():
    assert compute_mcnemar_p_value(0, 0) == 1
    assert compute_tango_interval(0, 0, 100) == pytest.approx((-0.037, 0.037), abs=1e-3)


def test_masked_images_never_make_a_change_significant():
    robust, masked = np.full(100, Verdict.ROBUST), np.full(100, Verdict.MASKED)
    for pair in (robust, masked), (masked, robust):
        comparison = compare_verdicts(*pair)
        assert not comparison["significant"]
        assert comparison["interval"][0] < 0 < comparison["interval"][1]


@pytest.mark.parametrize("size", [4, 8])
def test_diff_warns_of_a_release_that_resized_differently(run_cli, image_directory, size):
    options = [image_directory, *ONE_STEP, "--size", size]
    before, after = (run_cli("evaluate", *options, out=name) for name in ("before", "after"))
    assert run_cli("diff", before.out, after.out, out="same").results["notes"] == []
    summary = before.results
    del summary["settings"]["resized"]
    (before.out / "results.json").write_text(json.dumps(summary))
    text = run_cli("diff", before.out, after.out).text
    assert ("later release resized and cropped" in text) == (size == 4)


def test_diff_counts_the_images_that_changed(run_cli, image_directory, label_table):
    options = [image_directory, "--labels", label_table, *ONE_STEP, "--eps", "1/255", "4/255"]
    before = run_cli("evaluate", *options, out="before")
    retrained = ["--model", get_model_spec("create_retrained")]
    after = run_cli("evaluate", *options, "8/255", *retrained, out="after")
    run = run_cli("diff", before.out, after.out)
    assert run.status == 0 and "only one run measured are not compared: 8/255" in run.text
    changed_files = set()
    for budget, name in zip(run.results["budgets"], ("1/255", "4/255"), strict=True):
        old, new = (
            {r["file"]: r[f"verdict@{name}"] for r in each.rows} for each in (before, after)
        )
        gained = sum(old[file] != "robust" == new[file] for file in old)
        lost = sum(old[file] == "robust" != new[file] for file in old)
        assert (budget["gained"], budget["lost"]) == (gained, lost)
        assert budget["change"] == (gained - lost) / IMAGE_COUNT
        assert budget["p_value"] == compute_mcnemar_p_value(gained, lost)
        changed_files |= {file for file in old if old[file] != new[file]}
        if budget["eps"] == run.results["focus_eps"]:
            assert sum(each["lost"] for each in run.results["classes"]) == lost
    assert {row["file"] for row in run.rows} == changed_files != set()
    assert run.report.count("<svg") == 1 and 'class="series series-1"' in run.report


def test_incomparable_runs_are_refused_with_the_reason(run_cli, image_directory, label_table):
    baseline = run_cli("attack", image_directory, out="baseline").out

    def assert_refused(message, *options):
        other = run_cli("attack", image_directory, "--overwrite", *options, out="other").out
        run = run_cli("diff", baseline, other)
        assert run.status == 2 and message in run.text and not run.out.exists()

    assert_refused("norm (linf and l2)", "--norm", "l2")
    assert_refused("method (thundernna and pgd)", "--method", "pgd")
    assert_refused("no budget in common", "--eps", "2/255")
    assert_refused("2 images have different labels", "--labels", label_table)
    save_noise(image_directory / "00.png", seed=99)
    assert_refused("different contents")
    (image_directory / "00.png").unlink()
    assert_refused("1 are in only one of them (00.png)")
    assert "not the output directory" in run_cli("diff", baseline, image_directory).text

    files = read_tree(baseline)
    run = run_cli("diff", baseline, baseline, "--overwrite", out="baseline")
    assert "both read and replaced" in run.text and read_tree(baseline) == files
    (baseline / "samples.csv").write_bytes(files["samples.csv"].rsplit(b"\n", 3)[0])
    assert "expected 21" in run_cli("diff", baseline, baseline).text
