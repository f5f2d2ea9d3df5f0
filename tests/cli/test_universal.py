"""`thundernna universal`."""

import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock

from thundernna_ext import UniversalPerturbation
from thundernna_ext.cli.storage.directory import OutputDirectory
from thundernna_ext.cli.universal import command

from . import factories
from .conftest import IMAGE_COUNT, get_model_spec, load_pixels, read_tree, save_noise

PATCH = ["--norm", "patch", "--eps", "6"]


@pytest.fixture
def run_universal(run_cli, image_directory):
    def run(*arguments, images=image_directory, epochs=2, **options):
        return run_cli("universal", images, "--epochs", epochs, *arguments, **options)

    return run


@pytest.fixture
def fitted_images(monkeypatch):
    """The images that the command passes to `fit_universal`."""
    images = []

    def record_images(model, loader, original=command.fit_universal, **options):
        images.extend(image for batch, _ in loader for image in batch)
        return original(model, loader, **options)

    monkeypatch.setattr(command, "fit_universal", record_images)
    return images


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["--eps", "40/255"], "perturbation.npz"),
        (["--norm", "l2", "--eps", "2", "--target", "7"], "perturbation.npz"),
        ([*PATCH, "--target", "7"], "patch.png"),
    ],
)
def test_the_results_are_those_of_the_file_on_unseen_images(
    run_universal, image_directory, label_table, fitted_images, arguments, name
):
    run = run_universal(*arguments, "--labels", label_table, "--holdout", "0.5", epochs=6)
    assert run.status == 0, run.text
    assert set(read_tree(run.out)) == {name, "results.json", "samples.csv", "report.html"}
    rows, results = run.rows, run.results
    images = torch.cat([load_pixels(image_directory / row["file"]) for row in rows]) / 255
    assert (results["samples"], results["fitted_samples"]) == (len(rows), len(fitted_images))
    assert (
        len(rows) == 10
        and len(torch.cat([images, torch.stack(fitted_images)]).unique(dim=0)) == IMAGE_COUNT
    )

    model, loaded = factories.create_linear(), UniversalPerturbation.load(run.out / name)
    labels, clean = torch.tensor([int(row["label"]) for row in rows]), model(images).argmax(1)
    indices = [int(row["file"][:2]) for row in rows]
    for variant, perturbation in ("fitted", loaded), ("random", loaded.randomize(0)):
        predictions = model(perturbation.apply(images, 0, indices=indices)).argmax(1)
        assert predictions.tolist() == [int(row[f"prediction@{variant}"]) for row in rows]
        is_success = (predictions != labels)[clean == labels]
        if "--target" in arguments:
            is_success = (predictions == 7)[(clean != 7) & (labels != 7)]
        score = results["holdout"][variant]
        assert (score["succeeded"], score["attacked"]) == (is_success.sum(), len(is_success))
        assert (
            f"{score['success_rate']:.1%}" in run.text
            and f"{score['success_rate']:.1%}" in run.report
        )
    assert results["holdout"]["fitted"]["succeeded"] > results["holdout"]["random"]["succeeded"]
    assert ("fitted_transformed" in results["holdout"]) == (name == "patch.png")


def test_the_seed_decides_the_files(run_universal):
    first, second, other = (
        read_tree(run_universal(*PATCH, *arguments, out=f"out{index}").out)
        for index, arguments in enumerate([[], [], ["--seed", "1"]])
    )
    for name in "patch.png", "samples.csv":
        assert first[name] == second[name] != other[name]


def test_copies_of_a_file_are_never_on_both_sides(run_universal, image_directory):
    for path in list(image_directory.iterdir()):
        shutil.copy(path, image_directory / f"copy{path.name}")
    files = [row["file"].removeprefix("copy") for row in run_universal().rows]
    assert len(files) == 2 * len(set(files)) == 8


def test_an_unreadable_image_is_skipped(run_universal, image_directory):
    (image_directory / "broken.png").write_bytes(b"")
    run = run_universal()
    assert run.status == 3 and "Skipped broken.png" in run.text
    assert run.results["samples"] + run.results["fitted_samples"] == IMAGE_COUNT


def test_an_archive_of_gray_images_gives_a_gray_patch(run_universal, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (10, 8, 8), dtype=np.uint8)
    np.savez_compressed(tmp_path / "data.npz", images=pixels)
    run = run_universal(
        *PATCH, "--model", get_model_spec("create_gray"), images=tmp_path / "data.npz"
    )
    assert run.status == 0 and load_pixels(run.out / "patch.png").shape == (1, 1, 6, 6)


def test_images_of_two_sizes_need_a_patch(run_universal, image_directory):
    save_noise(image_directory / "wide.png", size=(7, 12))
    assert "00.png is 8x8 and wide.png is 7x12; pass --size" in run_universal().text
    assert "7x12 images, such as wide.png" in run_universal("--norm", "patch", eps="8").text
    assert run_universal(*PATCH).status == 0


def test_a_masked_gradient_is_a_note(run_universal):
    run = run_universal("--model", get_model_spec("create_constant"))
    assert run.status == 0 and "nothing was fitted" in run.text
    assert any("nothing was fitted" in note for note in run.results["notes"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--norm", "l1"], "norm='l1' is unknown"),
        (["--norm", "patch"], "whole number"),
        (["--eps", "0"], "above 0"),
        (["--eps", "10"], "did you mean 10/255"),
        (["--holdout", "0"], "no image to score"),
        (["--holdout", "1"], "no image to fit"),
        (["--target", "12"], "not one of the model's 12 classes"),
        (["--model", get_model_spec("create_indices")], "labels only"),
    ],
)
def test_bad_input_writes_nothing(run_universal, arguments, message):
    run = run_universal(*arguments)
    assert run.status == 2 and message in run.text and not run.out.exists()


def test_one_image_cannot_be_split(run_universal, image_directory):
    assert "at least 2 distinct" in run_universal(images=image_directory / "00.png").text


def test_earlier_results_need_overwrite(run_universal):
    earlier = read_tree(run_universal(*PATCH).out)
    run = run_universal()
    assert run.status == 2 and "--overwrite" in run.text and read_tree(run.out) == earlier
    assert (
        read_tree(run_universal(*PATCH, "--seed", "1", "--overwrite").out)["patch.png"]
        != earlier["patch.png"]
    )
    assert "patch.png" not in read_tree(run_universal("--overwrite").out)


@pytest.mark.parametrize("arguments", [[*PATCH, "--seed", "1"], []])
def test_a_failed_publication_keeps_the_earlier_results(run_universal, monkeypatch, arguments):
    def fail_to_rename(*_):
        raise OSError("No space left on device")

    earlier = read_tree(run_universal(*PATCH).out)
    monkeypatch.setattr(OutputDirectory, "_rename", fail_to_rename)
    run = run_universal(*arguments, "--overwrite")
    shutil.rmtree(run.out / ".progress")
    assert run.status == 2 and read_tree(run.out) == earlier


def test_a_file_of_the_user_is_never_replaced(run_universal):
    output_directory = run_universal(*PATCH).out
    content = save_noise(output_directory / "patch.png").read_bytes()
    assert "move it" in run_universal(*PATCH, "--overwrite").text
    assert read_tree(run_universal("--overwrite").out)["patch.png"] == content


def test_a_patch_beside_the_images_is_an_output_for_every_command(
    run_universal, run_cli, image_directory
):
    earlier = read_tree(image_directory)
    assert run_universal(*PATCH, out="in").status == 0
    assert "21 images" in run_universal(*PATCH, "--overwrite", out="in").text
    run = run_cli("evaluate", image_directory, "--method", "fgsm", "--overwrite", out="in")
    assert run.results["samples"] == 21 and not (image_directory / "patch.png").exists()
    assert earlier.items() <= read_tree(image_directory).items()


def test_another_run_keeps_its_directory(run_universal, run_with_hook, image_directory):
    output_directory = run_with_hook("evaluate", image_directory, "--method", "fgsm").out
    earlier = read_tree(output_directory)
    assert "interrupted run" in run_universal().text and read_tree(output_directory) == earlier
    with FileLock(output_directory / ".progress" / "lock"):
        assert "locked by another run" in run_universal("--overwrite").text
