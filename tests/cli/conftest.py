import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from thundernna_ext.cli import main, pipeline

from . import factories

IMAGE_COUNT = 21
ONE_STEP = ["--method", "fgsm", "--precision", "full"]


def get_model_spec(factory="create_linear"):
    return f"{factories.__file__}:{factory}"


def save_noise(path, seed=0, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path)
    return path


def load_pixels(path):
    """Return [1, C, H, W] uint8, read without the command's own code."""
    with Image.open(path) as image:
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None]


def load_directory(path):
    return torch.cat([load_pixels(file) for file in sorted(path.iterdir())])


def predict_class(path, model=None):
    return int((model or factories.create_linear())(load_pixels(path) / 255).argmax())


def read_tree(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


@dataclass
class CommandRun:
    status: int
    out: Path
    text: str

    @property
    def results(self):
        return json.loads((self.out / "results.json").read_text("utf-8"))

    @property
    def report(self):
        return (self.out / "report.html").read_text("utf-8")

    @property
    def rows(self):
        with (self.out / "samples.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def image_directory(tmp_path):
    for seed in range(IMAGE_COUNT):
        save_noise(tmp_path / "in" / f"{seed:02}.png", seed)
    return tmp_path / "in"


@pytest.fixture
def label_table(image_directory, tmp_path):
    """The predictions of `create_linear` as labels, except for the first two images."""
    rows = [
        f"{path.name},{(predict_class(path) + 5 * (index < 2)) % 12}"
        for index, path in enumerate(sorted(image_directory.iterdir()))
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    return tmp_path / "labels.csv"


@pytest.fixture
def run_cli(tmp_path, capsys):
    """Run a command in this process, with defaults for the options that are not given."""

    def run(command, *arguments, out="out", eps="4/255"):
        defaults = {"--out": tmp_path / out}
        if command != "diff":
            defaults |= {"--model": get_model_spec(), "--device": "cpu", "--eps": eps}
        words = [command, *map(str, arguments)]
        for flag, value in defaults.items():
            words += [flag, str(value)] if value and flag not in words else []
        try:
            status = main(words)
        except SystemExit as error:
            status = error.code
        return CommandRun(status, tmp_path / out, "".join(capsys.readouterr()))

    return run


@pytest.fixture
def run_with_hook(run_cli, monkeypatch):
    """Run a command in batches of 4 and call `hook` before the third. The default is Ctrl-C."""

    def interrupt():
        raise KeyboardInterrupt

    def run(*arguments, hook=interrupt, **options):
        def attack_batch(job, batch, quotas, original=pipeline.attack_batch):
            if min(batch) == 8:
                hook()
            return original(job, batch, quotas)

        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "attack_batch", attack_batch)
            return run_cli(*arguments, "--batch-size", "4", **options)

    return run
