"""The many forms in which torch accepts the arguments of one layer."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np


def expand_sizes(value: Any, dim_count: int) -> tuple[int, ...]:
    """A stride, padding or kernel size, from one integer of any type or a sequence of them."""
    sizes = value if type(value) is tuple else np.ravel(value)
    sizes = tuple(map(int, sizes))
    return sizes * dim_count if len(sizes) == 1 else sizes


@cache
def has_signature(rule: Callable[..., Any], positional_count: int, *names: str) -> bool:
    """Whether `rule` takes a context and then such arguments."""
    try:
        inspect.signature(rule).bind(*range(positional_count + 1), **dict.fromkeys(names))
    except TypeError:
        return False
    return True
