import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.ranks import run_on_two_ranks
from thundernna_ext.cli.detection import command

from ..conftest import load_pixels, read_tree
from .conftest import IMAGE_COUNT, compute_reference_metrics, get_model_spec

METRICS = "ap", "ap50", "recall"


def test_ap_equals_the_reference_evaluators(run_detector, tmp_path):
    run = run_detector("--eps", "20/255", "4/255")
    results = run.results
    assert run.status == 0
    figures = {"clean": [results[f"clean_{name}"] for name in METRICS]}
    for name, budget in zip(["4_255", "20_255"], results["budgets"], strict=True):
        figures[name] = [budget[metric] for metric in METRICS]
    for name, actual in figures.items():
        for objects in tmp_path / "instances.json", run.out / "ground-truth.json":
            expected = compute_reference_metrics(objects, run.out / f"detections-{name}.json")
            assert actual == pytest.approx(expected, abs=1e-12)
    assert 1 > figures["clean"][0] > figures["4_255"][0] > figures["20_255"][0] > 0
    assert (results["samples"], results["objects"]) == (IMAGE_COUNT, 3 * IMAGE_COUNT - 4)
    assert sum(int(row["found@clean"]) for row in run.rows) == results["clean_found"]


def test_inverted_boxes_count_as_in_the_reference_evaluator(run_detector):
    run = run_detector(factory="create_inverted_box_detector", eps="0")
    paths = run.out / "ground-truth.json", run.out / "detections-clean.json"
    assert run.results["clean_ap"] == pytest.approx(compute_reference_metrics(*paths)[0], abs=1e-12)


def test_fastestdet_on_coco(run_cli, data_dir):
    photos, model = data_dir / "coco", get_model_spec("create_fastestdet")
    arguments = "--labels", photos / "instances.json", "--model", model, "--size", 352
    run = run_cli("evaluate", photos, *arguments, eps="0")
    expected = compute_reference_metrics(arguments[1], run.out / "detections-clean.json")[0]
    assert run.results["clean_ap"] == pytest.approx(expected, abs=1e-12)
    assert expected == pytest.approx(0.217, abs=0.005)


def test_two_processes_write_the_same_files(run_detector, tmp_path):
    single = run_detector()
    words = ["evaluate", tmp_path / "in", "--labels", tmp_path / "instances.json"]
    words += ["--model", get_model_spec(), "--eps", "4/255", "--steps", "2", "--device", "cpu"]
    run_on_two_ranks("thundernna_ext.cli", *words, "--out", tmp_path / "two")
    results = json.loads((tmp_path / "two" / "results.json").read_text())
    assert results["run"]["processes"] == 2
    for key in "clean_ap", "budgets", "files":
        assert results[key] == single.results[key]


def test_an_interrupted_run_resumes_unless_a_box_changed(run_detector, coco, monkeypatch):
    expected, first_indices = run_detector(out="whole"), []

    def attack_batch(job, batch, original=command.attack_batch):
        first_indices.append(min(batch))
        if first_indices == [0, 4, 8]:
            raise KeyboardInterrupt
        return original(job, batch)

    monkeypatch.setattr(command, "attack_batch", attack_batch)
    assert run_detector("--batch-size", 4).status == 130
    coco["annotations"][-1]["bbox"][3] += 1
    assert "differs in: annotations" in run_detector().text
    coco["annotations"][-1]["bbox"][3] -= 1
    resumed = run_detector()
    assert first_indices == [0, 4, 8, 8]
    assert resumed.results["files"] == expected.results["files"]
    assert resumed.report.count("<img") == expected.report.count("<img") == 8


def test_overwrite_replaces_the_coco_files_but_no_file_of_the_user(run_detector):
    first = run_detector()
    assert run_detector("--overwrite", eps="2/255").status == 0
    assert not (first.out / "detections-4_255.json").exists()
    (first.out / "ground-truth.json").write_text("edited")
    before = read_tree(first.out)
    refused = run_detector("--overwrite")
    assert refused.status == 2 and "ground-truth.json" in refused.text
    assert read_tree(first.out) == before


def test_the_gate_follows_the_order_of_eps(run_detector):
    run = run_detector("--eps", "20/255", "0", "--fail-under", 0.9, 0.1, "--fail-under-clean", 0.1)
    checks, budgets = run.results["fail_under"], run.results["budgets"]
    assert run.status == 1 and "FAIL: AP at 20/255" in run.text
    assert [each["passed"] for each in checks] == [False, True, True]
    assert [each["ap"] for each in checks] == [each["ap"] for each in (*budgets[::-1], budgets[0])]


def test_unreadable_images_count_as_missed_in_the_gate(run_detector, tmp_path):
    for index in range(4, IMAGE_COUNT):
        (tmp_path / "in" / f"photo{index:02}.png").write_bytes(b"")
    first = run_detector()
    assert (first.status, len(first.results["skipped"])) == (3, IMAGE_COUNT - 4)
    limits = 0.9 * first.results["budgets"][0]["ap"], 0.9 * first.results["clean_ap"]
    gated = run_detector("--fail-under", limits[0], "--fail-under-clean", limits[1], out="gated")
    assert gated.status == 1
    assert [each["passed"] for each in gated.results["fail_under"]] == [False, False]


def test_saved_images_are_within_the_budget(run_detector, tmp_path):
    run = run_detector("--save-images")
    distances = [
        abs(np.load(run.out / row["adversarial_file"]) - original.numpy() / 255).max()
        for row in run.rows
        for original in load_pixels(tmp_path / "in" / row["file"])
    ]
    assert max(distances) == pytest.approx(4 / 255, abs=1e-6)


def test_the_examples_are_the_first_images_of_any_size(run_detector, coco, tmp_path):
    for entry in coco["images"][::2]:
        path, entry["width"] = tmp_path / "in" / entry["file_name"], 56
        with Image.open(path) as file:
            file.crop((0, 0, 56, 32)).save(path)
    run = run_detector("--batch-size", IMAGE_COUNT, eps="0")
    expected = [row["file"] for row in run.rows if int(row["found@clean"])][:4]
    assert re.findall("<h3>(photo.*?)</h3>", run.report) == expected


def test_no_examples_leaves_out_pictures_and_file_names(run_detector, coco, tmp_path):
    (tmp_path / "in" / "photo03.png").write_bytes(b"")
    coco["images"][4]["file_name"] = "photo99"
    coco["categories"][0]["name"] = "<red>"
    public, private = run_detector(), run_detector("--no-examples", out="private")
    for text in "<img", "photo03", "photo04", "photo99", 'class="box found"':
        assert text in public.report and text not in private.report
    assert "<red>" not in public.report and "&lt;red&gt;" in public.report


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ([], {"command": "attack"}, "takes classifiers only"),
        ([], {"command": "universal"}, "takes classifiers only"),
        ([], {"eps": None}, "requires --eps"),
        (["--threat", "l2:1"], {"eps": None}, "--threat does not apply"),
        (["--resize", 40], {}, "--resize does not apply"),
        (["--method", "cascade"], {}, "overstate AP"),
        (["--method", "decision"], {}, "does not aim at AP"),
        (["--loss", "ce"], {}, "mislabel"),
        (["--model", "timm:resnet18"], {}, "need a detector"),
        (["--model", "torchvision:resnet18"], {}, "has no detector"),
        (["--nms-threshold", 0.3], {"factory": "create_retinanet"}, "leave out --nms-threshold"),
    ],
)
def test_options_that_do_not_apply(run_detector, arguments, options, expected):
    run = run_detector(*arguments, **options)
    assert run.status == 2 and expected in run.text
    assert not run.out.exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--score-threshold", 0.3],
        ["--model", "torchvision:ssd300_vgg16"],
        ["--model", get_model_spec()],
        ["--model", get_model_spec("create_retinanet")],
    ],
)
def test_a_detector_without_annotations(run_cli, coco, tmp_path, arguments):
    run = run_cli("evaluate", tmp_path / "in", *arguments)
    assert run.status == 2 and "--labels instances.json" in run.text


@pytest.mark.parametrize(
    ("expression", "expected_status"),
    [
        ("boxes * 0.5, scores", 2),
        ("boxes, scores.flip(2)", 2),
        ("boxes.flip(1), scores.flip(1)", 0),
    ],
)
def test_resuming_compares_boxes_and_classes_but_not_their_order(
    run_detector, tmp_path, monkeypatch, expression, expected_status
):
    def run_model(expression):
        (tmp_path / "net.py").write_text(
            "from tests.detectors import CellDetector\n"
            "def create(model=CellDetector()):\n"
            f"    return lambda images: (lambda boxes, scores: ({expression}))(*model(images))"
        )
        return run_detector("--model", f"{tmp_path / 'net.py'}:create", "--batch-size", 6, eps="0")

    def attack_batch(job, batch, original=command.attack_batch):
        if min(batch) > 0:
            raise KeyboardInterrupt
        return original(job, batch)

    with monkeypatch.context() as patch:
        patch.setattr(command, "attack_batch", attack_batch)
        assert run_model("boxes, scores").status == 130
    run = run_model(expression)
    assert run.status == expected_status
    assert ("the model's outputs" if expected_status else "Resuming") in run.text
