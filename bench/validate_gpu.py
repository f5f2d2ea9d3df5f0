"""Builds, measures and tests the project on a GPU. Needs no network and no data.

Each result is appended to the output at once; a stage that fails or hangs does not stop the next.
The exit status is 1 if any stage failed or timed out.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from bench.processes import Worker, run_commands
from bench.records import DEFAULT_OUTPUT, OUTPUT_VARIABLE, append_record

ROOT = Path(__file__).resolve().parents[1]
DEFAULT_TIMEOUTS = {
    "build": 120,
    "main": 60,
    "tests": 150,
    "bandwidth": 30,
    "training": 60,
    "attacks": 150,
    "evaluation": 150,
    "sanitizer": 90,
}
OPTIONAL_TIMEOUTS = {"benchmarks": 400, "cpu": 400}
TIMEOUTS = DEFAULT_TIMEOUTS | OPTIONAL_TIMEOUTS
WORKER_STAGES = {"main", "bandwidth", "evaluation", "training", "attacks"}
NETWORKS = ["resnet18", "robust_preact18", "wrn28_10", "resnet50", "vit_s", "convnext_t"]
ROBUST_NETWORK = "robust_preact18"
TOY_DEFAULTS = {
    "networks": ["wrn10_1"],
    "batch_sizes": [1, 4],
    "tests": ["tests/test_docs.py::test_links"],
    "timeouts": [(stage, 400) for stage in TIMEOUTS],  # A busy machine is no failure.
    "total_timeout": 900,
}
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def needs_build(device):
    """Return whether the libraries for `device` are missing, or older than their sources."""
    pattern = "*cuda*.so" if device == "cuda" else "*.so"
    if libraries := list((ROOT / "thundernna_ext").rglob(pattern)):
        source_time = max(path.stat().st_mtime for path in (ROOT / "csrc").rglob("*.*"))
        return source_time > max(path.stat().st_mtime for path in libraries)
    distributions = importlib.metadata.distributions(name="thundernna_ext")
    return not any(path.match(pattern) for found in distributions for path in found.files or ())


class Validation:
    """Each `run_STAGE(deadline)` method runs one stage and reports each of its tasks."""

    def __init__(self, options):
        self.options, self.failures = options, []
        self.worker = Worker(preloaded_modules=["torch", "timm", "torchattacks"])
        self.stage, self.start_time = None, time.monotonic()

    def report(self, task, status, message=""):
        seconds, self.start_time = time.monotonic() - self.start_time, time.monotonic()
        append_record(
            stage=self.stage, task=task, status=status, seconds=seconds, message=message[-4000:]
        )
        lines = message.strip().splitlines()[-1 if status == "passed" else -15 :]
        print(f"[{self.stage}] {task}: {status} in {seconds:.1f} s", *lines, sep="\n    ")
        if status in ("failed", "timeout"):
            self.failures.append(f"{self.stage} ({task})")

    def call(self, task, deadline, function_name, *arguments):
        timeout = deadline - time.monotonic()
        if timeout <= 0:
            self.report(task, "timeout", "not started: the stage's time was spent")
        else:
            arguments = self.options.device, *arguments
            name = f"bench.comparisons:{function_name}"
            self.report(task, *self.worker.call(name, arguments, timeout))

    def run_commands(self, commands, deadline):
        for task, status, output in run_commands(commands, deadline - time.monotonic(), ROOT):
            with open(self.options.output.with_suffix(".log"), "a") as log:
                log.write(f"[{self.stage}] {task}: {status}\n{output}\n")
            if self.stage == "sanitizer" and "Device not supported" in output:
                status, output = "skipped", "compute-sanitizer does not support this device"
            self.report(task, status, output)

    def run_build(self, deadline):
        if not needs_build(self.options.device):
            return self.report("extension", "skipped", "already built")
        environment = {"NVCC_ARCH": os.environ.get("NVCC_ARCH", "native")}
        if self.options.device == "cpu":
            environment = {"NVCC": "none"}
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        self.run_commands({"extension": (command, environment)}, deadline)

    def run_main(self, deadline):
        self.call("resnet18", deadline, "run_main_job", 2 if self.options.toy else 100)

    def run_bandwidth(self, deadline):
        batch_size, seconds = (1, 0.001) if self.options.toy else (512, 0.2)
        for name in ("float32", "channels_last", "float16", "bfloat16", "float64"):
            self.call(name, deadline, "compare_bandwidth", batch_size, name, seconds)

    def run_evaluation(self, deadline):
        if importlib.util.find_spec("pyautoattack") is None:
            self.report("pyautoattack", "skipped", "timing ours alone; install it to compare")
        name, count = ("perceptron", 2) if self.options.toy else (ROBUST_NETWORK, 1000)
        self.call(name, deadline, "compare_evaluation", name, count)

    def run_training(self, deadline):
        name, *sizes = ("wrn10_1", 4, 2, 0.01) if self.options.toy else (ROBUST_NETWORK, 128, 10, 1)
        self.call(name, deadline, "compare_training", name, *sizes)

    def run_attacks(self, deadline):
        options = self.options
        if importlib.util.find_spec("torchattacks") is None:
            message = "timing ours alone; run `pip install --no-deps torchattacks` to compare"
            self.report("torchattacks", "skipped", message)
        steps, seconds = (2, 0.01) if options.toy else (10, 0.5)
        for name in options.networks:
            # A network that hangs leaves half of the remaining time to the others.
            share = 1 if name == options.networks[-1] else 0.5
            task_deadline = time.monotonic() + share * (deadline - time.monotonic())
            self.call(
                name, task_deadline, "compare_network", name, options.batch_sizes, steps, seconds
            )

    def run_tests(self, deadline):
        command = [
            *PYTEST,
            "-rfE",
            "--durations=5",
            "--continue-on-collection-errors",
            *self.options.tests,
        ]
        if self.options.device == "cuda":
            command += ["-k", "cuda or graph"]
        process_count = min(len(os.sched_getaffinity(0)) // 2, 8)
        if process_count > 1 and not self.options.toy:
            command.append(f"--numprocesses={process_count}")
        self.run_commands({"pytest": (command, {"OMP_NUM_THREADS": "2"})}, deadline)

    def run_sanitizer(self, deadline):
        device = self.options.device
        if device == "cpu":
            name = "bench.kernel_workload:launch_kernels"
            outcome = self.worker.call(name, (device,), deadline - time.monotonic())
            return self.report("kernels without a sanitizer", *outcome)
        if shutil.which("compute-sanitizer") is None:
            return self.report("compute-sanitizer", "skipped", "compute-sanitizer is not on PATH")
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
        workload = [sys.executable, "-m", "bench.kernel_workload", device]
        # The caching allocator would hide an access past the end of a tensor.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        # cuDNN's and cuBLAS's kernels are outside this project, and slow to check for races.
        tools = {"memcheck": [], "racecheck": ["--kernel-name", "kns=thundernna"]}
        commands = {
            tool: ([*sanitizer, f"--tool={tool}", *flags, *workload], environment)
            for tool, flags in tools.items()
        }
        self.run_commands(commands, deadline)

    def create_benchmark_command(self, expression, device):
        scale = f"--scale={self.options.scale}"
        return [*PYTEST, "--benchmark", "-s", scale, "-k", f"({expression}) and {device}"]

    def run_benchmarks(self, deadline):
        commands = {
            expression: (self.create_benchmark_command(expression, self.options.device), {})
            for expression in self.options.select
        }
        self.run_commands(commands, deadline)

    def run_cpu(self, deadline):
        cores, commands = sorted(os.sched_getaffinity(0)), {}
        environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
        for expression in self.options.select:
            pinning = ["taskset", "-c", f"{cores.pop()},{cores.pop()}"]
            command = self.create_benchmark_command(expression, "cpu")
            commands[expression] = [*pinning, *command], environment
        self.run_commands(commands, deadline)

    def run(self):
        options = self.options
        final_deadline = time.monotonic() + options.total_timeout
        with contextlib.closing(self):
            if WORKER_STAGES.intersection(options.stages):
                self.worker.start()  # Its imports overlap the build.
            for index, stage in enumerate(options.stages):
                self.stage = stage
                is_reserved = "sanitizer" in options.stages[index + 1 :]
                limit = final_deadline - is_reserved * options.timeouts["sanitizer"]
                deadline = min(time.monotonic() + options.timeouts[stage], limit)
                if deadline <= time.monotonic():
                    self.report("all", "timeout", "not started: --total-timeout was reached")
                else:
                    getattr(self, f"run_{self.stage}")(deadline)
        print(f"Failed: {', '.join(self.failures)}" if self.failures else "No stage failed.")
        return int(bool(self.failures))

    def close(self):
        self.worker.stop()


def parse_timeout(text):
    stage, _, seconds = text.partition("=")
    if stage not in TIMEOUTS or not seconds.replace(".", "", 1).isdigit():
        raise argparse.ArgumentTypeError(f"expected STAGE=SECONDS, got {text!r}")
    return stage, float(seconds)


def parse_options(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.validate_gpu", description=__doc__)
    add = parser.add_argument
    add(
        "--stages",
        nargs="+",
        choices=TIMEOUTS,
        default=list(DEFAULT_TIMEOUTS),
        metavar="STAGE",
        help=f"in order; default: {' '.join(DEFAULT_TIMEOUTS)}; optional: benchmarks cpu",
    )
    add(
        "--output",
        type=Path,
        default=Path(DEFAULT_OUTPUT),
        help="the JSON Lines file; commands' output goes to a .log file beside it",
    )
    add("--timeouts", nargs="+", type=parse_timeout, default=[], metavar="STAGE=SECONDS")
    add("--total-timeout", type=float, default=580, metavar="SECONDS")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--toy", action="store_true", help="tiny sizes, to check this program itself")
    add("--networks", nargs="+", default=NETWORKS, metavar="NAME", help="for the attacks stage")
    add("--batch-sizes", nargs="+", type=int, default=[50, 256], metavar="N")
    add("--tests", nargs="+", default=["tests"], metavar="PATH", help="for the tests stage")
    add(
        "--select",
        nargs="+",
        default=["test_cascade and robust_preact18"],
        metavar="EXPRESSION",
        help="pytest -k expressions for the benchmarks and cpu stages. They run concurrently,"
        " and in the cpu stage each has two cores of its own",
    )
    add("--scale", type=float, default=1.0, help="multiplies those stages' sample counts")
    if parser.parse_args(arguments).toy:
        parser.set_defaults(**TOY_DEFAULTS)
    options = parser.parse_args(arguments)
    core_count = len(os.sched_getaffinity(0))
    if "cpu" in options.stages and 2 * len(options.select) > core_count:
        parser.error(f"the cpu stage needs two cores for each --select, got {core_count} cores")
    options.timeouts = TIMEOUTS | dict(options.timeouts)
    options.output = options.output.resolve()
    return options


def main():
    options = parse_options()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    os.environ[OUTPUT_VARIABLE] = str(options.output)
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # Stops the child processes too.
    return Validation(options).run()


if __name__ == "__main__":
    sys.exit(main())
