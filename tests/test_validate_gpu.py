"""bench.validate_gpu runs on the CPU at toy sizes, and contains failures."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench import validate_gpu
from bench.processes import Worker, run_commands
from bench.records import OUTPUT_VARIABLE

ROOT = Path(__file__).parents[1]


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_stage_passes_without_data(tmp_path):
    output = tmp_path / "results.jsonl"
    environment = {key: value for key, value in os.environ.items() if key != "THUNDERNNA_DATA"}
    command = [sys.executable, "-m", "bench.validate_gpu", "--device=cpu", "--toy"]
    subprocess.run([*command, "--output", output], cwd=ROOT, env=environment, check=True)
    records = read_records(output)
    passed = [record["stage"] for record in records if record.get("status") == "passed"]
    expected = ["main", "tests", "bandwidth", "training", "attacks", "evaluation", "sanitizer"]
    assert [stage for stage in dict.fromkeys(passed) if stage != "build"] == expected
    attacks = [record for record in records if record.get("benchmark") == "attacks"]
    assert [record["case"]["batch"] for record in attacks] == [1, 4]
    for record in attacks:
        assert {"seconds", "engine", "precision", "accuracy"} <= record["contenders"]["ours"].keys()


def test_a_stage_that_hangs_does_not_stop_the_next(tmp_path, monkeypatch):
    output = tmp_path / "results.jsonl"
    monkeypatch.setenv(OUTPUT_VARIABLE, str(output))
    monkeypatch.setattr(validate_gpu, "PYTEST", [sys.executable, "-c", "import os; os.abort()"])
    arguments = ["--toy", "--device=cpu", "--stages", "main", "tests", "--timeouts", "main=0.05"]
    options = validate_gpu.parse_options([*arguments, f"--output={output}"])
    assert validate_gpu.Validation(options).run() == 1
    statuses = [(record["stage"], record["status"]) for record in read_records(output)]
    assert statuses == [("main", "timeout"), ("tests", "failed")]


def test_earlier_stages_leave_the_sanitizer_its_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv(OUTPUT_VARIABLE, str(tmp_path / "results.jsonl"))
    monkeypatch.setattr(validate_gpu.time, "monotonic", lambda: 0)
    options = validate_gpu.parse_options(["--stages", "tests", "sanitizer", "--total-timeout=100"])
    validation, deadlines = validate_gpu.Validation(options), []
    validation.run_tests = validation.run_sanitizer = deadlines.append
    assert validation.run() == 0 and deadlines == [10, 90]


@pytest.mark.parametrize(
    ("function_name", "argument", "timeout", "expected_status", "expected_message"),
    [
        ("math:sqrt", -1, 60, "failed", "ValueError"),
        ("os:_exit", 7, 60, "failed", "code 7"),
        ("time:sleep", 600, 0.2, "timeout", "no result"),
    ],
)
def test_worker_recovers(function_name, argument, timeout, expected_status, expected_message):
    worker = Worker()
    try:
        status, message = worker.call(function_name, (argument,), timeout)
        assert status == expected_status and expected_message in message
        assert worker.call("math:sqrt", (4,), 60) == ("passed", "")
    finally:
        worker.stop()


def test_a_command_that_hangs_keeps_its_output(tmp_path):
    commands = {"hangs": (["sh", "-c", "echo $TEXT; exec sleep 600"], {"TEXT": "started"})}
    assert list(run_commands(commands, 1, tmp_path)) == [("hangs", "timeout", "started\n")]
