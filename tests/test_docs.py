"""The documentation's examples run, and its links resolve."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from bench import tables
from tests import assets
from tests.ranks import run_on_two_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAINING_SCRIPT = ROOT / "examples" / "train_mnist.py"


def extract_examples(page):
    """Return each Python example, padded so that its line numbers are the page's."""
    text = page.read_text("utf-8")
    matches = re.finditer(r"^```python\n(.*?)^```", text, re.M | re.S)
    return ["\n" * text.count("\n", 0, match.start(1)) + match[1] for match in matches]


def create_example_namespace(page_name):
    torch.manual_seed(0)
    model, side = assets.create_small_cnn(), 32
    if page_name == "tvm.md":  # Tuning larger kernels takes minutes.
        model, side = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 10)).eval(), 2
    images = torch.randint(-8, 264, (8, 3, side, side)).clamp(0, 255) / 255
    with torch.no_grad():
        labels = model(images).argmax(1)
    return {"model": model, "images": images, "labels": labels, "loader": [(images, labels)]}


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_without_a_warning(page, recwarn, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    namespace = create_example_namespace(page.name)
    for example in extract_examples(page):
        exec(compile(example, page, "exec"), namespace)
    # The package attributes its warnings to the caller, which is the example.
    ours = [w for w in recwarn if w.filename == str(page) or "thundernna_ext" in w.filename]
    assert not [str(warning.message) for warning in ours]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_performance_tables_keep_machines_apart_and_show_the_latest_record():
    def create_record(machine, seconds):
        contenders = {"ours": {"seconds": seconds}, "torchattacks": {"speedup": 3 / seconds}}
        return {
            "benchmark": "first_call",
            "machine": machine,
            "case": {"batch": 1},
            "contenders": contenders,
        }

    records = [create_record("A", 1.0), create_record("B", 0.25), create_record("A", 2.0)]
    filled = tables.fill_tables("<!-- table: first_call -->\nstale\n<!-- end -->", records)
    header = "| Batch | Ours | Speed-up |\n|---|---|---|\n"
    expected = f"On A:\n\n{header}| 1 | 2 s | 1.50x |\n\nOn B:\n\n{header}| 1 | 250 ms | 12x |\n\n"
    assert filled == f"<!-- table: first_call -->\n{expected}<!-- end -->"
    assert tables.fill_tables(filled, records[-1:]) == filled == tables.fill_tables(filled, [])
    names = {match[2] for match in tables.MARKER.finditer(tables.PAGE.read_text("utf-8"))}
    assert names <= {*tables.TABLES, "comparisons"}


def test_a_table_has_the_columns_of_every_row():
    records = [
        {
            "benchmark": "interfaces",
            "machine": "A",
            "case": {"batch": batch, "interface": interface},
            "contenders": {"torchattacks": {"speedup": 2.0}},
        }
        for batch, interface in [(1, "attack"), (2, "run")]
    ]
    rows = tables.format_tables(records, "interfaces").splitlines()[4:6]
    assert rows == ["| 1 | 2.00x |  |", "| 2 |  | 2.00x |"]


def test_a_comparison_replaces_its_own_row_only():
    def create_record(benchmark, peer, seconds):
        contenders = {"ours": {"seconds": seconds, "ap": 0.5}, peer: {"seconds": 4.0, "ap": 16.0}}
        case = {"batch": 8, "network": "detr"}
        return {"benchmark": benchmark, "machine": "A", "case": case, "contenders": contenders}

    text, trades = "<!-- table: comparisons -->\n<!-- end -->", ("trades", "handwritten")
    for record in (*trades, 3.0), ("detr", "art", 2.0), (*trades, 1.0):
        text = tables.fill_tables(text, [create_record(*record)])
    assert text.splitlines()[3:-2] == [
        "| Work | Samples | Peer | Time, ours | Time, peer | Strength | Ours | Peer's |",
        "|---|---|---|---|---|---|---|---|",
        "| TRADES step | 8 | Hand-written | 1 s | 4 s |  |  |  |",
        "| Detection, detr | 8 | ART | 2 s | 4 s | AP % | 0.5 | 16 |",
    ]


@pytest.mark.parametrize("launcher", ["python", "torchrun"])
def test_the_training_example_learns(data_dir, tmp_path, launcher, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = assets.load_mnist(9000, "train")
    np.savez("subset.npz", x_train=(images * 255).round().byte(), y_train=labels)
    arguments = [str(TRAINING_SCRIPT), "subset.npz", "--epochs=3", "--steps=1"]
    if launcher == "python":
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        run_on_two_ranks("examples.train_mnist", *arguments[1:])
    model = assets.create_mnist_cnn()
    model.load_state_dict(torch.load("mnist_robust.pt", map_location="cpu"))
    images, labels = assets.load_mnist()
    assert (model(images).argmax(1) == labels).double().mean() > 0.6  # Chance is 0.1.
