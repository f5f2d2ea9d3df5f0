"""A checkpoint that timm's own code writes must give what timm's own validation gives."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import timm.optim
import timm.utils
import torch
from PIL import Image
from timm.data import create_dataset, create_loader, resolve_data_config

from .conftest import ONE_STEP

# Natural order, which differs from lexicographic order in both digits and case.
CLASS_NAMES = ["ant", "Bee", "part2", "part10"]
TRAIN_DEFAULTS = {
    **dict.fromkeys(["img_size", "in_chans", "input_size", "crop_pct", "mean", "std", "gp"]),
    **dict.fromkeys(["dataset", "class_map", "interpolation"], ""),
    "model_kwargs": {},
    "model": "test_resnet",
    "num_classes": 4,
}


def save_images(root, names=CLASS_NAMES, size=(40, 52)):
    """Noise whose mean color depends on the class, weakly enough to leave errors."""
    generator = np.random.default_rng(0)
    for name in names:
        (root / name).mkdir(parents=True)
        color = generator.normal(128, 25, 3)
        for index in range(10):
            pixels = generator.normal(color + generator.normal(0, 15, 3), 50, (*size, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name / f"{index}.png")
    return root


def create_model(args):
    options = {"num_classes": args.num_classes, "in_chans": args.in_chans, "global_pool": args.gp}
    if "vit" in args.model:
        options["img_size"] = args.img_size
    return timm.create_model(args.model, **options | args.model_kwargs)


def create_validation_loader(root, args, model):
    config = resolve_data_config(vars(args), model=model)
    mode = "L" if args.in_chans == 1 else "RGB"
    dataset = create_dataset("", str(root), input_img_mode=mode)
    options = {"use_prefetcher": False, "num_workers": 0, "persistent_workers": False}
    return create_loader(dataset, batch_size=40, device=torch.device("cpu"), **config, **options)


def train_checkpoint(root, step_count=8, **options):
    torch.manual_seed(0)
    args = Namespace(**TRAIN_DEFAULTS | options)
    model = create_model(args)
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", lr=3e-3)
    ema = timm.utils.ModelEmaV3(model, decay=0.5)
    saver = timm.utils.CheckpointSaver(model, optimizer, args, ema, checkpoint_dir=str(root.parent))
    ((images, labels),) = create_validation_loader(root, args, model)
    for _ in range(step_count):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        ema.update(model)
    saver.save_checkpoint(0, metric=0.0)
    return args, root.parent / "model_best.pth.tar"


def validate_with_timm(root, args, path):
    """Return each file's label and probabilities."""
    model = create_model(args).eval()
    timm.models.load_checkpoint(model, str(path), use_ema=True)
    loader = create_validation_loader(root, args, model)
    ((images, labels),) = loader
    names = [Path(name).as_posix() for name in loader.dataset.filenames()]
    return names, labels, model(images).detach().softmax(1)


@pytest.mark.parametrize(
    ("images", "options"),
    [
        ({}, {"img_size": 32, "crop_pct": 0.8, "mean": [0.4], "std": [0.2, 0.3, 0.4]}),
        ({"size": (32, 32)}, {"img_size": 32, "interpolation": "bilinear", "gp": "max"}),
        ({}, {"in_chans": 1, "input_size": [1, 24, 32], "mean": [0.4], "std": [0.2]}),
        ({"names": ["1", "2", "3", "10"]}, {"model": "test_vit", "img_size": 32}),
        ({}, {"img_size": 32, "num_classes": None, "model_kwargs": {"act_layer": "silu"}}),
    ],
    ids=["recorded_preprocessing", "input_size", "gray", "numbered_classes", "default_head"],
)
def test_clean_results_equal_timm_validation(run_cli, tmp_path, images, options):
    root = save_images(tmp_path / "validation", **images)
    args, path = train_checkpoint(root, **options)
    names, labels, probabilities = validate_with_timm(root, args, path)
    run = run_cli(
        "evaluate", root, "--model", f"timm:{args.model}", "--checkpoint", path, *ONE_STEP
    )
    assert run.status == 0, run.text
    assert run.results["correct"] == (probabilities.argmax(1) == labels).sum()
    rows = {row["file"]: row for row in run.rows}
    for name, label, expected in zip(names, labels, probabilities, strict=True):
        row = rows[name]
        assert (int(row["label"]), int(row["prediction"])) == (label, expected.argmax())
        assert float(row["confidence"]) == pytest.approx(float(expected.max()), abs=1e-4)
        assert row["label_name"] == name.partition("/")[0]
    for text in run.text, run.report, run.rows[0]["preprocessing"]:
        assert "EMA weights from model_best.pth.tar (state_dict_ema)" in text
    assert ("pass --resize 32" in run.text) == ("size" in images)


@pytest.mark.parametrize("model", ["timm:test_efficientnet", "torchvision:resnet18"])
def test_another_architecture_than_the_recorded_one_is_refused(run_cli, tmp_path, model):
    _, path = train_checkpoint(root := save_images(tmp_path / "validation"), 0, img_size=32)
    run = run_cli("evaluate", root, "--model", model, "--checkpoint", path)
    assert run.status == 2 and "pass --model timm:test_resnet" in run.text


def test_class_map_requires_the_class_names(run_cli, tmp_path):
    root = save_images(tmp_path / "validation")
    _, path = train_checkpoint(root, 0, img_size=32, class_map="map.txt")
    options = [root, "--model", "timm:test_resnet", "--checkpoint", path, *ONE_STEP]
    run = run_cli("evaluate", *options)
    assert run.status == 2 and "--classes FILE" in run.text
    (tmp_path / "map.txt").write_text("\n".join(reversed(CLASS_NAMES)))
    rows = run_cli("evaluate", *options, "--classes", tmp_path / "map.txt").rows
    assert {row["label"] for row in rows if row["file"].startswith("ant/")} == {"3"}


def test_recorded_options_cannot_load_other_weights(run_cli, tmp_path):
    _, path = train_checkpoint(root := save_images(tmp_path / "validation"), 0, img_size=32)
    content = torch.load(path, weights_only=False)
    absent = str(tmp_path / "absent.pth")
    content["args"].model_kwargs = {"checkpoint_path": absent, "pretrained_cfg": {"file": absent}}
    torch.save(content, path)
    options = [root, "--model", "timm:test_resnet", "--checkpoint", path, *ONE_STEP]
    assert run_cli("evaluate", *options).status == 0


def test_class_map_is_required_for_numbered_directories(run_cli, tmp_path):
    root = save_images(tmp_path / "validation", list("0123"))
    _, path = train_checkpoint(root, 0, img_size=32, class_map="map.txt")
    run = run_cli("evaluate", root, "--model", "timm:test_resnet", "--checkpoint", path, *ONE_STEP)
    assert run.status == 2 and "--class-map" in run.text


@pytest.mark.parametrize("has_table", [False, True])
def test_imagenet_subset_on_the_default_head_requires_the_class_order(run_cli, tmp_path, has_table):
    ids = ["n01440764", "n02102040"]
    root = save_images(tmp_path / "validation", ids)
    _, path = train_checkpoint(root, 0, img_size=32, num_classes=1000)
    options = [root, "--model", "timm:test_resnet", "--checkpoint", path, *ONE_STEP]
    (tmp_path / "labels.csv").write_text("\n".join(f"{each}/0.png,{each}" for each in ids))
    options += ["--labels", tmp_path / "labels.csv"] * has_table
    run = run_cli("evaluate", *options)
    assert run.status == 2 and "--classes FILE" in run.text
    (tmp_path / "classes.txt").write_text("\n".join(ids))
    rows = run_cli("evaluate", *options, "--classes", tmp_path / "classes.txt").rows
    assert {row["label"] for row in rows if row["file"].startswith(ids[1])} == {"1"}
