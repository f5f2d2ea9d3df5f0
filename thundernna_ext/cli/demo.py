"""What `demo` adds to `evaluate`: its photos, its output directory and its examples."""

from concurrent.futures import Executor
from itertools import count
from pathlib import Path
from typing import Any

import torch

from thundernna_ext import Attack
from thundernna_ext.evaluation import Verdict

from .inputs.dataset import DirectoryDataset
from .inputs.images import convert_to_uint8
from .job import Job
from .reporting.examples import create_example, get_example_label
from .storage.layout import REPORT
from .storage.records import Records

# Photos that scikit-image ships, of objects that ImageNet has a class for.
PHOTOS = ["chelsea.png", "coffee.png", "camera.png", "motorcycle_left.png"]


def open_photos(codecs: Executor) -> DirectoryDataset:
    from skimage.data import data_dir

    return DirectoryDataset(Path(data_dir), PHOTOS, codecs)


def choose_output_directory(overwrite: bool) -> Path:
    paths = (Path("thundernna-demo" + f"-{number}" * (number > 1)) for number in count(1))
    return next(path for path in paths if overwrite or not (path / REPORT).exists())


def create_targeted_examples(job: Job, records: Records) -> list[dict[str, Any]]:
    """`evaluate` stops at the first wrong class, which is often a near synonym of the right one.
    Attack each photo that it fooled again, toward its least likely class. No figure changes."""
    is_fooled = records.columns["verdicts"][:, -1] == Verdict.FOOLED
    examples = {each["file"]: each for each in records.examples}
    classifier, eps = job.classifier, job.series[0].evaluator.budgets[-1]
    options = {name: getattr(job.arguments, name) for name in ("seed", "precision", "engine")}
    options |= {name: getattr(classifier, name) for name in ("mean", "std", "output")}
    attack = Attack(classifier.network, method="pgd", eps=eps, **options)
    for index, pixels in job.load_images(records.columns["index"][is_fooled]).items():
        if isinstance(pixels, str) or job.names[index] not in examples:
            continue
        image = convert_to_uint8(pixels)[None].to(job.device)
        label = get_example_label(examples[job.names[index]])
        result = attack.run(image, targets=attack.logits(image).argmin(1))
        if result.success and (prediction := int(result.predictions)) != label:
            pair = torch.cat([image, result.adversarial])
            example = create_example(job, index, eps, pair, [label, prediction])
            examples[example["file"]] = example | {"is_targeted": True}
    return list(examples.values())
