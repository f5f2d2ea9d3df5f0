import contextlib
from types import SimpleNamespace

import pytest
import torch

from thundernna_ext.engines import policy
from thundernna_ext.runtime.cuda_graphs import GraphExecutor


@pytest.fixture
def captures(device, monkeypatch):
    """The slot count of each capture. On the CPU, a replay repeats the recorded launches."""
    sizes, capture = [], GraphExecutor._capture
    monkeypatch.setattr(
        GraphExecutor,
        "_capture",
        lambda self, state: sizes.append(len(state)) or capture(self, state),
    )
    if device == "cpu":
        stream = SimpleNamespace(wait_stream=lambda _: None)
        for name in ("Stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, lambda _: stream)
        for name in ("device", "stream"):
            monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**40)
        )
        monkeypatch.setattr(policy, "should_capture_graph", lambda *_: True)
        monkeypatch.setattr(GraphExecutor, "_record", lambda _, work: SimpleNamespace(replay=work))
    return sizes
