import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from thundernna_ext import evaluate
from thundernna_ext.cli.arguments import parse_budget

from . import factories
from .conftest import (
    IMAGE_COUNT,
    ONE_STEP,
    get_model_spec,
    load_directory,
    load_pixels,
    predict_class,
    read_tree,
    save_noise,
)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "thundernna_ext.cli", "attack", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--eps" in run.stdout
    assert not re.search(r"\| +(torch|numpy|PIL)$", run.stderr, re.MULTILINE)


def test_budgets_are_numbers_or_fractions(run_cli, image_directory):
    assert list(map(parse_budget, ["4/255", "0.25/255", "0.3"])) == [4 / 255, 0.25 / 255, 0.3]
    for text in ("1/0", "nan", "four", "4/"):
        run = run_cli("attack", image_directory, eps=text)
        assert run.status == 2 and "write it as 4/255" in run.text


@pytest.mark.parametrize(
    ("options", "order", "levels"),
    [
        (["--eps", "4/255"], torch.inf, 4),
        (["--eps", "0.01", "--method", "pgd", "--early-stop"], torch.inf, 2),
        (["--eps", "0.15", "--norm", "l2", "--steps", "3"], 2, 0.15 * 255),
        (["--eps", "1", "--norm", "l1", "--method", "apgd", "--steps", "5"], 1, 255),
        (["--method", "cascade", "--steps", "5"], torch.inf, 4),
        (["--method", "square", "--steps", "50"], torch.inf, 4),
        (["--method", "fab", "--steps", "3"], torch.inf, 4),
        (["--method", "transfer", "--steps", "3"], torch.inf, 4),
    ],
)
def test_saved_images_keep_their_budget_and_verdict(
    run_cli, image_directory, label_table, device, options, order, levels
):
    run = run_cli("attack", image_directory, "--labels", label_table, "--device", device, *options)
    assert run.status == 0
    for row in run.rows:
        saved = run.out / row["adversarial_file"]
        perturbation = load_pixels(saved).double() - load_pixels(image_directory / row["file"])
        assert torch.linalg.vector_norm(perturbation, order) <= levels
        assert predict_class(saved) == int(row["adversarial_prediction"])
        assert (predict_class(saved) == int(row["label"])) == (row["verdict"] == "robust")
    verdicts = [row["verdict"] for row in run.rows]
    assert set(verdicts) == {"wrong", "fooled", "robust"}
    assert run.results["budgets"][0]["accuracy"] == verdicts.count("robust") / IMAGE_COUNT
    names = {path.name for path in run.out.iterdir()}
    assert names == {"images", "report.html", "results.json", "samples.csv"}


def test_evaluate_agrees_with_the_library(run_cli, image_directory):
    options = ["--steps", "10", "--precision", "full", "--mean", "0.1", "--std", "0.8"]
    options += ["--eps", "4/255", "0.25/255", "--batch-size", "8"]
    run = run_cli("evaluate", image_directory, *options)
    expected = evaluate(
        factories.create_linear(),
        [load_directory(image_directory) / 255],
        budgets=[0.25 / 255, 4 / 255],
        steps=10,
        precision="full",
        mean=0.1,
        std=0.8,
    )
    results = run.results
    assert (run.status, results["format"], results["samples"], results["seed"]) == (0, 1, 21, 0)
    assert {each["eps"]: each["accuracy"] for each in results["budgets"]} == expected.accuracy
    assert results["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert sum(row["verdict@4/255"] == "robust" for row in run.rows) == expected.robust[4 / 255]
    assert sum(results["fooled_by"].values()) == expected.fooled[4 / 255]
    assert expected.format_table() in run.text
    assert results["attack"]["estimates_robustness"] and "Robustness report" in run.report
    assert not (run.out / "images").exists()


def test_saved_arrays_reload_with_their_verdict_below_one_level(
    run_cli, image_directory, label_table
):
    options = ["--labels", label_table, "--eps", "0.9/255", "2.5/255", *ONE_STEP]
    run = run_cli("evaluate", image_directory, *options, "--save-images")
    assert any(row["verdict@0.9/255"] == "fooled" for row in run.rows)
    for row in run.rows:
        saved = torch.from_numpy(np.load(run.out / row["adversarial_file"]))[None]
        original = load_pixels(image_directory / row["file"]) / 255
        eps = (0.9 if row["verdict@0.9/255"] == "fooled" else 2.5) / 255
        assert (saved.double() - original).abs().max() <= eps
        prediction = int(factories.create_linear()(saved).argmax())
        assert prediction == int(row["adversarial_prediction"])
        assert (prediction == int(row["label"])) == (row["verdict"] == "robust")
    reloaded = run_cli("evaluate", run.out / "images", *options, out="reloaded")
    assert [row["prediction"] for row in reloaded.rows] == [
        row["adversarial_prediction"] for row in run.rows
    ]


def test_target_is_reached_and_counted(run_cli, image_directory, label_table):
    options = ["--labels", label_table, "--method", "pgd", "--target", "3"]
    run = run_cli("attack", image_directory, *options, eps="24/255")
    attacked = [row for row in run.rows if "3" not in (row["label"], row["prediction"])]
    reached = sum(predict_class(run.out / row["adversarial_file"]) == 3 for row in attacked)
    target = run.results["target"]
    assert (target["class"], target["attacked"], target["succeeded"]) == (3, len(attacked), reached)
    assert reached > len(attacked) / 2
    assert f"on {reached} of the {len(attacked)} images" in run.text


def test_transfer_reports_the_other_model_on_the_saved_images(run_cli, image_directory):
    spec, other = get_model_spec("create_retrained"), factories.create_retrained()
    run = run_cli("attack", image_directory, "--transfer-to", spec, eps="16/255")
    for row in run.rows:
        clean, saved = image_directory / row["file"], run.out / row["adversarial_file"]
        assert int(row[f"prediction@{spec}"]) == predict_class(clean, other)
        assert int(row[f"adversarial_prediction@{spec}"]) == predict_class(saved, other)
    correct_count = sum(row[f"adversarial_prediction@{spec}"] == row["label"] for row in run.rows)
    (transfer,) = run.results["transfer"]
    assert transfer["accuracy"] == correct_count / IMAGE_COUNT < transfer["clean_accuracy"]
    assert "Transfer to other models" in run.report


def test_compare_runs_four_attacks_in_both_spaces(run_cli, image_directory, device):
    options = ["--mean", "0.5", "--std", "0.25", "--normalized-eps", "0.1", "0.5"]
    run = run_cli("compare", image_directory, *options, "--precision", "full", "--device", device)
    actual = {(each["method"], each["space"], each["eps"]): each for each in run.results["budgets"]}
    model, images = factories.create_linear(), load_directory(image_directory) / 255
    for method in ("thundernna", "fgsm", "pgd", "second_order"):
        common = {"method": method, "precision": "full"}
        normalized = evaluate(model, [images * 4 - 2], budgets=[0.1, 0.5], bounds=None, **common)
        pixels = evaluate(model, [images], budgets=4 / 255, mean=0.5, std=0.25, **common)
        for space, expected in ("normalized", normalized), ("pixels", pixels):
            for eps, fooled_count in expected.fooled.items():
                assert actual.pop((method, space, eps))["fooled"] == fooled_count > 0
        assert run.results["seconds_per_50"][method] > 0
    assert not actual
    assert run.report.count("<svg") == 2 and run.report.count("<img") == 4 * 3 * 3
    assert len(run.rows) == IMAGE_COUNT and "verdict@pgd:normalized:0.1" in run.rows[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--eps", "8"], "8/255"),
        (["--eps", "0.25/255"], "level"),
        (["--method", "cw"], "pgd"),
        (["--model", "resnet18"], "timm:NAME"),
        (["--model", "timm:no_such_net"], "no_such_net"),
        (["--model", "torchvision:no_such_net"], "no classifier"),
        (["--model", "torchvision:resnet18.V9"], "IMAGENET1K_V1"),
        (["--model", "absent.py:build"], "no model file"),
        (["--model", get_model_spec("absent")], "no function 'absent'"),
        (["--model", get_model_spec("create_tuple")], "not tuple"),
        (["--model", get_model_spec("create_fixed_size")], "--size"),
        (["--model", get_model_spec("raise_key_error")], "in raise_key_error"),
        (["--model", get_model_spec("create_gray"), "--model", get_model_spec()], "more than once"),
        (["--eps", "1/255", "--eps", "2/255"], "more than once"),
        (["--labels", "absent.csv"], "no file absent.csv"),
        (["--mean", "0.5"], "--std"),
        (["--device", "abacus"], "--device cpu"),
        (["--target", "12"], "from 0 to 11"),
        (["--transfer-to", get_model_spec("create_binary")], "has 2 classes"),
        (["--split", "test"], ".npz"),
    ],
)
def test_bad_input_is_named_and_loses_nothing(run_cli, image_directory, arguments, message):
    before = read_tree(run_cli("attack", image_directory / "00.png").out)
    run = run_cli("attack", image_directory, "--overwrite", *arguments)
    assert run.status == 2 and message in run.text
    assert read_tree(run.out) == before


def test_no_readable_image_is_an_error_that_creates_nothing(run_cli, tmp_path):
    assert "no directory" in run_cli("attack", tmp_path / "absent").text
    assert "no images" in run_cli("attack", tmp_path).text
    (tmp_path / "empty.png").touch()
    assert "empty.png: empty" in run_cli("attack", tmp_path, out="new/out").text
    assert not (tmp_path / "new").exists()


def test_single_image_and_mixed_sizes(run_cli, image_directory):
    assert run_cli("attack", image_directory / "03.png", out="one").results["samples"] == 1
    save_noise(image_directory / "05.png", size=(12, 20))
    run = run_cli("attack", image_directory)
    assert load_pixels(run.out / "images/05.png").shape == (1, 3, 12, 20)
    assert [row["file"] for row in run.rows] == [f"{index:02}.png" for index in range(IMAGE_COUNT)]
    options = ["--model", get_model_spec("create_fixed_size"), "--size", "4"]
    run = run_cli("attack", image_directory, *options, out="fixed")
    assert load_pixels(run.out / "images/05.png").shape == (1, 3, 4, 4)
