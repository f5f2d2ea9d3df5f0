"""Reports each module that is constructed or copied, for which torch has no hook."""

import sys
from collections.abc import Callable
from sys import monitoring
from typing import Any

from torch import nn

from .shared_state import Restore

_UNRESERVED_TOOL_IDS = 3, 4


def observe_construction(callback: Callable[[Any], None]) -> Restore:
    """Only the two constructors are instrumented, so no other code slows down."""
    tool_id = min(_UNRESERVED_TOOL_IDS, key=lambda each: monitoring.get_tool(each) is not None)
    constructors = nn.Module.__init__.__code__, nn.Module.__setstate__.__code__
    event = monitoring.events.PY_START
    monitoring.use_tool_id(tool_id, "thundernna_ext")
    monitoring.register_callback(
        tool_id, event, lambda *_: callback(sys._getframe(1).f_locals.get("self"))
    )
    for code in constructors:
        monitoring.set_local_events(tool_id, code, event)

    def stop_observing() -> None:
        for code in constructors:
            monitoring.set_local_events(tool_id, code, monitoring.events.NO_EVENTS)
        monitoring.free_tool_id(tool_id)

    return stop_observing
