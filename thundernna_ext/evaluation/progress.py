"""A progress bar, where someone can see it."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def open_progress_bar(enabled: bool, **options: Any) -> AbstractContextManager[Any]:
    """A tqdm bar with these `options` in a terminal or a notebook, and otherwise None."""
    is_interactive = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
    if not (enabled and is_interactive):
        return nullcontext()
    from tqdm.auto import tqdm  # Imported on demand: it takes longer than a small evaluation.

    return tqdm(leave=False, **options)
