"""Detectors and labeled images for the tests and benchmarks."""

import functools
import json

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from tests import assets

FASTESTDET_SIDE = 352


@functools.cache
def read_coco_annotations():
    return json.loads((assets.get_data_directory() / "coco" / "instances.json").read_bytes())


def load_coco(side=None):
    """Return images in 0..1 and torchvision's labels, with COCO's category ids. With `side` they
    are squares, and the classes are numbered from 0, as FastestDet takes them."""
    from PIL import Image

    content, images, labels = read_coco_annotations(), [], []
    category_ids = sorted(each["id"] for each in content["categories"])
    for entry in content["images"]:
        image = Image.open(assets.get_data_directory() / "coco" / entry["file_name"]).convert("RGB")
        resized = image.resize((side, side), Image.Resampling.BILINEAR) if side else image
        pixels = torch.from_numpy(np.array(resized)).permute(2, 0, 1) / 255
        objects = [each for each in content["annotations"] if each["image_id"] == entry["id"]]
        boxes = torch.tensor([each["bbox"] for each in objects], dtype=torch.float64).view(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        classes = [each["category_id"] for each in objects]
        if side:
            boxes *= side / boxes.new_tensor(image.size * 2)
            classes = list(map(category_ids.index, classes))
        images.append(pixels.contiguous())
        is_crowd = [each["iscrowd"] for each in objects]
        labels.append({"boxes": boxes, "labels": torch.tensor(classes).long(), "iscrowd": is_crowd})
    return images, labels


def load_detr():
    from transformers import DetrForObjectDetection

    return DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()


class FlipChannels(nn.Module):
    def forward(self, images):
        return images.flip(1)


def load_fastestdet():
    import onnx2torch

    network = onnx2torch.convert(str(assets.get_data_directory() / "coco" / "fastestdet.onnx"))
    return nn.Sequential(FlipChannels(), network).eval()


def decode_fastestdet(grid):
    """From [N, 85, 22, 22] to boxes and class scores."""
    cell_count, cells = grid.shape[-1], grid.flatten(2).transpose(1, 2)
    indices = torch.arange(cell_count**2, device=grid.device)
    corners = torch.stack([indices % cell_count, indices // cell_count], 1)
    centers, extents = (corners + cells[..., 1:3].tanh()) / cell_count, cells[..., 3:5].sigmoid()
    boxes = torch.cat([centers - extents / 2, centers + extents / 2], 2) * FASTESTDET_SIDE
    return boxes, cells[..., :1] ** 0.6 * cells[..., 5:].clamp_min(1e-30) ** 0.4


class CellDetector(nn.Module):
    """Detects each 8x8 cell whose mean in a channel exceeds 0.5. The channel is the class."""

    def forward(self, images):
        means = functional.avg_pool2d(images, 8)
        rows, columns = (torch.arange(size, device=images.device) * 8.0 for size in means.shape[2:])
        starts = torch.cartesian_prod(rows, columns).flip(1)
        boxes = torch.cat([starts, starts + 8], 1).expand(len(images), -1, -1)
        return boxes, (20 * (means - 0.5)).sigmoid().flatten(2).transpose(1, 2)


def draw_cells(height, width, *objects):
    """An image of 0.4 and its labels. Each object is (row, column, class, value)."""
    image = torch.full((3, height, width), 0.4)
    for row, column, channel, value in objects:
        image[channel, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = value
    boxes = [[8 * column, 8 * row, 8 * column + 8, 8 * row + 8] for row, column, *_ in objects]
    return image, {"boxes": boxes, "labels": [each[2] for each in objects]}


def draw_shapes(count, seed, sides=(48,)):
    """Noisy images with up to two faint squares: red is class 1 and green is class 2."""
    generator, images, labels = np.random.default_rng(seed), [], []
    for index in range(count):
        side = sides[index % len(sides)]
        image, boxes, classes = generator.uniform(0.35, 0.45, (3, side, side)), [], []
        for half in generator.permutation(2)[: (1, 2, 1, 2, 0)[index % 5]]:
            extent, channel = generator.integers(14, 22), generator.integers(2)
            x = half * side // 2 + generator.integers(side // 2 - extent)
            y = generator.integers(side - extent)
            image[channel, y : y + extent, x : x + extent] += 0.15
            boxes.append([x, y, x + extent, y + extent])
            classes.append(channel + 1)
        images.append(torch.from_numpy(image).float())
        labels.append(
            {
                "boxes": torch.tensor(boxes).float().view(-1, 4),
                "labels": torch.tensor(classes).long(),
            }
        )
    return images, labels


def create_torchvision_detector(family):
    """A tiny, untrained one for `draw_shapes`."""
    from torchvision.models import detection
    from torchvision.models.detection import anchor_utils, faster_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Conv2d(n, 32, 3, 2, 1), nn.ReLU()) for n in (3, 32, 32)]
    backbone = nn.Sequential(*layers, nn.BatchNorm2d(32))
    backbone.out_channels = 32
    common = {"image_mean": [0.4] * 3, "image_std": [0.1] * 3}
    if family == "SSD":
        anchors = anchor_utils.DefaultBoxGenerator([[2]], scales=[0.3, 0.5])
        backbone.out_channels = [32]
        return detection.ssd.SSD(backbone, anchors, (48, 48), 3, **common)
    common |= {"min_size": 48, "max_size": 96}
    anchors = anchor_utils.AnchorGenerator(((8 if family == "FCOS" else 18,),), ((1.0,),))
    if family != "FasterRCNN":
        return getattr(detection, family)(backbone, 3, anchor_generator=anchors, **common)
    return detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=anchors,
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=faster_rcnn.TwoMLPHead(32 * 9, 32),
        box_predictor=faster_rcnn.FastRCNNPredictor(32, 3),
        rpn_post_nms_top_n_test=20,
        **common,
    )
