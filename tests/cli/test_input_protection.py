"""A run never deletes or replaces its own inputs, however they are reached."""

import itertools
import os
import shutil

import numpy as np
import pytest

from thundernna_ext.cli.storage.directory import OutputDirectory

from . import factories
from .conftest import ONE_STEP, load_directory, read_tree, save_noise


@pytest.fixture
def saved(run_cli, image_directory):
    """The images/ directory of a finished attack in the default output directory."""
    return run_cli("attack", image_directory).out / "images"


@pytest.fixture
def assert_refused(run_cli, tmp_path):
    def run_and_compare(*arguments, message="both read and replaced"):
        before = read_tree(tmp_path)
        run = run_cli(*arguments, "--overwrite")
        assert (run.status, read_tree(tmp_path)) == (2, before) and message in run.text

    return run_and_compare


def create_link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


@pytest.mark.parametrize("command", ["attack", "evaluate"])
@pytest.mark.parametrize(
    "links",
    [
        {"links/x.png": "../out/images/03.png"},
        {"links/x.png": "../first.png", "first.png": "second", "second": "out/images/03.png"},
        {"links/all": "../out/images"},
        {"links/x.png": "../alias/images/03.png", "alias": "out"},
        {"links": "out/images"},
    ],
)
def test_links_to_saved_images_are_refused(assert_refused, saved, tmp_path, command, links):
    for name, target in links.items():
        create_link(tmp_path / name, target)
    assert_refused(command, tmp_path / "links", "--no-labels", *ONE_STEP)


def test_link_that_the_input_passes_through_is_kept(assert_refused, saved, tmp_path):
    create_link(saved / "03.png", (saved / "03.png").rename(tmp_path / "moved.png"))
    create_link(tmp_path / "links/x.png", saved / "03.png")
    assert_refused("attack", tmp_path / "links")


def test_single_saved_image_is_refused(assert_refused, saved, tmp_path):
    assert_refused("attack", saved / "03.png")
    assert_refused("attack", create_link(tmp_path / "x.png", saved / "03.png"))


def test_earlier_samples_as_labels_are_refused(assert_refused, saved, image_directory, tmp_path):
    table = create_link(tmp_path / "table.csv", saved.parent / "samples.csv")
    assert_refused("attack", image_directory, "--labels", table)


@pytest.mark.parametrize("option", ["archive", "--labels", "--classes", "--model", "--transfer-to"])
@pytest.mark.parametrize("directory_name", ["staged", "committed"])
def test_inputs_in_the_progress_directory_are_refused(
    assert_refused, image_directory, label_table, tmp_path, option, directory_name
):
    directory = tmp_path / "out/.progress" / directory_name
    directory.mkdir(parents=True)
    np.savez(directory / "data.npz", images=load_directory(image_directory))
    (directory / "classes.txt").write_text("\n".join("abcdefghijkl"))
    values = {
        "--labels": shutil.copy(label_table, directory),
        "--classes": directory / "classes.txt",
    }
    value = values.get(option, f"{shutil.copy(factories.__file__, directory)}:create_linear")
    arguments = (
        [directory / "data.npz"] if option == "archive" else [image_directory, option, value]
    )
    assert_refused("attack", *arguments)


def test_saving_through_a_directory_link_never_replaces_inputs(assert_refused, saved, tmp_path):
    save_noise(tmp_path / "classes/3/x.png")
    create_link(saved / "3", tmp_path / "classes/3")
    assert_refused("attack", tmp_path / "classes", message="images/3/x.png")


def test_images_of_an_uncommitted_transaction_are_refused(
    assert_refused, run_cli, image_directory, tmp_path, monkeypatch
):
    counter = itertools.count()

    def rename(*arguments, original=OutputDirectory._rename):
        if next(counter):  # Only images/ is published, and the rollback does not run.
            raise KeyboardInterrupt
        original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(OutputDirectory, "_rename", rename)
        out = run_cli("attack", image_directory).out
    create_link(tmp_path / "links/x.png", out / "images/03.png")
    assert_refused("attack", tmp_path / "links")


def test_diff_keeps_the_samples_that_it_reads(assert_refused, saved, tmp_path):
    create_link(tmp_path / "copy/samples.csv", saved.parent / "samples.csv")
    shutil.copy(saved.parent / "results.json", tmp_path / "copy")
    assert_refused("diff", tmp_path / "copy", tmp_path / "copy")


def test_inputs_that_survive_are_accepted(run_cli, saved, tmp_path, label_table):
    shutil.copytree(saved, tmp_path / "hard_links", copy_function=os.link)
    table, model = (shutil.copy(path, saved.parent) for path in (label_table, factories.__file__))
    before = read_tree(tmp_path / "hard_links")
    create_link(tmp_path / "hard_links/cycle.png", "cycle.png")
    options = "--labels", table, "--model", f"{model}:create_linear", "--overwrite"
    assert run_cli("attack", tmp_path / "hard_links", *options).results["samples"] == 21
    assert read_tree(tmp_path / "hard_links") == before
    assert os.path.exists(table) and os.path.exists(model)
