"""Detectors for `--model factories.py:NAME`."""

import torch

from tests import detectors


def create_cell_detector():
    return detectors.CellDetector()


def create_color_blind_detector():
    """Misses the classes 1 and 2."""
    model = detectors.CellDetector()
    return lambda images: model(images * torch.tensor([1, 0.5, 0.5])[:, None, None])


def create_corner_blind_detector():
    """Misses the class 0 in the last cell of the first row."""
    model, mask = detectors.CellDetector(), torch.ones(3, 32, 48)
    mask[0, :8, 40:] = 0
    return lambda images: model(images * mask)


def create_rounding_detector():
    model = detectors.CellDetector()
    return lambda images: model((255 * images).round() / 255)


def create_normalized_detector():
    """Takes (pixels - 0.4) / 0.2. Its gradient is 0 for inputs in 0.4..0.6."""
    model = detectors.CellDetector()
    return lambda images: model(torch.where(abs(images - 0.5) < 0.1, 0.5, 0.2 * images + 0.4))


def create_inverted_box_detector():
    """Its most confident boxes have x2 < x1, y2 < y1, or both."""
    model = detectors.CellDetector()
    inverted = torch.tensor([[48.0, 24, 40, 32], [0, 32, 8, 24], [24, 32, 16, 24]])

    def detect(images):
        boxes, scores = (each.clone() for each in model(images))
        boxes[:, -3:], scores[:, -3:] = inverted, 0.999
        return boxes, scores

    return detect


def create_list_detector():
    """Returns its detections only, with classes from 1."""
    model = detectors.CellDetector()

    def detect(images):
        boxes, scores = model(images)
        scores, classes = scores.max(2)
        return [
            {"boxes": b, "labels": c + 1, "scores": s}
            for b, c, s in zip(boxes, classes, scores, strict=True)
        ]

    return detect


def create_retinanet():
    return detectors.create_torchvision_detector("RetinaNet")


def create_fastestdet():
    network = detectors.load_fastestdet()
    return lambda images: detectors.decode_fastestdet(network(images))


def create_yolos():
    from transformers import YolosConfig, YolosForObjectDetection

    sizes = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 8, "image_size": [32, 48]}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_detection_tokens": 5}
    names = dict(enumerate(["blue", "N/A", "red", "N/A", "green"]))
    return YolosForObjectDetection(YolosConfig(**sizes, **counts, id2label=names))
