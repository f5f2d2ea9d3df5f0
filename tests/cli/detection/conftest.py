import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.detectors import draw_cells

from . import factories

IMAGE_COUNT = 12
CATEGORY_IDS = 3, 7, 20


def get_model_spec(factory="create_cell_detector"):
    return f"{factories.__file__}:{factory}"


def compute_reference_metrics(ground_truth_path, detections_path):
    """AP, AP50 and recall from pycocotools."""
    ground_truth = COCO(ground_truth_path)
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(detections_path)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[[0, 1, 8]].tolist()


@pytest.fixture
def coco(tmp_path):
    """Writes 48x32 images for `CellDetector`, and returns their annotations. Image 0 has no
    object, image 1 has a crowd region, the scores tie, and the ids descend."""
    generator, images, annotations = np.random.default_rng(0), [], []
    (tmp_path / "in").mkdir(exist_ok=True)
    for index in range(IMAGE_COUNT):
        values = generator.choice([0.45, 0.51, 0.56, 0.8], 3)
        cells = [(channel, index % 6, channel, values[channel]) for channel in range(3)]
        pixels, labels = draw_cells(32, 48, *cells)
        name, image_id = f"photo{index:02}.png", 100 - 7 * index
        array = (255 * pixels).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(array).save(tmp_path / "in" / name)
        images.append({"id": image_id, "file_name": name, "width": 48, "height": 32})
        for (x, y, *_), channel in zip(labels["boxes"], labels["labels"], strict=True):
            is_crowd = (index, channel) == (1, 0)
            bbox = [0, 0, 48, 8] if is_crowd else [x, y, 8 - generator.uniform(0, 2), 8]
            entry = {"id": len(annotations) + 1, "image_id": image_id, "bbox": bbox, "area": 64}
            entry |= {"category_id": CATEGORY_IDS[channel], "iscrowd": int(is_crowd)}
            annotations += [entry] if index else []
    names = zip(CATEGORY_IDS, ["red", "green", "blue"], strict=True)
    categories = [{"id": number, "name": name} for number, name in names]
    return {"images": images, "annotations": annotations, "categories": categories}


@pytest.fixture
def run_detector(run_cli, coco, tmp_path):
    """Runs `evaluate` on the current contents of `coco`."""

    def run(*arguments, factory="create_cell_detector", command="evaluate", **options):
        (labels := tmp_path / "instances.json").write_text(json.dumps(coco))
        model = [] if "--model" in arguments else ["--model", get_model_spec(factory)]
        steps = ["--steps", 2] if command == "evaluate" else []
        inputs = tmp_path / "in", "--labels", labels, *model, *steps
        return run_cli(command, *inputs, *arguments, **options)

    return run
