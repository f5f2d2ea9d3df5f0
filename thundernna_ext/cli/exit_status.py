"""The command's exit statuses."""

from enum import IntEnum


class ExitStatus(IntEnum):
    SUCCESS = 0
    BELOW_LIMIT = REGRESSION = 1
    ERROR = 2
    SKIPPED_IMAGES = 3
    INTERRUPTED = 130
