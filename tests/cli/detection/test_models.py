import json

import pytest
import torch

from thundernna_ext.cli.detection.detector import load_detector
from thundernna_ext.cli.inputs.model_sources import Overrides

from . import factories
from .conftest import compute_reference_metrics, get_model_spec


def list_classes(run):
    return [each["class"] for each in run.results["categories"]]


def test_a_hugging_face_detector(run_detector, run_cli, tmp_path):
    from transformers import YolosImageProcessor

    factories.create_yolos().save_pretrained(tmp_path / "yolos")
    YolosImageProcessor(image_mean=[0.1] * 3, image_std=[0.3] * 3).save_pretrained(
        tmp_path / "yolos"
    )
    spec = f"hf:{tmp_path / 'yolos'}"
    run = run_detector("--model", spec, "--batch-size", 12)
    settings = run.results["settings"]
    assert list_classes(run) == [2, 4, 0] and "by name" in run.text
    assert settings["size"] is None
    assert settings["mean"] + settings["std"] == pytest.approx([0.1] * 3 + [0.3] * 3, abs=1e-5)
    surrogate = load_detector(spec, torch.device("cpu"), Overrides(), Overrides(None, [0.4], [0.2]))
    assert list(surrogate.mean) == pytest.approx(settings["mean"])
    unlabeled = run_cli("evaluate", tmp_path / "in", "--model", spec, out="unlabeled")
    assert unlabeled.status == 2 and "is an object detector" in unlabeled.text
    assert "pass the --mean and --std" in run_detector(factory="create_yolos", out="bare").text


@pytest.mark.parametrize("lines", ["green\nred", "background\ngreen\nred"])
def test_class_names_of_a_torchvision_detector(run_detector, coco, tmp_path, lines):
    del coco["images"][3:]
    (tmp_path / "classes.txt").write_text(lines)
    run = run_detector("--classes", tmp_path / "classes.txt", factory="create_retinanet", eps="0")
    assert list_classes(run) == [2, 1, None] and "AP is 0: blue" in run.text


def test_a_checkpoint_sets_the_class_count(run_detector, coco, tmp_path):
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large as create_model

    del coco["images"][2:], coco["images"][0]
    model = create_model(weights_backbone=None, num_classes=4)
    torch.save({"model": model.state_dict()}, tmp_path / "last.pt")
    spec = "torchvision:ssdlite320_mobilenet_v3_large"
    run = run_detector("--model", spec, "--checkpoint", tmp_path / "last.pt", eps="0")
    assert list_classes(run) == [2, 3] and "weights from last.pt" in run.text


@pytest.mark.parametrize("text", ["nothing\nred\ngreen\nblue", "1,red\n2,green\n3,blue"])
def test_a_list_of_detections_needs_class_names(run_detector, coco, tmp_path, text):
    del coco["images"][4:]
    assert "--classes FILE" in run_detector(factory="create_list_detector").text
    (tmp_path / "classes.txt").write_text(text)
    run = run_detector(
        "--classes", tmp_path / "classes.txt", factory="create_list_detector", eps="0"
    )
    assert list_classes(run) == [1, 2, 3] and run.results["clean_ap50"] > 0.5


def test_size_scales_the_boxes_both_ways(run_detector, coco, tmp_path):
    """At --size 16, a cell covers 24x16 pixels of the original image."""
    for each in coco["annotations"]:
        each["bbox"] = [24, 16, 24, 16]
    run = run_detector("--size", 16)
    detections = json.loads((run.out / "detections-clean.json").read_text())
    expected = {(x, y, 24, 16) for x in (0, 24) for y in (0, 16)}
    assert {tuple(each["bbox"]) for each in detections} == expected
    paths = tmp_path / "instances.json", run.out / "detections-clean.json"
    assert run.results["clean_ap"] == pytest.approx(compute_reference_metrics(*paths)[0])


def test_options_reach_the_attack(run_detector):
    default = run_detector().results
    options = "--score-threshold", 0.9, "--loss", "hide", "--surrogate", get_model_spec()
    strict = run_detector(*options, out="strict").results
    assert strict["clean_ap"] == default["clean_ap"]
    assert 0 < strict["clean_found"] < default["clean_found"]
    assert strict["attack"]["settings"]["loss"] == "hide"
    assert run_detector("--mean", 1, "--std", 1, out="dark").results["clean_found"] == 0


def test_a_classifier_is_refused(run_detector):
    from ..conftest import get_model_spec

    run = run_detector("--model", get_model_spec(), "--size", 8)
    assert run.status == 2 and "need a model that returns boxes" in run.text


@pytest.mark.parametrize(
    ("factory", "has_normalization"),
    [("create_cell_detector", False), ("create_yolos", False), ("create_retinanet", True)],
)
def test_the_fallback_applies_to_a_model_without_normalization(factory, has_normalization):
    fallback = Overrides(None, [0.4], [0.2])
    detector = load_detector(get_model_spec(factory), torch.device("cpu"), Overrides(), fallback)
    assert ((detector.mean, detector.std) == ([0.4], [0.2])) != has_normalization


def test_a_surrogate_gets_mean_and_std(run_detector):
    options = "--mean", 0.4, "--std", 0.2, "--method", "pgd"
    factory = "create_normalized_detector"
    expected = run_detector(*options, factory=factory, out="direct").results
    actual = run_detector(*options, "--surrogate", get_model_spec(factory), factory=factory).results
    assert actual["budgets"][0]["ap"] == expected["budgets"][0]["ap"] < expected["clean_ap"]
