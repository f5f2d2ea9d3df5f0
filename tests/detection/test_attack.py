"""`task="detection"` on a detector whose exact distances are known."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors

from tests import detectors
from thundernna_ext import Attack, attack, fit_universal
from thundernna_ext.core.boxes import pack_labels, unpack_detections
from thundernna_ext.models.scores import convert_class_logits

OPTIONS = {"task": "detection", "steps": 5, "seed": 0}
OBJECT = {"boxes": [[8, 0, 16, 8]], "labels": [0]}


def list_confident(predictions, threshold=0.5):
    rows = zip(*(predictions[key].tolist() for key in ("boxes", "labels", "scores")), strict=True)
    return sorted((box, label) for box, label, score in rows if score >= threshold)


@pytest.mark.parametrize("loss", ["miss", "hide"])
@pytest.mark.parametrize(
    ("eps", "expected"),
    [(0.01, [False, False, True]), (0.04, [False, True, True]), (0.21, [True, True, True])],
)
def test_an_image_is_a_success_once_all_its_objects_are_gone(device, cells, loss, eps, expected):
    model, images, labels = cells
    images = [image.to(device) for image in images]
    result = Attack(model, eps=eps, loss=loss, **OPTIONS).run(images, labels)
    assert result.success.tolist() == expected and not result.masked.any()
    for adversarial, image in zip(result.adversarial, images, strict=True):
        assert adversarial.shape == image.shape
        assert (adversarial.double() - image.double()).abs().max() <= eps
    if loss == "hide" and all(expected):
        assert not any(map(list_confident, result.predictions))


def test_the_default_loss_still_changes_the_class_of_an_unconfident_candidate():
    """A detection of score 0.001 counts in AP. Here the other class can overtake it."""
    boxes = torch.tensor([[[8.0, 0, 16, 8]]])

    def detect(x):
        logits = torch.stack([torch.tensor([-7.0]), 10 * x.mean((1, 2, 3)) - 12.5], 1)
        return boxes, logits[:, None].sigmoid()

    result = Attack(detect, eps=0.1, **OPTIONS).run([torch.full((3, 16, 16), 0.5)], [OBJECT])
    assert result.predictions[0]["labels"].tolist() == [1]


def test_hidden_objects_of_the_only_class_leave_the_budget_to_the_others():
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(4, 192, generator=generator), torch.tensor([0.5, 1, 2, 9])
    boxes = torch.tensor([[0.0, 0, 4, 4], [4, 0, 8, 4], [0, 4, 4, 8], [4, 4, 8, 8]])

    def detect(x):
        scores = ((x.flatten(1) - 0.5) @ weight.T + bias).sigmoid()
        return boxes.expand(len(x), -1, -1), torch.stack([0 * scores, scores], 2)

    images = 0.5 + 0.002 * torch.randn(10, 3, 8, 8, generator=generator)
    attacker = Attack(detect, eps=0.08, method="apgd", **OPTIONS | {"steps": 20})
    assert attacker.run(images, [{"boxes": boxes, "labels": [1] * 4}] * 10).success.all()


def test_a_distant_crowd_region_does_not_change_the_attack(cells):
    model, images, labels = cells
    objects = {key: torch.as_tensor(value).tolist() for key, value in labels[0].items()}
    crowd = {"boxes": [[-9, -9, -1, -1]], "labels": objects["labels"][:1]}
    crowded = {key: objects[key] + crowd[key] for key in crowd}
    crowded["iscrowd"] = [0] * len(objects["labels"]) + [1]
    attacker = Attack(model, eps=0.1, norm="l2", **OPTIONS)
    assert torch.equal(attacker(images[:1], [crowded])[0], attacker(images[:1], [objects])[0])


def test_mislabeling_needs_a_confident_detection_of_another_class(cells):
    model, images, labels = cells
    weak, strong = (
        Attack(model, eps=eps, loss="mislabel", **OPTIONS).run(images[1:2], labels[1:2])
        for eps in (0.09, 0.11)
    )
    assert not weak.success and strong.success
    ((box, label),) = list_confident(strong.predictions[0])
    assert box == [0, 16, 8, 24] and label != 2


@pytest.mark.parametrize(("eps", "expected"), [(0.09, False), (0.11, True)])
def test_fabricating_needs_a_detection_away_from_every_object(cells, eps, expected):
    result = Attack(cells[0], eps=eps, loss="fabricate", **OPTIONS).run(*cells[1:])
    assert result.success.tolist() == [expected] * 3


def test_unconfident_detections_do_not_block_fabrication(cells):
    assert Attack(cells[0], eps=0.11, loss="fabricate", **OPTIONS).run(cells[1]).success.all()


def test_a_surrogate_steers_the_cascade(cells):
    model, images, labels = cells
    options = {"eps": 0.04, "task": "detection", "method": "cascade", "surrogate": model}
    attacker = Attack(lambda x: model(x.detach()), **options)
    assert attacker.run(images[1:2], labels[1:2]).success


def test_a_detection_in_a_crowd_region_is_not_fabricated(cells):
    crowd = {"boxes": [[0, 0, 24, 16]], "labels": [0], "iscrowd": [1]}
    result = Attack(cells[0], eps=0.2, loss="fabricate", **OPTIONS).run(cells[1][:1], [crowd])
    assert not result.success


def test_targets_are_objects_to_detect(cells):
    model, images, _ = cells
    target = {"boxes": [[0, 8, 8, 16]], "labels": [1]}
    result = Attack(model, eps=0.11, targets=target, **OPTIONS).run(images)
    assert result.success.all()
    assert all(([0, 8, 8, 16], 1) in list_confident(each) for each in result.predictions)


def test_without_labels_the_confident_detections_serve(cells):
    model, images, _ = cells
    attacker = Attack(model, eps=0.04, loss="hide", **OPTIONS)
    assert attacker.run(images).success.tolist() == [False, True, True]
    attacker = Attack(model, eps=0.15, loss="hide", score_threshold=0.9, **OPTIONS)
    assert attacker.run(images).success.all()


@pytest.mark.parametrize("method", ["pgd", "apgd", "square", "cascade"])
@pytest.mark.parametrize(
    ("norm", "eps"),
    [("linf", 0.04), ("l2", 1), ("l1", 10), ("l0", 12), ("l0_pixel", 12), ("patch", 4)],
)
def test_every_norm_hides_a_faint_object(cells, method, norm, eps):
    model, images, labels = cells
    steps = {"square": 1000, "cascade": None}.get(method, 20)
    options = {**OPTIONS, "method": method, "steps": steps}
    if method == "square":  # A false detection is a local optimum of the default loss.
        options |= {"early_stop": True, "loss": "hide"}
    result = Attack(model, eps=eps, norm=norm, **options).run(images[1:2], labels[1:2])
    assert result.success and 0 < result.distance <= eps


def test_each_image_of_a_list_gets_its_own_arguments(cells):
    model, images, labels = cells
    masks = [torch.rand(image.shape[1:]) < 0.5 for image in images]
    budgets, options = [0.1, 0.0, 0.05], {**OPTIONS, "random_start": True}
    together = attack(model, images, labels, eps=budgets, mask=masks, **options)
    for index, image in enumerate(images):
        attacker = Attack(model, eps=budgets[index], mask=masks[index], **options)
        assert torch.equal(
            together[index], attacker(image[None], [labels[index]], indices=[index])[0]
        )
        assert torch.equal(together[index][:, ~masks[index]], image[:, ~masks[index]])


def test_a_model_with_a_batch_size_of_one_takes_a_list(cells):
    model, images, labels = cells
    result = Attack(lambda x: model(x.view(1, *x.shape[1:])), eps=0.21, **OPTIONS).run(
        images, labels
    )
    assert result.success.all()


def test_a_model_that_returns_only_detections_is_attacked_through_them(cells):
    model, images, labels = cells

    def detect(x):
        return [
            {"boxes": boxes[rows], "labels": classes, "scores": scores[rows, classes]}
            for boxes, scores in zip(*model(x), strict=True)
            for rows, classes in [(scores > 0.3).nonzero().T]
        ]

    result = Attack(detect, eps=0.04, loss="hide", **OPTIONS).run(images[:2], labels[:2])
    assert result.success.tolist() == [False, True]
    assert list_confident(result.predictions[0]) == [([16, 8, 24, 16], 1)]


def test_a_saturated_score_still_moves():
    model, (image, labels) = detectors.CellDetector(), detectors.draw_cells(16, 16, (0, 0, 0, 0.9))

    def saturate(output):
        return output[0], output[1] / output[1].detach().clamp_min(0.99)

    assert Attack(model, eps=0.45, output=saturate, **OPTIONS).run([image], [labels]).success


def test_a_universal_patch_is_fitted_on_images_of_several_sizes(cells):
    model, images, labels = cells
    options = {"eps": 12, "norm": "patch", "epochs": 30, "seed": 0, "task": "detection"}
    hiding = fit_universal(model, [(images, labels)], loss="hide", **options).values
    target = {"boxes": [[0, 0, 8, 8]], "labels": [1]}
    creating = fit_universal(model, [(images,)], targets=target, **options).values
    assert hiding.mean() < 0.3 and creating[1].mean() > 0.7


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"boxes": [[8, 0, 4, 8]], "labels": [0]}, "is not x1, y1, x2, y2"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]], "labels": [0]}, "in pixels"),
        ({"boxes": [[100, 0, 120, 8]], "labels": [0]}, "resize the boxes"),
        ({**OBJECT, "labels": [3]}, "the class 3 but the model has 3"),
        ({**OBJECT, "labels": [7], "iscrowd": [1]}, "the class 7"),
        ({**OBJECT, "labels": [0, 1]}, "labels of shape"),
        ({**OBJECT, "labels": ["cat"]}, "must hold numbers"),
        ({"boxes": [[0, 0, 1, 1]], "class_labels": [0]}, "got the keys"),
        (
            {
                **OBJECT,
                "boxes": tv_tensors.BoundingBoxes(
                    [[0, 0, 8, 8]], format="XYWH", canvas_size=(16, 24)
                ),
            },
            "XYWH",
        ),
        (3, "must be"),
    ],
)
def test_labels_in_another_format_are_refused(cells, objects, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attack(cells[0], cells[1][:1], [objects], eps=0.1, **OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": lambda pair: pair[1]}, "pass as output="),
        ({"output": lambda pair: pair[::-1]}, "pass as output="),
        ({"output": lambda pair: (pair[0], pair[1].logit())}, "may be logits"),
        ({"output": lambda pair: (pair[0] / 24, pair[1])}, "too small to be in pixels"),
        ({"output": lambda pair: (pair[0].flip(2), pair[1])}, "below x1 or y1"),
        ({"score_threshold": 50}, "score_threshold=50"),
        ({"targets": OBJECT, "loss": "hide"}, "leave out loss"),
        ({"method": "fab"}, "classification"),
        ({"task": "classification", "nms_threshold": 0.5}, 'requires task="detection"'),
    ],
)
def test_invalid_options_are_errors(cells, options, message):
    with pytest.raises(ValueError, match=message):
        attack(*cells, eps=0.1, **OPTIONS | options)


BOXES = st.lists(st.tuples(*[st.integers(0, 50)] * 5), max_size=140)


@settings(max_examples=20)
@given(st.lists(BOXES, min_size=1, max_size=3))
def test_packing_loses_no_object(images):
    labels = [
        {"boxes": [[x, y, x + w, y + h] for x, y, w, h, _ in rows], "labels": [r[4] for r in rows]}
        for rows in images
    ]
    unpacked = unpack_detections(pack_labels("labels", labels, len(labels)))
    assert [{key: each[key].tolist() for key in labels[0]} for each in unpacked] == labels


@settings(max_examples=30)
@given(st.lists(st.floats(-60, 60), min_size=2, max_size=6))
def test_log_odds_are_accurate_for_any_logits(values):
    logits = torch.tensor(values, requires_grad=True)
    others = logits.double().expand(len(values), -1) + torch.diag(
        torch.full_like(logits, -torch.inf)
    )
    actual = convert_class_logits(logits)
    torch.testing.assert_close(actual, (logits - others.logsumexp(1)).float(), atol=1e-4, rtol=1e-5)
    assert torch.autograd.grad(actual.sum(), logits)[0].isfinite().all()
