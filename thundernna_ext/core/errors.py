"""The errors on which a call continues by other means. Any other reaches the caller."""

import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._native.private_api import run_backward

PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
logger = logging.getLogger("thundernna_ext")


class UnsupportedError(RuntimeError):
    """An engine cannot run the model, or disagrees with it. The next engine takes over."""


def require(condition: object, reason: str = "it takes a small chain of plain layers") -> None:
    if not condition:
        raise UnsupportedError(reason)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(text in str(error) for text in ("out of memory", "allocate memory", "ALLOC_FAILED"))
    )


def call_foreign(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the model, or a torch function on its behalf, so that `is_foreign_error` can tell."""
    return function(*args, **kwargs)


def is_foreign_error(error: BaseException) -> bool:
    """Whether the model's own code raised `error`, and not this package's nor the allocator."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    own_codes = [code for code in codes if code.co_filename.startswith(PACKAGE_DIRECTORY)]
    own_codes = [code for code in own_codes if code is not run_backward.__code__]
    return own_codes[-1:] == [call_foreign.__code__] and not is_out_of_memory(error)


@contextmanager
def decline_foreign_errors() -> Iterator[None]:
    """Around a rewritten pass. If the fault is the model's own, it recurs on the next engine."""
    try:
        yield
    except Exception as error:
        if not is_foreign_error(error) or isinstance(error, UnsupportedError):
            raise
        raise UnsupportedError(f"the rewritten model raised {error!r}") from error
