"""Average precision equals pycocotools', from any loader."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.utils.data import DataLoader, IterableDataset

from tests import detectors
from thundernna_ext import Attack, MaskedGradientWarning, evaluate, evaluate_union
from thundernna_ext.evaluation.detection import compute_metrics

OPTIONS = {"task": "detection", "steps": 5}


def compute_reference(labels, detections):
    """AP, AP50 and recall. Rows are x1, y1, x2, y2, the class, and a score or -1 for a crowd."""

    def convert(images):
        rows = [(index, *row) for index, each in enumerate(images) for row in each.tolist()]
        return [
            {"id": n, "image_id": index, "category_id": int(k), "bbox": [x, y, r - x, b - y]}
            | {"area": (r - x) * (b - y), "score": score, "iscrowd": int(score < 0)}
            for n, (index, x, y, r, b, k, score) in enumerate(rows, 1)
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(labels))],
        "categories": [{"id": index} for index in range(80)],
        "annotations": convert(labels),
    }
    truth.createIndex()
    evaluator = COCOeval(truth, truth.loadRes(convert(detections)), "bbox")
    evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
    return evaluator.stats[[0, 1, 8]].tolist()


@settings(max_examples=10)
@given(st.integers(0, 2**16))
def test_metrics_equal_the_reference(seed):
    generator, labels, detections = np.random.default_rng(seed), [], []
    for count in [5, 0, *generator.integers(6, size=3)]:
        starts, extents = generator.uniform(5, 40, (2, count, 2))
        is_crowd = (generator.random(count) < 0.2) & (np.arange(count) > 0)
        columns = starts, starts + extents, 7 * generator.integers(3, size=count), 1 - 2 * is_crowd
        labels.append(np.column_stack(columns))
        found = labels[-1].repeat(2, 0)
        found[:, :4] += generator.uniform(-2, 2, (2 * count, 4))
        found[:, 5] = generator.integers(1, 9, 2 * count) / 8  # With ties.
        detections.append(np.vstack([found, [0, 0, 9, 9, generator.integers(8), 0.5]]))
    assert compute_metrics(labels, detections)[:3] == pytest.approx(
        compute_reference(labels, detections)
    )


def test_a_model_without_detections_has_no_precision():
    assert compute_metrics([np.array([[0, 0, 8, 8, 1, 1.0]])], [np.empty((0, 6))]) == (
        0,
        0,
        0,
        {1: 0},
    )


def test_the_curve_of_a_real_detector_equals_the_reference(data_dir):
    images, labels = (each[:4] for each in detectors.load_coco(detectors.FASTESTDET_SIDE))
    options = {**OPTIONS, "output": detectors.decode_fastestdet, "keep_samples": True}
    result = evaluate(detectors.load_fastestdet(), [(images, labels)], budgets=4 / 255, **options)
    samples, eps = result.per_sample, 4 / 255
    truth, clean, attacked = (
        [rows[rows[:, 4] >= 0] for rows in packed]
        for packed in (samples.labels, samples.clean_predictions, samples.predictions[:, 0])
    )
    expected = compute_reference(truth, clean)
    assert [result.clean_ap, result.clean_ap50, result.clean_recall] == pytest.approx(expected)
    expected = compute_reference(truth, attacked)
    assert [result.ap[eps], result.ap50[eps], result.recall[eps]] == pytest.approx(expected)
    assert result.clean_ap > 0.1 and result.ap[eps] < 0.01


class Samples:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def collate_lists(items):
    return tuple(zip(*items, strict=True))


def test_every_kind_of_loader_gives_the_same_evaluation(cells):
    model, images, labels = cells
    pairs = list(zip(images, labels, strict=True))
    tensors = [(x, {key: torch.tensor(value) for key, value in y.items()}) for x, y in pairs[:2]]
    loaders = [
        [(images, labels)],
        [{"images": images, "labels": labels}],
        [(image[None], [objects]) for image, objects in pairs],
        Samples(pairs),
        Samples([{"image": image, "target": objects} for image, objects in pairs]),
        Stream(pairs),
        DataLoader(pairs, 2, shuffle=True, collate_fn=collate_lists),
        [*DataLoader(tensors), (images[2:], [{"image_id": 7}])],
    ]
    first, *others = (evaluate(model, each, budgets=[0, 0.05, 0.25], **OPTIONS) for each in loaders)
    assert others == [first] * len(others)
    assert first.clean_ap == first.ap[0] == 1 and first.ap[0.25] < 0.1
    assert (first.samples, first.class_samples) == (3, {0: 1, 1: 1, 2: 1})
    summary = json.loads(json.dumps(first.to_dict()))
    assert summary["clean_ap"] == 1 and summary["budgets"][2]["ap"] == first.ap[0.25]
    assert "AP50" in str(first) and "AP50" in first.to_latex()


def test_the_detections_are_those_of_the_returned_images(cells):
    model, images, labels = cells
    samples = evaluate(
        model, [(images, labels)], budgets=0.15, keep_samples=True, **OPTIONS
    ).per_sample
    again = Attack(model, eps=0, task="detection").run(samples.adversarial, labels).predictions
    for packed, expected in zip(samples.predictions[:, 0], again, strict=True):
        assert torch.equal(packed[packed[:, 4] >= 0, 5], expected["scores"])


def test_the_model_is_probed_once_for_all_image_sizes():
    def count_passes(widths):
        loader = [
            tuple(zip(detectors.draw_cells(16, w, (0, 0, 0, 0.7)), strict=True)) for w in widths
        ]
        return evaluate(detectors.CellDetector(), loader, budgets=0.01, **OPTIONS).forward_passes

    clean_and_final_passes, scored_points = 2, OPTIONS["steps"] + 1
    assert count_passes([16, 24]) - count_passes([16]) == clean_and_final_passes + scored_points


def test_without_labels_the_clean_precision_is_one(cells):
    result = evaluate(cells[0], [(cells[1],)], budgets=0.25, **OPTIONS)
    assert result.clean_ap == 1 and result.ap[0.25] < 0.1 and len(result.class_samples) == 3


@pytest.mark.parametrize("threshold", [0.5, 0.999])
def test_masked_images_make_the_precision_a_range(cells, threshold):
    model, images, labels = cells
    with pytest.warns(MaskedGradientWarning):
        result = evaluate(
            lambda x: model((x * 255).round() / 255),
            [(images, labels)],
            budgets=0.25,
            score_threshold=threshold,
            **OPTIONS,
        )
    assert result.accuracy_range[0.25][0] == 0 < result.masked[0.25]


def test_labels_of_other_classes_get_a_note(cells):
    model, images, labels = cells
    shifted = [{**each, "labels": [(k + 1) % 3 for k in each["labels"]]} for each in labels]
    assert "class indices" in evaluate(model, [(images, shifted)], budgets=0, **OPTIONS).notes[0]


def test_what_would_overstate_the_precision_is_refused(cells):
    model, loader = cells[0], [cells[1:]]
    with pytest.raises(ValueError, match="overstate AP"):
        evaluate(model, loader, budgets=0.1, task="detection", method="cascade")
    with pytest.raises(ValueError, match="for each norm"):
        evaluate_union(model, loader, {"linf": 0.1, "l2": 1}, task="detection")
    with pytest.raises(ValueError, match="No image has an object"):
        evaluate(model, [(cells[1][2:], cells[2][2:])], budgets=0.1, **OPTIONS)


@pytest.mark.parametrize(
    ("norm", "eps", "method"),
    [("linf", 0.1, "cosine_pgd"), ("l2", 1, "cosine_pgd"), ("l1", 9, "apgd"), ("l0", 9, "apgd")],
)
def test_the_default_method_suits_the_norm(norm, eps, method):
    images = torch.full((1, 3, 8, 8), 0.4)
    images[:, 0] = 0.52
    options = {"budgets": eps, "norm": norm, "task": "detection"}
    result = evaluate(detectors.CellDetector(), [(images,)], **options)
    assert (result.settings["method"], result.settings["steps"]) == (method, 100)
    assert result.fooled[eps] == result.correct == 1


def test_the_default_method_leaves_a_clean_image_without_gradient():
    pairs = [detectors.draw_cells(16, 16, (0, 0, index % 3, 0.56)) for index in range(6)]
    detector, loader = detectors.CellDetector(), [tuple(map(list, zip(*pairs, strict=True)))]
    result = evaluate(
        lambda x: detector(x.clamp(0.42, 0.55)), loader, budgets=0.2, task="detection"
    )
    assert result.fooled[0.2] == result.correct == 6
