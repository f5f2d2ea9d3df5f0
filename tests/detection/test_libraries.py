"""The detectors of torchvision and transformers, with no glue code."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests import detectors
from thundernna_ext import Attack, adversarial_loss, evaluate

FAMILIES = ["FasterRCNN", "RetinaNet", "FCOS", "SSD"]
OPTIONS = {"task": "detection", "seed": 0}


@pytest.fixture(scope="module")
def trained():
    model = detectors.create_torchvision_detector("FasterRCNN")
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for seed in range(200):
        sum(model(*detectors.draw_shapes(5, seed)).values()).backward()
        optimizer.step(), optimizer.zero_grad()
    return model


def test_a_trained_torchvision_detector_loses_its_precision(device, trained):
    model, modes = copy.deepcopy(trained).to(device), []
    model.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    images, labels = detectors.draw_shapes(10, 1000, (48, 56))
    result = evaluate(model, [(images, labels)], budgets=16 / 255, steps=10, **OPTIONS)
    assert result.clean_ap50 > 0.9 and result.ap50[16 / 255] < 0.1
    assert modes and not any(modes) and model.training
    torch.testing.assert_close(model.cpu().state_dict(), trained.state_dict(), rtol=0, atol=0)


def assert_candidates_include(output, index, expected):
    """The best detection is a candidate with the same class, score and box."""
    box, label, score = (expected[key][0] for key in ("boxes", "labels", "scores"))
    is_equal = (output.logits[index, :, label].sigmoid() - score).abs() < 1e-5
    assert (output.boxes[index, is_equal] - box).abs().amax(1).min() < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_torchvision_candidates_are_those_before_suppression(family):
    model = detectors.create_torchvision_detector(family).eval()
    model.score_thresh = 0.0
    images = torch.rand(2, 3, 40, 60, generator=torch.Generator().manual_seed(0))
    attacker = Attack(lambda x: model(list(x)), eps=0, **OPTIONS)
    output, predictions = attacker.logits(images), attacker.run(images).predictions
    for index, expected in enumerate(model(images)):
        assert output.logits.shape[2] == 3 and len(expected["scores"])
        assert_candidates_include(output, index, expected)
        torch.testing.assert_close(predictions[index]["scores"], expected["scores"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_torchvision_detector_trains_on_its_own_losses(family):
    model = detectors.create_torchvision_detector(family)
    images, labels = detectors.draw_shapes(5, 0, (48, 56))
    twin = copy.deepcopy(model)
    torch.manual_seed(0)
    expected = sum(twin(images, labels).values())
    torch.manual_seed(0)
    torch.testing.assert_close(adversarial_loss(model, images, labels, eps=0, **OPTIONS), expected)
    adversarial_loss(model, images, labels, eps=0.03, **OPTIONS).backward()
    assert model.backbone[0][0].weight.grad.any() and model.backbone[3].num_batches_tracked == 2
    with pytest.raises(ValueError, match=r"model\.train"):
        adversarial_loss(model.eval(), images, labels, eps=0.03, **OPTIONS)


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_candidates_follow_a_wrapper_that_moves_the_boxes(trained, is_in_place, mode):
    def detect(x):
        with mode():
            output = trained(x)
            for each in output:
                each["boxes"] = each["boxes"].div_(2) if is_in_place else each["boxes"] / 2
        return output

    images = torch.stack(detectors.draw_shapes(2, 1000)[0])
    attacker = Attack(detect, eps=0, **OPTIONS)
    assert_candidates_include(attacker.logits(images), 0, attacker.run(images).predictions[0])
    assert "only its detections" in evaluate(detect, [images], budgets=0, **OPTIONS).notes[0]


def test_a_model_with_text_queries_needs_an_output_function():
    model = create_transformer("Yolos")
    model.config.text_config = {}
    with pytest.raises(ValueError, match="output="):
        Attack(model, eps=0, **OPTIONS).run(torch.rand(1, 3, 32, 32))


def test_only_the_first_image_size_broadcasts_buffers():
    """DistributedDataParallel would wait for ranks whose batches have fewer sizes."""
    model, flags = create_transformer("Detr").train(), []

    def record_flag(module, *_):
        if module.training:
            flags.append(module.require_forward_param_sync)
            module.require_forward_param_sync = True

    model.require_forward_param_sync = True
    model.register_forward_hook(record_flag)
    adversarial_loss(model, *detectors.draw_shapes(3, 0, (48, 56, 64)), eps=0.01, **OPTIONS)
    assert flags == [True, False, False]


def create_transformer(name):
    torch.manual_seed(0)
    if name == "Yolos":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        settings = {
            "num_hidden_layers": 1,
            "num_detection_tokens": 6,
            "image_size": [48, 48],
            **sizes,
        }
        settings["initializer_range"] = 0.3
    else:
        backbone = transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
        )
        settings = {"backbone_config": backbone, "d_model": 16, "num_queries": 40, "dropout": 0.0}
        for part in ("encoder", "decoder"):
            settings |= {f"{part}_layers": 1, f"{part}_ffn_dim": 16, f"{part}_attention_heads": 2}
        settings["init_std"] = 0.3
    config = getattr(transformers, f"{name}Config")(num_labels=3, **settings)
    return getattr(transformers, f"{name}ForObjectDetection")(config).eval()


@pytest.mark.parametrize("name", ["Yolos", "Detr", "ConditionalDetr"])
def test_transformers_detections_equal_their_post_processing(name):
    model, processor = create_transformer(name), getattr(transformers, f"{name}ImageProcessor")()
    images = torch.rand(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))
    output = SimpleNamespace(**model(images))
    all_expected = processor.post_process_object_detection(output, 0, [(32, 48)] * 2)
    attacker = Attack(lambda x: model(pixel_values=x), eps=0, **OPTIONS)
    for index, actual in enumerate(attacker.run(images).predictions):
        order = all_expected[index]["scores"].argsort(descending=True, stable=True)
        expected = {key: values[order] for key, values in all_expected[index].items()}
        torch.testing.assert_close(actual, expected)
        assert_candidates_include(attacker.logits(images), index, expected)


def test_a_fast_engine_steers_a_detector_as_autograd_does():
    model, (images, labels) = create_transformer("Detr"), detectors.draw_shapes(2, 0)
    fused, eager = (
        Attack(model, eps=0.03, engine=engine, **OPTIONS).run(images, labels)
        for engine in ("fused", "eager")
    )
    assert fused.engine.startswith("fused") and not torch.equal(fused.adversarial[0], images[0])
    assert (torch.stack(fused.adversarial) == torch.stack(eager.adversarial)).float().mean() > 0.95


def test_frozen_batch_norms_are_folded(monkeypatch):
    from torchvision.ops import FrozenBatchNorm2d

    norm, cells, shapes = FrozenBatchNorm2d(3, eps=0.5), detectors.CellDetector(), []
    norm.running_var.uniform_(0.4, 0.6), norm.bias.uniform_(-0.1, 0.1)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 3, padding=1), norm, cells)
    forward = FrozenBatchNorm2d.forward
    monkeypatch.setattr(
        FrozenBatchNorm2d, "forward", lambda self, x: shapes.append(x.shape) or forward(self, x)
    )
    images = torch.rand(1, 3, 16, 16)
    fused, eager = (
        Attack(model, eps=0.03, engine=engine, **OPTIONS).run(images)
        for engine in ("fused", "eager")
    )
    assert fused.engine.startswith("fused") and (1, 3, 1, 1) in shapes
    assert (fused.adversarial == eager.adversarial).float().mean() > 0.99


def test_a_transformers_detector_trains_on_its_own_loss():
    model, (images, _) = create_transformer("Detr"), detectors.draw_shapes(2, 0, (48, 56))
    labels = [
        {"boxes": [[12, 0, 24, 48], [0, 0, 48, 48]], "labels": [2, 1], "iscrowd": [0, 1]},
        {"boxes": [], "labels": []},
    ]
    own_labels = [
        {"class_labels": torch.tensor([2]), "boxes": torch.tensor([[0.375, 0.5, 0.25, 1]])},
        {"class_labels": torch.empty(0).long(), "boxes": torch.empty(0, 4)},
    ]
    expected = (
        sum(model(x[None], labels=[y]).loss for x, y in zip(images, own_labels, strict=True)) / 2
    )
    torch.testing.assert_close(adversarial_loss(model, images, labels, eps=0, **OPTIONS), expected)


def test_any_other_detector_trains_on_a_criterion(cells):
    def count_scores(output, labels):
        return output[1].sum() / len(labels)

    with pytest.raises(ValueError, match="criterion="):
        adversarial_loss(*cells, eps=0.1, **OPTIONS)
    expected = sum(cells[0](image[None])[1].sum() for image in cells[1]) / 3
    loss = adversarial_loss(*cells, eps=0, criterion=count_scores, **OPTIONS)
    torch.testing.assert_close(loss, expected)


def test_a_detector_in_inference_mode_is_attacked_by_its_scores():
    model = detectors.create_torchvision_detector("FasterRCNN").eval()
    images, labels = detectors.draw_shapes(2, 1000)
    options = {"method": "square", "eps": 0.03, "steps": 3, **OPTIONS}
    expected, actual = (
        Attack(each, **options).run(torch.stack(images), labels).adversarial
        for each in (torch.no_grad()(model.__call__), torch.inference_mode()(model.__call__))
    )
    assert torch.equal(actual, expected)
