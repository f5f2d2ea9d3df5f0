"""Reference counts for changes to state that concurrent calls share."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

# Reentrant, because an overridden train() runs under it and may itself start an attack.
LOCK = threading.RLock()
Restore = Callable[[], Any]

_holder_counts: Counter[Hashable] = Counter()
_restores: dict[Hashable, Restore] = {}


def acquire_state(key: Hashable, apply: Callable[[], Restore]) -> Restore:
    """The first holder of `key` calls `apply`, and the last one calls the function that `apply`
    returned. Returns the function that releases this hold."""

    def release_state() -> None:
        with LOCK:
            _holder_counts[key] -= 1
            if not _holder_counts[key]:
                del _holder_counts[key]
                _restores.pop(key)()

    with LOCK:
        if key not in _restores:
            _restores[key] = apply()
        _holder_counts[key] += 1
    return release_state
