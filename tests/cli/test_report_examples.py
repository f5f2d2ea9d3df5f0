"""Which pictures a report shows, and what `--no-examples` removes."""

import html
import json
import re
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from thundernna_ext.cli.reporting.privacy import redact_note
from thundernna_ext.cli.reporting.selection import EXAMPLE_COUNT, ExampleQuota, select_diverse

from . import factories
from .conftest import ONE_STEP, get_model_spec, predict_class, save_noise

FOOL_ALL = [*ONE_STEP, "--eps", "64/255"]
COMMANDS = {
    "evaluate": ["evaluate", *FOOL_ALL],
    "distances": ["evaluate"],
    "threats": ["evaluate", *ONE_STEP, "--threat", "linf:64/255", "l2:3"],
    "attack": ["attack", "--eps", "64/255"],
    "compare": ["compare", "--normalized-eps", "0.3", "--eps"],
    "universal": ["universal", "--eps", "96/255", "--holdout", "0.8", "--epochs", "3"],
}


@pytest.fixture
def sorted_directory(tmp_path):
    """Six classes, whose first has the first 10 images."""
    seeds = {predict_class(save_noise(tmp_path / "probe.png", seed)): seed for seed in range(30)}
    for position, label in enumerate(sorted(seeds, key=str)[:EXAMPLE_COUNT]):
        for index in range(2 if position else 10):
            path = save_noise(tmp_path / f"sorted/{label}/secret{index}.png", seeds[label])
            path.write_bytes(path.read_bytes() + bytes(index))  # `universal` groups exact copies.
    return tmp_path / "sorted"


def list_pictured_classes(report):
    return re.findall(r"(?:Original|\.png)<br><b>(\d+)</b>", report)


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.integers(0, 8), max_size=60), st.booleans(), st.integers(1, 3))
def test_quota_is_bounded_and_loses_no_diversity(labels, is_sorted, rank_count):
    labels, admitted = sorted(labels) if is_sorted else labels, []
    for rank in range(rank_count):
        shard = list(filter(ExampleQuota().admit_label, labels[rank::rank_count]))
        assert len(shard) <= 14
        admitted += shard
    actual, expected = (Counter(select_diverse(each, int)) for each in (admitted, labels))
    assert len(actual) == min(len(set(labels)), EXAMPLE_COUNT)
    assert actual.total() == expected.total()
    assert rank_count > 1 or sorted(actual.values()) == sorted(expected.values())


@pytest.mark.parametrize(
    ("name", "class_count"),
    [*dict.fromkeys(["evaluate", "distances", "attack"], 6).items(), ("threats", 4)],
)
def test_sorted_images_give_pictures_of_different_classes(
    run_cli, sorted_directory, name, class_count
):
    command, *options = COMMANDS[name]
    run = run_cli(command, sorted_directory, *options, "--batch-size", "4", eps=None)
    classes = list_pictured_classes(run.report)
    assert len(classes) == len(set(classes)) == class_count
    assert run.report.index('class="finding"') < run.report.index("<img") < run.report.index("<svg")


def test_compare_and_universal_picture_different_classes(run_cli, sorted_directory):
    run = run_cli("compare", sorted_directory, *COMMANDS["compare"][1:], out="compare")
    assert len(set(list_pictured_classes(run.report))) == 3
    run = run_cli("universal", sorted_directory, *COMMANDS["universal"][1:])
    fooled = {row["label"] for row in run.rows if row["prediction@fitted"] != row["label"]}
    assert set(list_pictured_classes(run.report)) == fooled and len(fooled) > 2


def test_a_resumed_run_pictures_every_class(run_cli, run_with_hook, sorted_directory):
    arguments = "evaluate", sorted_directory, *FOOL_ALL
    assert run_with_hook(*arguments).status == 130
    assert len(set(list_pictured_classes(run_cli(*arguments).report))) == EXAMPLE_COUNT


@pytest.mark.parametrize("name", COMMANDS)
def test_no_examples_leaves_out_every_picture_and_file_name(run_cli, sorted_directory, name):
    first = min(sorted_directory.glob("*/*.png"))
    first.with_name("secret-empty.png").touch()
    first.with_name("secret-link.png").symlink_to(first)
    save_noise(sorted_directory / "secret (unlabeled).png")
    command, *options = COMMANDS[name]
    run = run_cli(command, sorted_directory, *options, "--no-examples", eps=None)
    assert run.status == 3 and "secret" in json.dumps(run.results["notes"])
    assert not re.search("secret|<img|data:image", run.report)
    assert "Skipped files: 1" in run.report and run.report.count("and so left out: 1.") == 2


def test_no_examples_hides_what_an_earlier_command_stored(
    run_cli, run_with_hook, image_directory, tmp_path
):
    rows = [f"{path.stem},{predict_class(path)}" for path in sorted(image_directory.iterdir())[1:]]
    (tmp_path / "secret.csv").write_text("\n".join(["file,label", *rows, "secret-row,1"]))
    arguments = "evaluate", image_directory, "--labels", tmp_path / "secret.csv", *ONE_STEP
    assert run_with_hook(*arguments, out="secret-before").status == 130
    before = run_cli(*arguments, "--no-examples", out="secret-before")
    after = run_cli(*arguments, "--model", get_model_spec("create_retrained"), out="secret-after")
    shown = run_cli("diff", before.out, after.out, out="shown")
    hidden = run_cli("diff", before.out, after.out, "--no-examples")
    assert "Images that changed" in shown.report and "secret-row" in html.unescape(shown.report)
    for run in before, hidden:
        assert not re.search(r"secret|\.png|<img", run.report)
        assert "Rows of the label table with no image" in run.report


def test_an_unknown_note_that_names_an_image_is_withheld():
    assert "cat" not in redact_note("A later release warns of (cat.JPG).")
    assert redact_note("The directory cats is not used as a class.").startswith("A directory is")
    assert redact_note("Accuracy is 0.5, near chance.") == "Accuracy is 0.5, near chance."


@pytest.mark.parametrize(("factory", "has_scores"), [("create_linear", 1), ("create_indices", 0)])
def test_only_a_model_with_scores_has_a_confidence(run_cli, image_directory, factory, has_scores):
    options = "--model", get_model_spec(factory), "--method", "decision", "--steps", "30"
    report = run_cli("evaluate", image_directory, *options, eps="64/255").report
    captions = re.findall(r"Attacked<br>.*", report)
    assert {"%" in caption for caption in captions} == {bool(has_scores)}


def test_no_examples_hides_the_checkpoint_name(run_cli, image_directory, tmp_path):
    torch.save(factories.create_linear().state_dict(), path := tmp_path / "secret (1); a.pt")
    run = run_cli("evaluate", image_directory, *ONE_STEP, "--checkpoint", path, "--no-examples")
    assert path.name in run.results["preprocessing"]
    for report in run.report, run_cli("diff", run.out, run.out, "--no-examples", out="diff").report:
        assert "secret" not in report and "weights from a checkpoint" in report
