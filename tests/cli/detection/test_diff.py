import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from thundernna_ext.cli.detection.diff.permutation import estimate_change
from thundernna_ext.cli.detection.diff.precision import PairedDetections
from thundernna_ext.evaluation.detection import compute_metrics

from .conftest import get_model_spec


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(2, 10), st.integers(0, 1000))
def test_the_test_of_a_mean_equals_scipys_and_agrees_with_the_interval(count, seed):
    values = np.random.default_rng(seed).normal(0.04, 0.05, count)
    estimate = estimate_change(lambda swaps: (1 - 2 * swaps) @ values / count, abs(values), 0.025)
    for sign, alternative, limit in zip(
        (1, -1), ("greater", "less"), estimate.interval, strict=True
    ):
        expected = stats.permutation_test(
            [values], np.mean, permutation_type="samples", alternative=alternative
        ).pvalue
        assert estimate.compute_p_value(sign) == pytest.approx(expected)
        assert (sign * limit > 0) == (expected < 0.025)


@pytest.mark.parametrize("seed", range(4))
def test_swapped_changes_equal_the_evaluators(seed):
    """With tied scores and IoUs, crowd regions, inverted boxes and over 100 detections a class."""
    generator = np.random.default_rng(seed)

    def draw_rows(count, min_side, scores):
        corners = generator.integers(4, size=(count, 2))
        sides = generator.integers(min_side, 9, size=(count, 2))
        classes = generator.choice(3, count, p=[0.8, 0.15, 0.05])
        return np.column_stack([corners, corners + sides, classes, generator.choice(scores, count)])

    objects = [draw_rows(count, 4, [1.0, 1, 1, 1, -1]) for count in (0, 1, 3, 5, 20, 8)]
    before, after = (
        [draw_rows(count, -1, [0.2, 0.5, 0.7, 0.9]) for count in generator.choice([0, 9, 160], 6)]
        for _ in range(2)
    )
    swaps = generator.random((4, 6)) < 0.5
    images = list(zip(objects, before, after, strict=True))
    expected = [
        compute_change([(e[0], e[1 + s], e[2 - s]) for e, s in zip(images, row, strict=True)])
        for row in swaps.tolist()
    ]
    (actual,) = np.diff(PairedDetections(objects, before, after).compute_aps(swaps), axis=0)
    assert actual == pytest.approx(expected, abs=1e-12)


def estimate_ap_change(images):
    paired = PairedDetections(*zip(*images, strict=True))
    return estimate_change(paired.compute_changes, paired.priorities, 0.025)


def test_a_total_failure_is_significant_with_rare_categories():
    """Most of the AP is from one image, whose 20 categories no other image has."""
    classes = [range(1, 21), *[[0]] * 7]
    objects = [np.array([[0, 0, 9, 9, each, 1.0] for each in image]) for image in classes]
    estimate = estimate_ap_change([(rows, rows, rows[:0]) for rows in objects])
    assert estimate.change == -1 and estimate.interval[1] < 0
    assert estimate.compute_p_value(-1) == 2**-8


@pytest.mark.parametrize("other_count", [0, 6, 7, 19, 1100])
@pytest.mark.parametrize("false_scores", [[], [0.5], [1.5]])
def test_background_images_do_not_hide_a_total_failure(other_count, false_scores):
    rows = np.array([[0, 0, 9, 9, 0, 1.0]])
    false_rows = np.array([[0, 0, 9, 9, 0, score] for score in false_scores]).reshape(-1, 6)
    images = [(rows[:0], false_rows, rows[:0])] * other_count + [(rows, rows, rows[:0])] * 6
    estimate = estimate_ap_change(images)
    assert estimate.change == pytest.approx(compute_change(images))
    assert estimate.compute_p_value(-1) == 2**-6


def draw_images(generator, count):
    """Objects, and the detections of two models, of which the second places boxes less exactly."""
    images = []
    for object_count in generator.geometric(0.3, count) - 1:
        corners = generator.uniform(0, 400, (object_count, 2))
        boxes = np.hstack([corners, corners + 60])
        classes, difficulty = generator.integers(3, size=object_count), generator.normal()
        scores = generator.normal(-difficulty, 1, object_count)
        errors = generator.normal(size=(2, object_count, 4)) * np.exp(0.3 * difficulty)
        columns = (
            (boxes, 1 + 0 * scores),
            (boxes + 4 * errors[0], scores),
            (boxes + 5 * errors[1], scores),
        )
        images.append([np.column_stack([each, classes, score]) for each, score in columns])
    return images


def compute_change(images):
    objects, before, after = zip(*images, strict=True)
    return compute_metrics(objects, after).ap - compute_metrics(objects, before).ap


def test_the_interval_covers_the_change_on_all_images():
    generator, covered_count = np.random.default_rng(0), 0
    expected = compute_change(draw_images(generator, 2000))
    for _ in range(20):
        low, high = estimate_ap_change(draw_images(generator, 12)).interval
        covered_count += low <= expected <= high and high - low < 0.6
    assert covered_count >= 17


def test_a_regression_fails_and_an_improvement_passes(run_detector, run_cli):
    good = run_detector(out="good")
    bad = run_detector(factory="create_color_blind_detector", out="bad")
    worse = run_cli("diff", good.out, bad.out, "--fail-on-regression", out="worse")
    (budget,) = worse.results["budgets"]
    expected = bad.results["budgets"][0]["ap"] - good.results["budgets"][0]["ap"]
    assert worse.status == 1 and budget["change"] == pytest.approx(expected)
    assert budget["interval"][0] < expected < budget["interval"][1] < 0
    assert "fell" in worse.report and len(worse.rows) > 0
    assert run_cli("diff", good.out, bad.out, out="ungated").status == 0
    assert run_cli("diff", bad.out, good.out, "--fail-on-regression", out="better").status == 0
    same = run_cli("diff", good.out, good.out, "--fail-on-regression", out="same")
    assert same.status == 0 and same.results["clean"]["interval"] == [0, 0]
    private = run_cli("diff", good.out, bad.out, "--no-examples", out="private")
    assert str(good.out) in worse.report and str(good.out) not in private.report


@pytest.mark.parametrize(("image_count", "expected_status"), [(5, 2), (6, 1)])
def test_the_gate_needs_enough_images(run_detector, run_cli, coco, image_count, expected_status):
    del coco["images"][1 + image_count :]
    good = run_detector("--mean", -0.1, "--std", 1, eps="0", out="good")
    bad = run_detector("--size", 8, eps="0", out="bad")
    run = run_cli("diff", good.out, bad.out, "--fail-on-regression")
    assert run.status == expected_status and "PASS" not in run.text
    ungated = run_cli("diff", good.out, bad.out, out="ungated")
    assert ungated.status == 0 and ("6 or more images" in ungated.text) == (image_count < 6)


def test_an_inconclusive_change_names_an_image_count(run_detector, run_cli):
    before, after = (
        run_detector(out="a"),
        run_detector(factory="create_corner_blind_detector", out="b"),
    )
    run = run_cli("diff", before.out, after.out, "--fail-on-regression")
    (budget,) = run.results["budgets"]
    assert run.status == 0 and budget["change"] < 0 and not budget["significant"]
    count = run.results["verdict"]["to_settle"]["images"]
    assert count > 12 and f"About {count:,} images" in run.text


def test_runs_that_are_not_comparable(run_detector, run_cli, coco, image_directory, tmp_path):
    del coco["images"][3:]
    baseline = run_detector(out="baseline").out
    others = {
        "differ in loss": run_detector("--loss", "hide", out="loss"),
        "only one has a --surrogate": run_detector("--surrogate", get_model_spec(), out="transfer"),
        "no budget in common": run_detector(eps="1/255", out="budget"),
        "not of a detector": run_cli("evaluate", image_directory / "00.png", out="classifier"),
    }
    others["has changed"] = SimpleNamespace(out=shutil.copytree(baseline, tmp_path / "edited"))
    (tmp_path / "edited" / "detections-clean.json").write_text("[]")
    coco["annotations"][3]["bbox"][3] += 1
    others["different objects"] = run_detector(out="objects")
    coco["images"][1] |= {"width": 96, "height": 64}
    others["different image sizes"] = run_detector(out="sizes")
    (tmp_path / "in" / "photo00.png").replace(tmp_path / "in" / "photo01.png")
    (tmp_path / "in" / "photo00.png").write_bytes(b"")
    others["different contents"] = run_detector(out="contents")
    del coco["images"][0]
    others["different images"] = run_detector(out="images")
    for expected, other in others.items():
        run = run_cli("diff", baseline, other.out)
        assert run.status == 2 and expected in run.text


def test_a_masked_gradient_passes_neither_gate(run_detector, run_cli):
    options = "--method", "pgd", "--fail-under", 0.05
    plain = run_detector(*options, out="plain")
    masked = run_detector(*options, factory="create_rounding_detector", out="masked")
    assert (plain.status, masked.status) == (0, 1)
    assert masked.results["budgets"][0]["ap"] > plain.results["budgets"][0]["ap"]
    forward = run_cli("diff", plain.out, masked.out)
    assert forward.results["verdict"]["fell"] == ["4/255"]
    assert "so its AP is unconfirmed" in forward.text
    assert forward.results["budgets"][0]["interval"][1] > 0
    reverse = run_cli("diff", masked.out, plain.out, out="reverse").results
    (budget,) = reverse["budgets"]
    assert budget["change"] > 0 and budget["gained"] > budget["lost"] == 0
    assert budget["interval"][0] <= 0 and not reverse["verdict"]["rose"]


def test_an_image_that_one_run_skipped_is_not_compared(run_detector, run_cli, tmp_path):
    before = run_detector(out="before", eps="0")
    (tmp_path / "in" / "photo05.png").write_bytes(b"")
    run = run_cli("diff", before.out, run_detector(out="after", eps="0").out)
    assert (run.status, run.results["samples"], run.results["clean"]["change"]) == (3, 11, 0)
