"""--checkpoint and --resize"""

import json
from argparse import Namespace

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

from thundernna_ext.cli.inputs import architectures
from thundernna_ext.cli.inputs.classifier import Classifier

from . import factories
from .conftest import ONE_STEP, get_model_spec, read_tree, save_noise
from .test_models import CAT, assert_same_logits, load_model, save_hugging_face_model

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(autouse=True)
def forbid_pretrained_weights(monkeypatch):
    def fail(*arguments, **options):
        pytest.fail("pretrained weights were requested")

    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", fail)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", fail)
    torch.manual_seed(0)


@pytest.fixture
def checkpoint(tmp_path):
    """Other weights than those of the default model, for the same architecture."""
    torch.save(factories.create_retrained().state_dict(), tmp_path / "weights.pt")
    return tmp_path / "weights.pt"


def crop_cat(short_side, size, interpolation=Image.Resampling.BILINEAR, mode="RGB"):
    resized = transforms.Resize(short_side, interpolation)(CAT.convert(mode))
    return pil_to_tensor(transforms.CenterCrop(size)(resized))


@pytest.mark.parametrize("name", ["squeezenet1_1", "mnasnet0_5", "googlenet"])
def test_lightning_checkpoint_of_a_torchvision_model(tmp_path, name):
    options = {"transform_input": True, "init_weights": False} if name == "googlenet" else {}
    module = torch.nn.Module().eval()
    module.model = torchvision.models.get_model(name, num_classes=7, **options).eval()
    module.loss_fn = torch.nn.CrossEntropyLoss(torch.ones(7))
    torch.save({"state_dict": module.state_dict(), "epoch": 1}, path := tmp_path / "last.ckpt")
    classifier = load_model(f"torchvision:{name}", checkpoint=path, size=64, resize=80)
    images = transforms.Normalize(*IMAGENET_STATISTICS)(crop_cat(80, 64) / 255)
    assert_same_logits(classifier, module.model(images[None]))
    assert "architecture's default" in classifier.notes[0]
    assert len(classifier.notes) == 1 + (name == "googlenet")


def test_gray_checkpoint_of_torchvisions_training_script(tmp_path):
    network = torchvision.models.squeezenet1_1(num_classes=3).eval()
    network.features[0] = torch.nn.Conv2d(1, 64, 3, 2)
    args = Namespace(val_crop_size=48, val_resize_size=60, interpolation="bicubic")
    content = {"model_ema": torch.optim.swa_utils.AveragedModel(network).state_dict(), "args": args}
    torch.save(content, path := tmp_path / "checkpoint.pth")
    classifier = load_model("torchvision:squeezenet1_1", checkpoint=path)
    pixels = crop_cat(60, 48, Image.Resampling.BICUBIC, "L")
    assert torch.equal(classifier.preprocess(CAT), pixels) and not classifier.notes
    assert_same_logits(classifier, network((pixels[None] / 255 - 0.449) / 0.226))


def test_position_embedding_of_another_size_needs_the_size(tmp_path):
    network = timm.create_model("test_vit", num_classes=3, img_size=32, in_chans=1).eval()
    save_file(network.state_dict(), path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"(?s)pos_embed is \[1, 5, 64\].*--size"):
        load_model("timm:test_vit", checkpoint=path)
    classifier = load_model("timm:test_vit", checkpoint=path, size=32)
    assert_same_logits(classifier, network(classifier.preprocess(CAT)[None] / 127.5 - 1))


@pytest.mark.parametrize(("directory", "name"), [("0", "0"), ("n01440764", "tench")])
def test_imagenet_names_apply_only_where_its_ids_are_used(run_cli, tmp_path, directory, name):
    save_file(timm.create_model("test_resnet").state_dict(), path := tmp_path / "weights")
    save_noise(tmp_path / "in" / directory / "a.png")
    options = ["--model", "timm:test_resnet", "--checkpoint", path, "--size", "32", *ONE_STEP]
    (row,) = run_cli("evaluate", tmp_path / "in", *options).rows
    assert (row["label"], row["label_name"]) == ("0", name)


def test_checkpoint_applies_to_the_model_alone(run_cli, image_directory, checkpoint):
    options = ["attack", image_directory, "--surrogate", get_model_spec(), "--method", "fgsm"]
    options += ["--transfer-to", get_model_spec()]
    actual = run_cli(*options, "--checkpoint", checkpoint).results
    expected = run_cli(*options, "--model", get_model_spec("create_retrained"), out="b").results
    assert (actual["budgets"], actual["transfer"]) == (expected["budgets"], expected["transfer"])
    for key in "weights", "surrogate", "transfer_to":
        assert actual["settings"][key] == expected["settings"][key]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model", "hf:absent"], "save_pretrained"),
        (["--model", get_model_spec("create_centering")], "nn.Module"),
        (["--model", get_model_spec("create_binary")], "2.weight is [12, 48], not [2, 48]"),
        (["--model", "timm:test_resnet"], "2 unexpected: 2.weight; 2.bias"),
        (["--model", "timm:absent"], "cannot load timm:absent"),
        (["--resize", "8"], "--resize needs --size"),
        (["--resize", "7", "--size", "8"], "at least 8"),
    ],
)
def test_invalid_combinations_are_refused(run_cli, image_directory, checkpoint, options, message):
    run = run_cli("evaluate", image_directory, "--checkpoint", checkpoint, *options)
    assert run.status == 2 and message in run.text and not run.out.exists()


def test_missing_checkpoint_is_an_error(run_cli, image_directory, tmp_path):
    run = run_cli("evaluate", image_directory, "--checkpoint", tmp_path / "absent.pt")
    assert run.status == 2 and "there is no file" in run.text and not run.out.exists()


def test_checkpoint_is_never_overwritten(run_cli, image_directory, checkpoint):
    out = run_cli("attack", image_directory).out
    path = checkpoint.replace(out / "images" / "00.png")
    before = read_tree(out)
    assert run_cli("attack", image_directory, "--checkpoint", path, "--overwrite").status == 2
    assert read_tree(out) == before


def test_resuming_needs_the_same_checkpoint_and_resize(
    run_cli, run_with_hook, image_directory, checkpoint
):
    options = ["attack", image_directory, "--size", "8", "--checkpoint"]
    assert run_with_hook(*options, checkpoint, "--resize", "10").status == 130
    assert "differs in: resize." in run_cli(*options, checkpoint, "--resize", "12").text
    torch.save(factories.create_linear().state_dict(), other := checkpoint.with_name("other.pt"))
    assert "differs in: weights, checkpoint." in run_cli(*options, other, "--resize", "10").text
    assert run_cli(*options, checkpoint.replace(other), "--resize", "10").status == 0


def test_run_without_the_new_settings_resumes(run_cli, run_with_hook, image_directory):
    out = run_with_hook("attack", image_directory).out
    (path,) = (out / ".progress").glob("*.json")
    settings = json.loads(path.read_text())
    del settings["checkpoint"], settings["resize"]
    path.write_text(json.dumps(settings))
    assert run_cli("attack", image_directory).status == 0


def test_resize_uses_each_models_interpolation(tmp_path):
    processor = transformers.ViTImageProcessor(size=32, resample=Image.Resampling.LANCZOS)
    save_hugging_face_model(tmp_path, processor)
    (tmp_path / "net.py").write_text("import timm\nmodel = timm.create_model('test_vit')")
    for spec, interpolation in {
        f"hf:{tmp_path}": Image.Resampling.LANCZOS,
        f"{tmp_path}/net.py:model": Image.Resampling.BICUBIC,
        get_model_spec(): Image.Resampling.BILINEAR,
    }.items():
        pixels = load_model(spec, size=160, resize=175).preprocess(CAT)
        assert torch.equal(pixels, crop_cat(175, 160, interpolation))


@pytest.mark.parametrize(
    ("length", "text"),
    [(10, "resized to 10 on the short side, then cropped to the central 8x8"), (8, "not resized")],
)
def test_resize_applies_to_images_of_the_input_size(run_cli, image_directory, length, text):
    results = run_cli("attack", image_directory, "--size", "8", "--resize", length).results
    assert (results["settings"]["resize"], results["settings"]["resized"]) == (length, length > 8)
    assert text in results["preprocessing"] and not results["notes"]


def test_non_square_crop_is_never_padded():
    classifier = Classifier(torch.nn.Identity(), size=(32, 64), resizes=True).resize_short_side(36)
    for size in (100, 100), (47, 101), (300, 50):
        pixels = classifier.preprocess(Image.new("RGB", size, "white"))
        assert pixels.shape == (3, 32, 64) and pixels.min() == 255


def test_recorded_hub_name_selects_the_configuration(tmp_path):
    def load_checkpoint(name, recorded, **options):
        args = Namespace(model=recorded, crop_pct=None)
        torch.save({"arch": recorded, "state_dict": state, "args": args}, tmp_path / "last.pth")
        return load_model(f"timm:{name}", checkpoint=tmp_path / "last.pth", **options)

    name = "mobilenetv4_conv_small"
    state = timm.create_model(name, num_classes=3).state_dict()
    recorded = f"hf-hub:timm/{name}.e3600_r256_in1k"
    assert tuple(load_checkpoint(name, recorded).mean) == (0.5, 0.5, 0.5)
    for other_name in "test_resnet", f"{name}.e2400_r224_in1k":
        with pytest.raises(ValueError, match="was trained as"):
            load_checkpoint(other_name, recorded)
    with pytest.raises(ValueError, match="--mean and --std"):
        load_checkpoint(name, "local-dir:base")
    assert load_checkpoint(name, "local-dir:base", mean=[0.1], std=[0.2]).mean == [0.1]


def test_torchvisions_training_script_always_uses_imagenet_statistics(tmp_path, monkeypatch):
    network = factories.create_linear()  # Replaces the 118M parameters of efficientnet_v2_l.
    monkeypatch.setattr(architectures, "create_torchvision_network", lambda *_: network)
    args = Namespace(val_crop_size=8, val_resize_size=8, interpolation="bilinear")
    torch.save({"model": network.state_dict(), "args": args}, path := tmp_path / "last.pth")
    classifier = load_model("torchvision:efficientnet_v2_l", checkpoint=path)
    assert (tuple(classifier.mean), tuple(classifier.std)) == IMAGENET_STATISTICS
    assert classifier.class_order.scheme == "lexicographic"
