"""The `thundernna` command.

The path of an image: `inputs` (listed, labeled, decoded) -> `pipeline` (attacked by the `job`'s
evaluators) -> `storage` (checkpointed, then published) -> `reporting`. `detection` has what
differs for an object detector.
"""

import ctypes
import io
import platform
import sys
import traceback
from collections.abc import Sequence

from .arguments import parse_arguments
from .exit_status import ExitStatus


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = parse_arguments(argv)
    if argv is None:  # The command owns the process.
        _raise_malloc_thresholds()
        if isinstance(sys.stdout, io.TextIOWrapper):  # File and class names can be any text.
            sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Each imports torch, which --help should not wait for.
        from .detection.selection import is_detection_command

        is_detection = is_detection_command(arguments)
        if is_detection and arguments.command == "diff":
            from .detection.diff.command import run_detection_diff as run_command
        elif is_detection:
            from .detection.command import run_detection as run_command
        elif arguments.command == "diff":
            from .diff import run_diff as run_command
        elif arguments.command == "universal":
            from .universal import run_universal as run_command
        else:
            from .commands import run_command
        return int(run_command(arguments))
    except KeyboardInterrupt:
        can_resume = arguments.command not in ("universal", "diff")
        remedy = "; the same command, without --overwrite, resumes" * can_resume
        print(f"\nthundernna: interrupted{remedy}", file=sys.stderr)
        return int(ExitStatus.INTERRUPTED)
    except Exception as error:  # Uncaught, it would exit with the status of a failed --fail-under.
        if arguments.debug or not isinstance(error, ValueError | OSError | ModuleNotFoundError):
            traceback.print_exc()
        print(f"thundernna: error: {error}", file=sys.stderr)
        if isinstance(error, ModuleNotFoundError):
            print("The command's libraries come with the package's [cli] extra.", file=sys.stderr)
        return int(ExitStatus.ERROR)


def _raise_malloc_thresholds() -> None:
    """glibc returns a pass's activations to the system, and the page faults cost 15% on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**29)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(arena_max, 1)  # Or each I/O thread keeps its own freed batches.
