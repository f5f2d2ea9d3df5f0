"""The command's audit, checks, surrogate and query limit."""

import pytest
from PIL import Image

from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.ranks import run_on_two_ranks
from tests.runtime import cliff
from thundernna_ext import evaluate
from thundernna_ext.cli import follow_ups, pipeline

from . import factories
from .conftest import CommandRun, get_model_spec, load_directory, read_tree

CLIFF = ["--model", f"{cliff.__file__}:create_cliff_model", "--eps", "8/255", "--steps", "10"]


@pytest.fixture
def cliff_directory(tmp_path):
    (tmp_path / "cliff").mkdir()
    for index, image in enumerate(cliff.create_samples(45)[0]):
        pixels = (image * 255).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(tmp_path / "cliff" / f"{index:02}.png")
    return tmp_path / "cliff"


def get_outcome(run):
    return run.results["budgets"], run.results["audit"], run.results["fooled_by"]


def test_the_gate_sees_the_audit_in_any_run(run_cli, cliff_directory, monkeypatch):
    whole = run_cli("evaluate", cliff_directory, *CLIFF, "--fail-under", "0.9")
    assert whole.status == 1 and whole.results["budgets"][0]["robust"] == 30
    audit = whole.results["audit"]
    assert audit["escalated"] and audit["description"] in whole.text
    assert audit["description"] in whole.report and whole.report.count("<figure>") == 18

    def interrupt_escalation(
        self, follow_up, group, drawn, attack=follow_ups.RecordedSurvivors._attack_group
    ):
        keys.append(follow_up.key)
        if keys.count("short-all") == 2 and follow_up.key == "short-all":
            raise KeyboardInterrupt
        return attack(self, follow_up, group, drawn)

    keys, arguments = [], ("evaluate", cliff_directory, *CLIFF)
    monkeypatch.setattr(follow_ups.RecordedSurvivors, "_attack_group", interrupt_escalation)
    assert run_cli(*arguments, "--batch-size", "8", out="resumed").status == 130
    resumed = run_cli(*arguments, out="resumed")
    assert get_outcome(resumed) == get_outcome(whole) and keys.count("short") == 4
    assert read_tree(resumed.out).keys() == read_tree(whole.out).keys()


def test_each_threat_has_its_own_audit_in_any_run(run_cli, cliff_directory, tmp_path, monkeypatch):
    for path in sorted(cliff_directory.iterdir())[9:]:
        path.unlink()
    arguments = "evaluate", cliff_directory, *CLIFF[:2], "--steps", "10", "--save-images"
    arguments += "--threat", "l2:0.01", "linf:8/255"
    run_on_two_ranks("thundernna_ext.cli", *arguments, "--device=cpu", "--out", tmp_path / "two")
    expected = CommandRun(0, tmp_path / "two", "")
    assert [each["audit"]["escalated"] for each in expected.results["norms"].values()] == [0, 1]
    assert expected.results["worst_case"]["robust"] == 6

    def interrupt_escalation(
        self, follow_up, *rest, attack=follow_ups.RecordedSurvivors._attack_group
    ):
        calls.append((self.job.threat_name, follow_up.key))
        if calls.count(calls[-1]) == 1 and calls[-1] == ("linf", "long"):
            raise KeyboardInterrupt
        return attack(self, follow_up, *rest)

    calls = []
    monkeypatch.setattr(follow_ups.RecordedSurvivors, "_attack_group", interrupt_escalation)
    assert run_cli(*arguments, eps=None).status == 130
    resumed = run_cli(*arguments, "--batch-size", "4", eps=None)
    assert calls.count(("l2", "short")) == calls.count(("linf", "short")) == 1
    for key in ("budgets", "worst_case", "norms"):
        assert resumed.results[key] == expected.results[key]
    assert resumed.rows == expected.rows
    assert read_tree(resumed.out).keys() == read_tree(expected.out).keys()


@pytest.mark.parametrize("target", [[], ["--target", "9"]])
def test_saved_images_include_the_audits(run_cli, cliff_directory, target):
    run = run_cli("attack", cliff_directory, *CLIFF, "--method", "cascade", *target)
    predictions = cliff.create_cliff_model()(load_directory(run.out / "images") / 255).argmax(1)
    assert predictions.tolist() == [9, 0, 0] * 15 and run.results["budgets"][0]["fooled"] == 15


def test_a_model_that_mixes_samples_is_audited_in_its_own_batches(run_cli, image_directory):
    options = "--model", get_model_spec("create_centering"), "--batch-size", "7", "--steps", "5"
    run = run_cli("evaluate", image_directory, *options, eps="1/255")
    loader = list((load_directory(image_directory) / 255).split(7))
    expected = evaluate(factories.create_centering(), loader, budgets=[1 / 255], steps=5)
    assert run.results["budgets"][0]["robust"] == expected.robust[1 / 255] > 7
    assert run.results["audit"]["description"] == str(expected.audit)


@pytest.mark.parametrize("size", ["1", "2", "7"])
def test_a_model_that_mixes_samples_resumes_in_its_own_batches(
    run_cli, image_directory, monkeypatch, size
):
    min(image_directory.rglob("*.png")).write_bytes(b"")  # The first batch lacks an image.
    arguments = "evaluate", image_directory, "--model", get_model_spec("create_centering")
    arguments += "--method", "fgsm"
    expected, calls = run_cli(*arguments, "--batch-size", size), []

    def interrupt_second_batch(*values, attack_batch=pipeline.attack_batch):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return attack_batch(*values)

    monkeypatch.setattr(pipeline, "attack_batch", interrupt_second_batch)
    assert run_cli(*arguments, "--batch-size", size, out="resumed").status == 130
    refused = run_cli(*arguments, "--batch-size", "5", out="resumed")
    assert refused.status == 2 and f"had --batch-size {size}" in refused.text
    resumed = run_cli(*arguments, out="resumed")
    assert (resumed.out / "samples.csv").read_text() == (expected.out / "samples.csv").read_text()


def test_diff_notes_a_surrogate_in_one_run(run_cli, image_directory):
    options = "evaluate", image_directory, "--method", "fgsm"
    before = run_cli(*options, out="before")
    after = run_cli(*options, "--surrogate", get_model_spec(), out="after")
    assert "surrogates differ" in run_cli("diff", before.out, after.out).text


def test_labels_with_a_surrogate(run_cli, image_directory):
    expected = run_cli("evaluate", image_directory, out="scores")
    assert [check["passed"] for check in expected.results["checks"]] == [
        True,
        True,
        None,
        True,
        True,
    ]
    assert "Checks passed" in expected.text and "Many steps beat one" in expected.report
    options = "--model-output", "labels", "--surrogate", get_model_spec(), "--max-queries", "60"
    run = run_cli("evaluate", image_directory, *options)
    assert run.results["budgets"] == expected.results["budgets"]
    assert list(run.results["fooled_by"]) == ["surrogate screen"]
    assert run.results["run"]["forward_passes"] <= 60 * run.results["samples"]
    run = run_cli(
        "evaluate", image_directory, "--surrogate", get_model_spec("create_binary"), out="bad"
    )
    assert run.status == 2 and "--surrogate" in run.text and "2 classes" in run.text
