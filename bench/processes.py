"""Runs functions and commands in child processes, so that a crash or a hang is contained."""

import contextlib
import importlib
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import tempfile
import time
import traceback

INTERRUPT_TIMEOUT = 3


def _kill_group(pid, signal_number=signal.SIGKILL):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal_number)


def _serve(connection, preloaded_modules):
    os.setpgid(0, 0)
    for name in preloaded_modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    with contextlib.suppress(EOFError):
        while True:
            function_name, arguments = connection.recv()
            try:
                importlib.invalidate_caches()  # The extension may have been built meanwhile.
                pkgutil.resolve_name(function_name)(*arguments)
                connection.send(("passed", "", True))
            except Exception as error:
                # A CUDA error is sticky, so only a failed assertion leaves the process usable.
                is_usable = isinstance(error, AssertionError)
                connection.send(("failed", traceback.format_exc(), is_usable))


class Worker:
    """One child process for many calls, replaced after an error or a timeout."""

    def __init__(self, preloaded_modules=()):
        self.preloaded_modules, self.process = preloaded_modules, None

    def start(self):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, child_connection = context.Pipe()
            arguments = child_connection, self.preloaded_modules
            self.process = context.Process(target=_serve, args=arguments)
            self.process.start()
            child_connection.close()

    def stop(self):
        if self.process is not None:
            _kill_group(self.process.pid)
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None

    def call(self, function_name, arguments, timeout):
        """Call "module:function" and return (status, message)."""
        self.start()
        status, message, is_usable = "timeout", f"no result after {timeout:.0f} s", False
        try:
            self.connection.send((function_name, arguments))
            if self.connection.poll(timeout):
                status, message, is_usable = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join(INTERRUPT_TIMEOUT)
            status, message = "failed", f"the worker exited with code {self.process.exitcode}"
        if not is_usable:
            self.stop()
        return status, message


def _wait_for_command(process, deadline):
    try:
        return "failed" if process.wait(max(deadline - time.monotonic(), 0)) else "passed"
    except subprocess.TimeoutExpired:
        _kill_group(process.pid, signal.SIGINT)  # pytest then prints what it has so far.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(INTERRUPT_TIMEOUT)
        return "timeout"


def run_commands(commands, timeout, directory):
    """Run name -> (arguments, environment) concurrently; yield (name, status, output)."""
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        running = {}
        for name, (arguments, environment) in commands.items():
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            process = subprocess.Popen(
                arguments,
                cwd=directory,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
            stack.enter_context(process)
            stack.callback(_kill_group, process.pid)
            running[name] = process, log
        for name, (process, log) in running.items():
            status = _wait_for_command(process, deadline)
            log.seek(0)
            yield name, status, log.read()
