"""The command's exit statuses."""

from enum import IntEnum
from typing import Any


class ExitStatus(IntEnum):
    SUCCESS = 0
    BELOW_LIMIT = REGRESSION = 1
    ERROR = 2
    SKIPPED_IMAGES = 3
    INTERRUPTED = 130


def select_exit_status(summary: dict[str, Any]) -> ExitStatus:
    if not all(check["passed"] for check in summary.get("fail_under", [])):
        return ExitStatus.BELOW_LIMIT
    return ExitStatus.SKIPPED_IMAGES if summary["skipped"] else ExitStatus.SUCCESS
