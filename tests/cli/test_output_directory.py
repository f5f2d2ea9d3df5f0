"""The output directory: locked, published atomically, resumed, and shared by ranks."""

import errno
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from PIL import Image

from thundernna_ext.cli.storage.directory import OutputDirectory

from .conftest import ONE_STEP, CommandRun, get_model_spec, read_tree, save_noise

RANDOM_START = ["--method", "pgd", "--steps", "2", "--precision", "full"]


def get_outcome(run):
    return run.rows, run.results["budgets"], read_tree(run.out / "images")


def read_published(directory):
    return {k: v for k, v in read_tree(directory).items() if not k.startswith(".progress")}


def test_earlier_results_are_replaced_only_when_asked(run_cli, image_directory):
    out = run_cli("attack", image_directory).out
    for name in "mine.txt", "images/mine.png":
        (out / name).write_text("keep")
    before = read_tree(out)
    refused = run_cli("evaluate", image_directory)
    assert refused.status == 2 and "--overwrite" in refused.text and read_tree(out) == before
    expected = {"report.html", "results.json", "samples.csv", "mine.txt", "images/mine.png"}
    assert run_cli("attack", image_directory / "03.png", "--overwrite").status == 0
    assert read_tree(out).keys() == expected | {"images/03.png"}
    assert run_cli("evaluate", image_directory, *ONE_STEP, "--overwrite").status == 0
    assert read_tree(out).keys() == expected


@pytest.mark.parametrize("name", ["results.json", "samples.csv", "report.html", "images/03.png"])
def test_files_of_the_user_are_never_replaced(run_cli, image_directory, name):
    out = run_cli("attack", image_directory / "00.png").out
    (out / name).write_text("[]")
    before = read_tree(out)
    run = run_cli("attack", image_directory, "--overwrite")
    assert run.status == 2 and name in run.text and read_tree(out) == before


def test_inputs_are_never_replaced(run_cli, image_directory, tmp_path):
    own = save_noise(tmp_path / "own/images/x.png").parent
    assert "no attack wrote" in run_cli("attack", own, "--overwrite", out="own").text
    assert run_cli("evaluate", own, *ONE_STEP, "--overwrite", out="own").status == 0
    assert list(read_tree(own)) == ["x.png"]
    out = run_cli("attack", image_directory).out
    assert "both read and replaced" in run_cli("evaluate", out / "images", "--overwrite").text
    assert len(read_tree(out / "images")) == 21


def test_results_below_the_image_directory_are_not_input(run_cli, image_directory):
    for out in ("in/first", "in", "in/third"):
        assert run_cli("attack", image_directory, out=out).results["samples"] == 21


def test_second_live_run_is_refused(run_cli, run_with_hook, image_directory):
    attempts = []

    def start_other_runs():
        attempts.extend(run_cli("attack", image_directory, *each) for each in ([], ["--overwrite"]))

    run = run_with_hook("attack", image_directory, hook=start_other_runs)
    assert [(each.status, "locked" in each.text) for each in attempts] == [(2, True)] * 2
    assert (run.status, len(run.rows), len(read_tree(run.out / "images"))) == (0, 21, 21)


@pytest.mark.parametrize("is_duplicated", [False, True])
def test_nothing_is_published_unless_each_image_appears_once(
    run_with_hook, image_directory, tmp_path, is_duplicated
):
    def corrupt_checkpoint():
        first = tmp_path / f"out/.progress/{0:012}.part"
        shutil.copy(first, first.with_name(f"{1:012}.part")) if is_duplicated else first.unlink()

    run = run_with_hook("attack", image_directory, hook=corrupt_checkpoint)
    assert run.status == 2 and not read_published(run.out)
    assert ("duplicate" if is_duplicated else "4 of 21 images are missing") in run.text


def test_interrupted_run_resumes_after_copying(run_cli, run_with_hook, image_directory, tmp_path):
    interrupted = run_with_hook("attack", image_directory, *RANDOM_START)
    assert interrupted.status == 130 and not read_published(interrupted.out)
    for name in "in", "out":
        shutil.copytree(tmp_path / name, tmp_path / "copy" / name, copy_function=shutil.copyfile)
    resumed = run_cli("attack", tmp_path / "copy/in", *RANDOM_START, out="copy/out")
    assert "Resuming: 8 of 21" in resumed.text
    restarted = run_cli("attack", image_directory, *RANDOM_START, "--overwrite")
    assert "Resuming" not in restarted.text and get_outcome(resumed) == get_outcome(restarted)


def test_different_run_is_not_resumed(run_cli, run_with_hook, image_directory):
    run_with_hook("attack", image_directory)
    assert "differs in: eps." in run_cli("attack", image_directory, eps="2/255").text
    path = image_directory / "02.png"
    status = path.stat()
    save_noise(path, seed=99)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "differs in: files." in run_cli("attack", image_directory).text


@pytest.mark.parametrize(
    "source",
    [
        "net = create_linear(seed={})\ncreate = lambda: lambda x: net(x)",
        "state = {{'bias': [torch.eye(12)[0] * {} * 1e-7]}}\nnet = create_linear()\n"
        "create = lambda: lambda x: net(x) + state['bias'][0]",
        "net = create_linear()\ncreate = lambda: lambda x: net(x) * {}",
        "net = create_linear()\ncreate = lambda: lambda x: net(x + torch.randn_like(x) * {} / 50)",
        "create = nn.Sequential(nn.Hardtanh(0, 1 / {}), create_linear())",
    ],
)
def test_changed_model_is_not_resumed(run_cli, run_with_hook, image_directory, tmp_path, source):
    def write_model(version):
        text = "from tests.cli.factories import *\n" + source.format(version)
        (tmp_path / "net.py").write_text(text)

    command = ["attack", image_directory, "--model", f"{tmp_path}/net.py:create"]
    write_model(1)
    assert run_with_hook(*command).status == 130
    write_model(2)
    refused = run_cli(*command)
    assert refused.status == 2 and re.search("differs in: (weights|the model's)", refused.text)
    write_model(1)
    assert "Resuming: 8 of 21" in run_cli(*command).text


@pytest.mark.parametrize("has_user_file", [False, True])
def test_failure_at_any_write_keeps_the_old_results(
    run_cli, image_directory, monkeypatch, has_user_file
):
    command = ["attack", image_directory / "00.png"]
    out = run_cli("attack", image_directory / "01.png").out
    if has_user_file:
        (out / "images/mine.png").write_text("keep")
    before = read_tree(out)
    for failing_call in itertools.count():
        counter = itertools.count(-failing_call)

        def inject_failure(function, counter=counter):
            def call(*arguments):
                if next(counter) == 0:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return function(*arguments)

            return call

        with monkeypatch.context() as patch:
            for name in "replace", "fsync":
                patch.setattr(os, name, inject_failure(getattr(os, name)))
            run = run_cli(*command, "--overwrite")
        if run.status == 0:
            break
        assert "No space" in run.text and read_published(out) == before
    assert failing_call >= 15 and [row["file"] for row in run.rows] == ["00.png"]


@pytest.mark.parametrize("rename_count", [2, 6])
def test_crash_while_publishing_is_rolled_back(run_cli, image_directory, monkeypatch, rename_count):
    run_cli("attack", image_directory / "01.png")
    counter = itertools.count()

    def rename(*arguments, original=OutputDirectory._rename):
        if next(counter) >= rename_count:  # so the rollback does not run either
            raise KeyboardInterrupt
        original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(OutputDirectory, "_rename", rename)
        assert not (run_cli("attack", image_directory, "--overwrite").out / "results.json").exists()
    run = run_cli("attack", image_directory)
    assert "Resuming: 21 of 21" in run.text
    assert get_outcome(run) == get_outcome(run_cli("attack", image_directory, out="expected"))


def test_killed_run_is_finished_by_two_ranks(run_cli, image_directory, tmp_path):
    Image.new("RGB", (8, 8), "white").save(image_directory / "13.png")
    options = ["--model", get_model_spec("create_killable"), "--eps", "4/255", "--device", "cpu"]
    options += [*RANDOM_START, "--batch-size", "4"]
    out = tmp_path / "ranks"
    command = ["-m", "thundernna_ext.cli", "attack", image_directory, *options, "--out", out]
    killed = subprocess.run(
        [sys.executable, "-X", "importtime", *command],
        env=os.environ | {"KILL_ON_WHITE": "1"},
        capture_output=True,
        text=True,
    )
    assert killed.returncode == -signal.SIGKILL and not read_published(out)
    slow_imports = r"\| +(torch\._dynamo|torchvision|timm|transformers|scipy|sympy)$"
    assert not re.findall(slow_imports, killed.stderr, re.MULTILINE)

    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launcher += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    ranks = subprocess.run([*launcher, *command], capture_output=True, text=True, timeout=240)
    assert ranks.returncode == 0, ranks.stderr
    assert ranks.stdout.count("Resuming") == 1
    run = CommandRun(0, out, ranks.stdout)
    assert run.results["run"]["processes"] == 2 and not (out / ".progress").exists()
    assert get_outcome(run) == get_outcome(run_cli("attack", image_directory, *options))
