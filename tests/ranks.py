"""Runs a module on two CPU ranks. They are forked, so only torchrun itself imports torch."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_on_two_ranks(module_name, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", "--start-method=fork", "--run-path", __file__]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*command, module_name, *arguments], check=True, env=environment, timeout=240)


if __name__ == "__main__":
    try:
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
    except SystemExit as exit_request:  # torchrun expects a forked rank to return.
        assert not exit_request.code
