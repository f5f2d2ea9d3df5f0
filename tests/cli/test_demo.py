import re

import torch

from thundernna_ext.cli import demo, main

from .conftest import CommandRun, read_tree


def test_demo_evaluates_and_pictures_unrelated_classes(tmp_path, monkeypatch, capsys):
    def create_example(job, index, eps, pair, classes, original=demo.create_example):
        logits = job.classifier.compute_logits(pair)
        assert pair.dtype == torch.uint8 and pair.int().diff(dim=0).abs().max() <= eps * 255
        assert logits.argmax(1).tolist() == classes and logits[0].argmin() == classes[1]
        names.append(job.classes.names[classes[1]])
        return original(job, index, eps, pair, classes)

    names = []
    monkeypatch.setattr(demo, "create_example", create_example)
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    first = CommandRun(0, tmp_path / "thundernna-demo", capsys.readouterr().out)
    assert first.results["attack"]["method"] == "cascade" and "Checks passed" in first.text
    assert first.results["budgets"][0]["accuracy"] == 0
    assert first.rows[1]["file"] == "coffee.png" and first.rows[1]["label_name"] == "espresso"
    assert re.findall(r'Attacked<br><b class="worse">(.*?)<', first.report) == names
    assert len(names) == len(demo.PHOTOS) and all(name in first.text for name in names)

    before = read_tree(first.out)
    monkeypatch.setattr(demo, "PHOTOS", demo.PHOTOS[:1])
    assert main(["demo", "--no-examples"]) == 0
    assert "<img" not in (tmp_path / "thundernna-demo-2/report.html").read_text("utf-8")
    assert read_tree(first.out) == before
