import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thundernna_ext.cli.reporting.charts import Axes, choose_ticks
from thundernna_ext.cli.reporting.distances import Distances, choose_budgets
from thundernna_ext.cli.reporting.wording import create_headline, format_distance
from thundernna_ext.evaluation import Verdict

from .conftest import ONE_STEP, get_model_spec, predict_class, save_noise


def test_report_is_self_contained(run_cli, image_directory):
    report = run_cli("attack", image_directory, eps="32/255").report
    assert report.count("<svg") == 1 and report.count('<img src="data:image/jpeg') == 6 * 3
    assert "A budget is the most" in report and "amplified" in report
    assert not re.findall(r'(?:src|href)="(?!data:|#)|<script|@import|url\((?!#)', report)


@pytest.mark.parametrize("command", ["attack", "evaluate"])
def test_every_output_names_a_single_attack_and_claims_no_robustness(
    run_cli, image_directory, command
):
    run = run_cli(command, image_directory, "--method", "pgd", "--steps", "2")
    attack = run.results["attack"]
    assert re.match(r"pgd \(norm=linf, steps=2", attack["description"])
    assert not attack["estimates_robustness"] and "Robustness report" not in run.report
    assert {row["attack"] for row in run.rows} == {attack["description"]}
    for text in (run.text, run.report):
        assert f"survived {attack['description']}, the only attack" in text


def test_masked_images_make_every_accuracy_a_range(run_cli, image_directory):
    options = ["--model", get_model_spec("create_constant"), *ONE_STEP, "--fail-under", "0.01"]
    run = run_cli("evaluate", image_directory, *options)
    assert run.status == 1 and run.results["budgets"][0]["accuracy_range"] == [0, 1]
    assert "is 0.0% to 100.0% at a budget of 4/255" in run.text
    assert "<td>0.0% to 100.0%</td>" in run.report and "Weakest classes" not in run.report


def test_weakest_classes_leave_out_small_and_strong_ones(run_cli, image_directory, tmp_path):
    label = predict_class(image_directory / "00.png")
    weak, small = (label + 1) % 12, (label + 2) % 12
    for directory, count in (label, 20), (weak, 10), (small, 1):
        for index in range(count):
            save_noise(tmp_path / f"classes/{directory}/{index}.png", seed=0)
    report = run_cli("evaluate", tmp_path / "classes", *ONE_STEP, eps="0.01/255").report
    section = report.split("Weakest classes")[1].split("<h2>")[0]
    assert re.findall(r"<tr><th>(\d+)</th><td>(\d+)", section) == [(str(weak), "10")]


@pytest.mark.parametrize(
    ("fooled", "masked", "expected"),
    [
        ([10, 60, 80], 0, "between 1/255 and 2/255: accuracy falls from 70.0% at 1/255 to 20.0%"),
        ([50, 60, 80], 0, "at or below 1/255"),
        ([0, 5, 10], 0, "still 70.0% at 4/255"),
        ([0, 5, 10], 60, "still 10.0% to 70.0% at 4/255"),
    ],
)
def test_headline_says_where_the_model_breaks(fooled, masked, expected):
    budgets = [
        {"eps": 2**index / 255, "fooled": count}
        | {"accuracy_range": [(80 - count - masked) / 100, (80 - count) / 100]}
        for index, count in enumerate(fooled)
    ]
    summary = {"correct": 80, "clean_accuracy": 0.8, "attack": {"estimates_robustness": True}}
    assert expected in create_headline(summary | {"budgets": budgets})


def test_budgets_lie_on_a_linear_axis_with_no_line_between_them(run_cli, image_directory):
    run = run_cli("evaluate", image_directory, *ONE_STEP, "--eps", "1/255", "2/255", "8/255")
    positions = np.array(re.findall(r'<circle class="marker" cx="([\d.]+)"', run.report), float)
    offsets = positions - positions[0]
    assert offsets / offsets[1] == pytest.approx([0, 1, 2, 8])
    assert 'class="curve' not in run.report


def test_continuous_curve_steps_down_at_each_distance():
    verdicts = np.array([Verdict.WRONG, Verdict.FOOLED, Verdict.FOOLED, Verdict.MASKED])
    distances = Distances(np.array([0, 1, 2, np.inf]), verdicts)
    axes = Axes([], [distances], "l2")
    left, right, top, bottom = axes.area
    for path, fractions in zip(axes.trace_steps(distances), ([2, 1, 0], [3, 2, 1]), strict=True):
        numbers = [float(number) for number in re.findall(r"[\d.]+", path)]
        assert numbers[::2] == [left, (left + right) / 2, right, right]
        assert numbers[1::2] == [bottom + (top - bottom) * count / 4 for count in fractions]


@given(st.integers(1, 150_528))
def test_a_discrete_norm_has_whole_ticks_budgets_and_distances(largest):
    values = np.array([0, 1, largest, np.inf])
    distances = Distances(values, np.array([Verdict.WRONG, *[Verdict.FOOLED] * 2, Verdict.ROBUST]))
    for axes in Axes([largest], [], "l0"), Axes([], [distances], "patch"):
        assert all(text.isdecimal() and int(text) == eps for eps, text in axes.x_ticks.items())
    assert all(eps >= 1 and eps.is_integer() for eps in choose_budgets(values, "l0_pixel"))
    assert format_distance(float(largest), "l0") == str(largest)


@given(st.floats(1e-9, 1e6))
def test_ticks_cover_the_range_and_are_few(largest):
    ticks = choose_ticks(largest)
    assert ticks[0] == 0 and ticks[-2] < largest <= ticks[-1] * (1 + 1e-8) and len(ticks) <= 6


def test_markup_and_formulas_in_names_stay_text(run_cli, tmp_path):
    save_noise(tmp_path / "in/=1+1<script>.png")
    (tmp_path / "in/<script>.png").touch()
    (tmp_path / "classes.txt").write_text("".join(f"@<script>{k}\n" for k in range(12)))
    run = run_cli("attack", tmp_path / "in", "--classes", tmp_path / "classes.txt", eps="64/255")
    assert "<script" not in run.report and "=1+1&lt;script&gt;.png" in run.report
    assert run.rows[0]["file"] == "'=1+1<script>.png"
    assert run.rows[0]["label_name"].startswith("'@<script>")
