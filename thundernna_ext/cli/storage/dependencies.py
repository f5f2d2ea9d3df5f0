"""Finds the inputs that depend on a directory entry which a run would delete or replace."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path


def find_dependent_path(paths: Iterable[Path], entries: Iterable[Path]) -> Path | None:
    """Return the first of `paths` whose resolution visits one of `entries`, if any.

    Resolution visits every ancestor, and every link of a chain as well as its final target.
    """
    identities = {_identify_entry(entry) for entry in entries if os.path.lexists(entry)}

    @lru_cache(maxsize=4096)
    def visits_entry(path: Path) -> bool:
        if path == path.parent:
            return False
        if visits_entry(path.parent) or _identify_entry(path) in identities:
            return True
        return path.is_symlink() and visits_entry(path.parent.resolve() / path.readlink())

    # A dangling or cyclic link has no content to lose.
    existing = filter(os.path.exists, paths if identities else ())
    return next((path for path in existing if visits_entry(path.absolute())), None)


def _identify_entry(path: Path) -> tuple[int, int, int]:
    """Equal for all spellings of an entry, but not for a hard link in another directory."""
    status = path.lstat()
    return status.st_dev, status.st_ino, path.parent.stat().st_ino
