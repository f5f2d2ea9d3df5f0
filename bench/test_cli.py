"""The command: its start-up, throughput and peak memory, and its statistics against references."""

import csv
import json
import math
import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from bench.timing import time_call
from tests import assets
from thundernna_ext import evaluate

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "thundernna_ext.cli"]
# A child inherits its parent's peak memory, so a small launcher measures the command.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
TIMESTAMP_FACTORY = """
import pathlib, time, torch

def create_model():
    pathlib.Path(__file__).with_name("timestamp").write_text(str(time.time()))
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2))
"""


def run_process(*arguments):
    """Return the seconds and the peak resident megabytes of a new process."""
    start = time.perf_counter()
    command = [sys.executable, "-c", LAUNCHER, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    kibibytes = int(subprocess.check_output(command, cwd=ROOT, env=environment))
    return {"seconds": time.perf_counter() - start, "peak_megabytes": kibibytes * 1024 / 1e6}


def run_command(name, images, model, output_directory, device, *options):
    """Return the contents of results.json, and the figures of run_process."""
    arguments = name, images, "--model", model, "--out", output_directory, "--device", device
    figures = run_process(*COMMAND, *arguments, *options)
    return json.loads((output_directory / "results.json").read_text()), figures


def read_column(output_directory, name):
    with open(output_directory / "samples.csv", encoding="utf-8-sig") as table:
        return [row[name] for row in csv.DictReader(table)]


def save_cifar10(path, count):
    images, labels = assets.load_cifar10("test")
    indices = torch.arange(count) % len(images)
    np.savez(path, images=(images * 255).round().byte()[indices], labels=labels[indices])
    return path


def test_start_up(data_dir, device, scale_count, record, tmp_path):
    """From launch until a `file.py:factory` is called, and until 24 small images are reported."""
    (tmp_path / "model.py").write_text(TIMESTAMP_FACTORY)
    model, images = f"{tmp_path}/model.py:create_model", data_dir / "format1" / "images"
    samples = {"until_factory": [], "whole_run": [], "import_torch": [], "help": []}
    for index in range(scale_count(3)):
        start = time.time()
        options = "--eps", "2/255", "--no-labels"
        results, figures = run_command(
            "attack", images, model, tmp_path / f"{index}", device, *options
        )
        assert results["samples"] == 24
        samples["until_factory"].append(float((tmp_path / "timestamp").read_text()) - start)
        samples["whole_run"].append(figures["seconds"])
        script = "import time, torch; print(time.time())"
        start = time.time()
        samples["import_torch"].append(
            float(subprocess.check_output([sys.executable, "-c", script])) - start
        )
        samples["help"].append(run_process(*COMMAND, "--help")["seconds"])
    record({}, {name: {"seconds": statistics.median(times)} for name, times in samples.items()})


@pytest.mark.parametrize("name", ["attack", "evaluate"])
def test_throughput(data_dir, device, record, tmp_path, name):
    """Beside the library, which gets decoded images in memory and saves nothing."""
    model, (images, labels, _) = assets.load_resnet18().to(device), assets.load_photos()
    loader, eps = DataLoader(TensorDataset(images, labels), 50), 4 / 255
    options = {"method": "thundernna" if name == "attack" else None, **assets.IMAGENET}
    expected, seconds = time_call(lambda: evaluate(model, loader, budgets=[eps], **options), device)
    photos, factory = data_dir / "photos", "bench/resnet18.py:create_model"
    arguments = "--eps", "4/255", "--labels", photos / "labels.csv"
    results, process = run_command(name, photos, factory, tmp_path, device, *arguments)
    figures = {
        "command": {"seconds": results["run"]["seconds"]},
        "library": {"seconds": seconds},
        "process": process,
    }
    record({"command": name, "samples": len(images)}, figures)
    assert results["clean_accuracy"] == pytest.approx(expected.clean_accuracy, abs=0.005)
    assert results["budgets"][0]["accuracy"] == pytest.approx(expected.accuracy[eps], abs=0.005)


@pytest.mark.parametrize("options", [(), ("--save-images",)], ids=["verdicts", "save_images"])
def test_command_memory(data_dir, device, scale_count, record, tmp_path, options):
    figures, arguments = {}, ("--eps", "8/255", "--method", "pgd", "--steps", "2", *options)
    for name, count in [("small", scale_count(2000)), ("large", scale_count(20000))]:
        archive = save_cifar10(tmp_path / f"{name}.npz", count)
        model = "bench/cnn_a.py:create_adv"
        results, process = run_command(
            "evaluate", archive, model, tmp_path / name, device, *arguments
        )
        figures[name] = process | {"samples": count}
        assert results["samples"] == count
    growth = figures["large"]["peak_megabytes"] / figures["small"]["peak_megabytes"] - 1
    figures["large"]["growth_percent"] = 100 * growth
    record({"save_images": bool(options)}, figures)
    assert growth <= 0.1


def compute_exact_distance(weight, x):
    """Bisect for the L-infinity distance from `x` to the plane weight . x = 0, inside 0..1."""
    direction, low, high = -(weight @ x).sign() * weight.sign(), 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        has_crossed = (weight @ (x + middle * direction).clamp(0, 1)) * (weight @ x) <= 0
        low, high = (low, middle) if has_crossed else (middle, high)
    return high


def test_linear_curve(data_dir, device, record, tmp_path):
    directory = data_dir / "format1"
    model = f"{directory}/model.py:create_model"
    run_command("evaluate", directory / "images", model, tmp_path, device)
    weight = runpy.run_path(str(directory / "model.py"))["create_model"]()[1].weight.detach()
    errors = []
    for file, distance in zip(
        *(read_column(tmp_path, key) for key in ("file", "distance")), strict=True
    ):
        pixels = torch.from_numpy(np.array(Image.open(directory / "images" / file)))
        x = pixels.permute(2, 0, 1).flatten().double() / 255
        errors.append(abs(float(distance) / compute_exact_distance(weight[0].double(), x) - 1))
    record({"samples": len(errors)}, {"ours": {"max_error_percent": 100 * max(errors)}})
    assert len(errors) == 24 and max(errors) <= 1e-3


def test_diff(data_dir, device, scale_count, record, tmp_path):
    """Beside SciPy's exact McNemar test on the two runs' verdicts."""
    stats = pytest.importorskip("scipy.stats")
    archive, is_robust = save_cifar10(tmp_path / "cifar10.npz", scale_count(1000)), []
    for name in ("adv", "mix4"):
        model = f"bench/cnn_a.py:create_{name}"
        run_command("evaluate", archive, model, tmp_path / name, device, "--eps", "2/255")
        is_robust.append(np.array(read_column(tmp_path / name, "verdict@2/255")) == "robust")
    run_process(*COMMAND, "diff", tmp_path / "adv", tmp_path / "mix4", "--out", tmp_path / "diff")
    (row,) = json.loads((tmp_path / "diff" / "results.json").read_text())["budgets"]
    before, after = is_robust
    gained, lost = int((after & ~before).sum()), int((before & ~after).sum())
    expected = {
        "change": (gained - lost) / len(before),
        "p_value": stats.binomtest(gained, gained + lost).pvalue if gained + lost else 1.0,
    }
    ours = {key: row[key] for key in expected}
    record({"samples": len(before)}, {"ours": ours, "scipy": expected})
    assert all(math.isclose(ours[key], expected[key], rel_tol=1e-6) for key in expected)
