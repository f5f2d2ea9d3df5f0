"""Each source's model must get what its own library's preprocessing would give it."""

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from skimage import data

from thundernna_ext.cli.inputs.model_sources import Overrides, load_classifier

from . import factories
from .conftest import get_model_spec, load_pixels, predict_class

CAT, CPU = Image.fromarray(data.chelsea()), torch.device("cpu")


def load_model(spec, **overrides):
    return load_classifier(spec, CPU, Overrides(**overrides)).detect_channel_count(CAT, CPU)[0]


def assert_same_logits(classifier, expected):
    actual = classifier.compute_logits(classifier.preprocess(CAT)[None])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def write_timm_factory(directory, arguments, statement="pass"):
    (directory / "net.py").write_text(
        f"import timm, torch\nmodel = timm.create_model({arguments})\n{statement}"
    )
    return f"{directory}/net.py:model"


def save_hugging_face_model(directory, processor, channel_count=3):
    config = transformers.ResNetConfig(
        num_channels=channel_count,
        embedding_size=8,
        hidden_sizes=[8],
        depths=[1],
        id2label={0: "dog", 1: "cat", 2: "fox"},
    )
    network = transformers.ResNetForImageClassification(config).eval()
    for part in network, processor:
        part.save_pretrained(directory)
    return network


@pytest.mark.parametrize("size", [None, 224, 96])
def test_timm_preprocessing(tmp_path, size):
    classifier = load_model(write_timm_factory(tmp_path, "'test_resnet'"), size=size)
    config = timm.data.resolve_model_data_config(classifier.network)
    side = size or config["input_size"][1]
    transform = timm.data.create_transform(**config | {"input_size": (3, side, side)})
    assert_same_logits(classifier, classifier.network(transform(CAT)[None]))
    assert torch.equal(
        classifier.preprocess(CAT),
        timm.data.create_transform(**config | {"input_size": (3, side, side)}, normalize=False)(
            CAT
        ),
    )
    assert classifier.class_ids[0] == "n01440764"
    exact = CAT.crop((0, 0, side, side))
    assert classifier.preprocess(exact).permute(1, 2, 0).numpy().tobytes() == exact.tobytes()


@pytest.mark.parametrize(
    ("arguments", "statement"),
    [
        ("'test_resnet', num_classes=10", "pass"),
        ("'test_resnet'", "model.fc = torch.nn.Linear(model.num_features, 10)"),
        ("'test_vit', img_size=32", "pass"),
    ],
)
def test_timm_config_of_another_model_is_not_used(tmp_path, arguments, statement):
    spec = write_timm_factory(tmp_path, arguments, statement)
    for overrides in {}, {"size": 32}:
        with pytest.raises(ValueError, match=r"--mean and --std.*--size"):
            load_model(spec, **overrides)
    classifier = load_classifier(spec, CPU, Overrides(mean=[0.5], std=[0.25]))
    assert (classifier.size, classifier.mean, classifier.class_names) == (None, [0.5], ())


@pytest.mark.parametrize(
    ("arguments", "statement"),
    [
        ("'test_resnet', num_classes=0", "pass"),
        ("'test_resnet', features_only=True", "pass"),
        ("'test_resnet'", "model.fc = torch.nn.Identity()"),
    ],
)
def test_headless_timm_model_is_an_error(tmp_path, arguments, statement):
    with pytest.raises(ValueError, match="no classification head"):
        load_model(write_timm_factory(tmp_path, arguments, statement), mean=[0], std=[1])


def test_single_channel_timm_model(tmp_path):
    classifier = load_model(write_timm_factory(tmp_path, "'test_resnet', in_chans=1"))
    pixels = classifier.preprocess(CAT)[None]
    assert pixels.shape == (1, 1, 160, 160)
    assert_same_logits(classifier, classifier.network((pixels / 255 - 0.5) / 0.5))


def test_torchvision_preprocessing(tmp_path, monkeypatch):
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    network = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))  # a filled cache, so nothing is downloaded
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), tmp_path / "hub/checkpoints" / weights.url.split("/")[-1])
    for size, options in (None, {}), (112, {"crop_size": 112, "resize_size": 128}):
        classifier = load_model("torchvision:squeezenet1_1", size=size)
        assert_same_logits(classifier, network(weights.transforms(**options)(CAT)[None]))
    assert classifier.class_ids[0] == "n01440764"


@pytest.mark.parametrize(
    ("kind", "options", "size", "expected_std"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "image_mean": [0.1, 0.2, 0.3]}, 32, 0.5),
        ("ViT", {"size": {"height": 24, "width": 32}, "rescale_factor": 1 / 127.5}, None, 0.25),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": 32}, 32, 1),
        ("MobileViT", {}, None, 1),  # pads from 224 to 256
    ],
)
def test_hugging_face_preprocessing(tmp_path, kind, options, size, expected_std):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    network = save_hugging_face_model(tmp_path, processor)
    classifier = load_model(f"hf:{tmp_path}", size=size)
    assert_same_logits(classifier, network(**processor(CAT, return_tensors="pt")).logits)
    assert classifier.std == pytest.approx([expected_std] * 3)
    assert classifier.class_names == ["dog", "cat", "fox"]


def test_hugging_face_size_keeps_the_crop_ratio(tmp_path):
    def create_processor(scale):
        size = {"shortest_edge": 40 * scale}
        return transformers.MobileViTImageProcessor(size=size, crop_size=32 * scale)

    network = save_hugging_face_model(tmp_path, create_processor(1))
    expected = network(**create_processor(2)(CAT, return_tensors="pt")).logits
    assert_same_logits(load_model(f"hf:{tmp_path}", size=64), expected)
    network.resnet.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a trained classifier"):
        load_model(f"hf:{tmp_path}")


@pytest.mark.parametrize("options", [{}, {"image_mean": [0.5], "image_std": [0.5]}])
def test_single_channel_hugging_face_model(tmp_path, options):
    processor = transformers.ViTImageProcessor(size={"height": 24, "width": 24}, **options)
    network = save_hugging_face_model(tmp_path, processor, channel_count=1)
    classifier = load_model(f"hf:{tmp_path}")
    pixels = classifier.preprocess(CAT)[None]
    assert pixels.shape == (1, 1, 24, 24)
    assert_same_logits(classifier, network((pixels / 255 - 0.5) / 0.5).logits)


def test_gray_model_gets_and_saves_gray_images(run_cli, image_directory):
    run = run_cli("attack", image_directory, "--model", get_model_spec("create_gray"))
    for row in run.rows:
        saved = run.out / row["adversarial_file"]
        assert load_pixels(saved).shape == (1, 1, 8, 8)
        assert predict_class(saved, factories.create_gray()) == int(row["adversarial_prediction"])


def test_model_output_overrides_the_detection(run_cli, image_directory):
    options = ["attack", image_directory, "--model", get_model_spec("create_probability")]
    detected = run_cli(*options, out="detected").rows
    assert {row["prediction"] for row in detected} == {"0", "1"}
    as_logits = run_cli(*options, "--model-output", "logits").rows
    assert {row["prediction"] for row in as_logits} == {"1"}


def test_exported_model_is_accepted(run_cli, image_directory):
    exported = run_cli("attack", image_directory, "--model", get_model_spec("create_exported"))
    assert exported.rows == run_cli("attack", image_directory, out="expected").rows


@pytest.mark.parametrize("problem_type", ["multi_label_classification", "regression"])
@pytest.mark.parametrize("source", ["hf", "transfer", "module", "function", "compiled"])
def test_other_problem_types_are_refused(run_cli, image_directory, tmp_path, problem_type, source):
    directory = tmp_path / "saved"
    network = save_hugging_face_model(directory, transformers.ViTImageProcessor(size=8))
    (tmp_path / "net.py").write_text(
        "import torch, transformers\nfrom tests.cli.factories import create_linear\n"
        f"module = transformers.ResNetForImageClassification.from_pretrained({str(directory)!r})\n"
        "function = lambda: lambda images: module(images).logits\n"
        "compiled = lambda: torch.compile(module, backend='eager')\n"
        "transfer = create_linear(class_count=3)"
    )
    options = ["--model", f"hf:{directory}" if source == "hf" else f"{tmp_path}/net.py:{source}"]
    options += ["--transfer-to", f"hf:{directory}"] if source == "transfer" else []
    assert run_cli("attack", image_directory, *options, out="single_label").status == 0
    network.config.problem_type = problem_type
    network.save_pretrained(directory)
    run = run_cli("attack", image_directory, *options)
    assert run.status == 2 and not run.out.exists()
    assert f"problem_type={problem_type!r}" in run.text and 'task="multilabel"' in run.text


def test_results_may_be_written_beside_a_saved_model(run_cli, image_directory, tmp_path):
    save_hugging_face_model(tmp_path / "out", transformers.ViTImageProcessor(size=8))
    for _ in range(2):
        run = run_cli("attack", image_directory, "--model", f"hf:{tmp_path}/out", "--overwrite")
        assert run.status == 0 and (run.out / "config.json").exists()
