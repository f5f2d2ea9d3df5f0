"""Reference counts for changes to state that concurrent calls share."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

# Reentrant, because an overridden train() runs under it and may itself start an attack.
LOCK = threading.RLock()


@dataclass(slots=True)
class _Entry:
    value: Any
    restore: Callable[[Any], object] | None
    reference_count: int = 0


_entries: dict[Hashable, _Entry] = {}


def acquire_state[T](
    key: Hashable, apply: Callable[[], T], restore: Callable[[T], object] | None = None
) -> T:
    """The first holder of `key` calls `apply`; the last to release it passes the result to
    `restore`. Every holder gets that result."""
    with LOCK:
        entry = _entries.get(key)
        if entry is None:
            entry = _entries[key] = _Entry(apply(), restore)
        entry.reference_count += 1
        return entry.value


def retain_state(key: Hashable) -> None:
    """Adds a holder to a key that is already held."""
    with LOCK:
        _entries[key].reference_count += 1


def release_state(key: Hashable) -> None:
    with LOCK:
        entry = _entries[key]
        entry.reference_count -= 1
        if not entry.reference_count:
            del _entries[key]
            if entry.restore:
                entry.restore(entry.value)


def get_held_keys() -> list[Hashable]:
    return list(_entries)
