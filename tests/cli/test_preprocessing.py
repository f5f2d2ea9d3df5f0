"""One preprocessing applies to all images of a run, and every output records it."""

import html

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from .conftest import ONE_STEP, load_pixels, save_noise

MODEL_SOURCE = """import timm, torch
torch.manual_seed(0)
model = timm.create_model("test_resnet").eval()
model.pretrained_cfg |= dict(input_size=(3, {side}, {side}), crop_pct=0.5)
model.pretrained_cfg |= dict(mean=[0] * 3, std=[1] * 3)
model.fc.weight.data *= 100
"""


@pytest.fixture
def write_model(tmp_path):
    """Return the spec, the network and timm's transform of a model that crops the central half."""

    def write(side):
        source, namespace = MODEL_SOURCE.format(side=side), {}
        (tmp_path / f"net{side}.py").write_text(source)
        exec(source, namespace)
        config = timm.data.resolve_model_data_config(namespace["model"])
        transform = timm.data.create_transform(**config, normalize=False)
        return f"{tmp_path}/net{side}.py:model", namespace["model"], transform

    return write


def apply_transform(transform, path):
    with Image.open(path) as image:
        return transform(image)[None]


def assert_recorded(run, is_resized):
    description = run.results["preprocessing"]
    assert description.startswith("all resized" if is_resized else "not resized or cropped")
    assert run.results["settings"]["resized"] is is_resized
    assert description in run.text and description in html.unescape(run.report)
    assert {row["preprocessing"] for row in run.rows} == {description}


@pytest.mark.parametrize("other_name", ["0.png", "9.png"])
def test_images_of_the_model_size_are_cropped_like_the_others(
    run_cli, write_model, tmp_path, other_name
):
    spec, _, transform = write_model(16)
    for seed in range(1, 4):
        save_noise(tmp_path / f"in/{seed}.png", seed, (16, 16))
    save_noise(tmp_path / "in" / other_name, size=(20, 30))
    options = "--model", spec, "--save-images", "--batch-size", "2", *ONE_STEP
    run = run_cli("evaluate", tmp_path / "in", *options, eps="0")
    for row in run.rows:
        expected = apply_transform(transform, tmp_path / "in" / row["file"])[0] / 255
        np.testing.assert_array_equal(np.load(run.out / row["adversarial_file"]), expected)
    assert_recorded(run, is_resized=True)

    reloaded = run_cli("evaluate", run.out / "images", *options, eps="0", out="reloaded")
    for path in (run.out / "images").iterdir():
        assert (reloaded.out / "images" / path.name).read_bytes() == path.read_bytes()
    assert_recorded(reloaded, is_resized=False)
    assert "not resized or cropped" in run_cli("diff", *[reloaded.out] * 2, out="diff").report


def test_only_evaluated_images_decide_the_preprocessing(run_cli, write_model, tmp_path):
    original = save_noise(tmp_path / "in/a.png", size=(16, 16))
    save_noise(tmp_path / "in/unlabeled.png", size=(20, 30))
    truncated = save_noise(tmp_path / "in/truncated.png", size=(20, 30))
    truncated.write_bytes(truncated.read_bytes()[:200])
    (tmp_path / "labels.csv").write_text("file,label\na.png,0\ntruncated.png,0")
    options = "--model", write_model(16)[0], "--labels", tmp_path / "labels.csv"
    run = run_cli("attack", tmp_path / "in", *options)
    assert (load_pixels(run.out / "images/a.png").int() - load_pixels(original)).abs().max() <= 4
    assert_recorded(run, is_resized=False)


@pytest.mark.parametrize("has_other_size", [False, True])
def test_transfer_model_follows_the_same_rule(run_cli, write_model, tmp_path, has_other_size):
    spec, network, transform = write_model(16)
    for seed in range(12):  # A colored border around a center of another color.
        colors = np.random.default_rng(seed).integers(0, 256, (2, 3), dtype=np.uint8)
        pixels = np.tile(colors[0], (16, 16, 1))
        pixels[4:12, 4:12] = colors[1]
        Image.fromarray(pixels).save(save_noise(tmp_path / f"in/{seed}.png"))
    if has_other_size:
        save_noise(tmp_path / "in/other.png", size=(20, 30))
    (tmp_path / "source.py").write_text(
        "from tests.cli.factories import *\nmodel = create_linear(class_count=1000)"
    )
    options = "--model", f"{tmp_path}/source.py:model", "--transfer-to", spec
    run = run_cli("attack", tmp_path / "in", *options)
    for row in run.rows:
        paths = tmp_path / "in" / row["file"], run.out / row["adversarial_file"]
        for path, column in zip(paths, ("prediction", "adversarial_prediction"), strict=True):
            pixels = apply_transform(transform, path) if has_other_size else load_pixels(path)
            assert int(row[f"{column}@{spec}"]) == network(pixels / 255).argmax()
    assert run.results["settings"]["transfer_resized"] == [has_other_size]
    description = run.results["transfer"][0]["preprocessing"]
    assert description in run.text and description in html.unescape(run.report)


@pytest.mark.parametrize(("side", "is_resized"), [(16, False), (8, True)])
def test_transfer_model_sees_the_size_of_the_saved_images(
    run_cli, write_model, image_directory, side, is_resized
):
    spec, network, transform = write_model(side)
    run = run_cli("attack", image_directory, "--model", write_model(16)[0], "--transfer-to", spec)
    paths = [run.out / row["adversarial_file"] for row in run.rows]
    pixels = [apply_transform(transform, p) if is_resized else load_pixels(p) for p in paths]
    expected = network(torch.cat(pixels) / 255).argmax(1).tolist()
    assert [int(row[f"adversarial_prediction@{spec}"]) for row in run.rows] == expected
    assert run.results["settings"]["transfer_resized"] == [is_resized]
