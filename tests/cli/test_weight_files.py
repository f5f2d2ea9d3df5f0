"""From a file to a state dict, and from there into a module."""

import enum
import functools
from argparse import Namespace
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from thundernna_ext.cli.inputs.weight_file import WeightFile, read_weight_file
from thundernna_ext.cli.inputs.weight_loading import load_weights


class AttributeDict(dict):
    """As Lightning's container of hyperparameters."""


class Stage(enum.Enum):
    FIT = "fit"


class FileWriter:
    """Creates `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def create_network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 5))


STATE, EMA_STATE = (create_network(seed).state_dict() for seed in (1, 2))


def add_prefix(prefix, state=STATE):
    return {prefix + key: tensor for key, tensor in state.items()}


def save_and_read(tmp_path, content, **options):
    torch.save(content, tmp_path / "last.ckpt", **options)
    return read_weight_file(tmp_path / "last.ckpt")


def load_state(state):
    network = create_network()
    source = load_weights(network, WeightFile(Path("last.ckpt"), "", "", state, {}))
    return network.state_dict(), source


@pytest.mark.parametrize(
    ("content", "entry", "expected"),
    [
        (STATE, "", STATE),
        ({"state_dict": STATE, "best": torch.eye(2)}, "state_dict", STATE),
        ({"state_dict": STATE, "state_dict_ema": EMA_STATE}, "state_dict_ema", EMA_STATE),
        ({"model": STATE, "model_ema": None}, "model", STATE),
        ({"model": STATE, "ema": {"module": EMA_STATE, "updates": 3}}, "ema.module", EMA_STATE),
        ({"classifier": STATE, "epoch": 3}, "classifier", STATE),
    ],
)
def test_state_dict_is_found(tmp_path, content, entry, expected):
    file = save_and_read(tmp_path, content)
    assert file.entry == entry
    torch.testing.assert_close(file.state_dict, expected)


def test_format_is_detected_from_the_content(tmp_path):
    save_file(STATE, tmp_path / "a.bin")
    torch.save(STATE, tmp_path / "b.safetensors")
    for name in "a.bin", "b.safetensors":
        torch.testing.assert_close(read_weight_file(tmp_path / name).state_dict, STATE)


def test_pickled_objects_are_not_executed(tmp_path):
    objects = {
        "writer": FileWriter(tmp_path / "marker"),
        "hyper_parameters": AttributeDict(root=tmp_path, loss=nn.CrossEntropyLoss(torch.ones(5))),
        "callbacks": {FileWriter: defaultdict(list, scores=deque([np.float64(1), 2]))},
        "others": [np.random.get_state(), functools.partial(max, 1), Stage.FIT, range(3), {1}],
        "args": Namespace(mean=[0.5], output=tmp_path),
    }
    safe_globals = set(torch.serialization.get_safe_globals())
    file = save_and_read(tmp_path, {"state_dict": STATE, **objects})
    assert not (tmp_path / "marker").exists()
    assert file.metadata["args"]["mean"] == [0.5]
    assert set(torch.serialization.get_safe_globals()) == safe_globals
    torch.testing.assert_close(file.state_dict, STATE)
    torch.load(file.path, weights_only=False)  # The control: an ordinary load does execute it.
    assert (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_network(), "no state dict"),
        ({"model": create_network()}, "no state dict"),
        ([1, 2], "no state dict"),
        ({"student": STATE, "teacher": STATE}, r"several state dicts \(student, teacher\)"),
    ],
)
def test_file_without_one_state_dict_is_an_error(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        save_and_read(tmp_path, content)


@pytest.mark.parametrize("length", [0, 5, 100, -100])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_truncated_file_is_an_error(tmp_path, save, length):
    save(STATE, path := tmp_path / "weights")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="corrupt"):
        read_weight_file(path)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["module.", "model.", "_orig_mod.", "net.", "1."]), max_size=4),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_any_prefix_and_dtype_loads(wrappers, dtype):
    saved = create_network(1).to(dtype)
    state = add_prefix("".join(wrappers), saved.state_dict())
    actual, source = load_state(state | {"criterion.weight": torch.ones(5)})
    torch.testing.assert_close(actual, saved.float().state_dict(), atol=0, rtol=0)
    assert not source.ignored_keys


@pytest.mark.parametrize(
    ("prefix", "ema_prefix"), [("model.", "model_ema.module."), ("", "ema."), ("ema_0.a.", "")]
)
def test_ema_copy_in_the_same_state_dict_is_preferred(prefix, ema_prefix):
    actual, source = load_state(add_prefix(prefix) | add_prefix(ema_prefix, EMA_STATE))
    torch.testing.assert_close(actual, EMA_STATE if ema_prefix else STATE)
    assert source.describe().startswith("EMA weights") and not source.ignored_keys


def test_buffers_outside_the_model_are_reported():
    _, source = load_state(add_prefix("model.") | {"mean": torch.ones(1, 3, 1, 1)})
    assert source.ignored_keys == ["mean"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.3.bias": None}, "1 missing: model.3.bias"),
        ({"model.4.bias": torch.ones(1)}, "1 unexpected: model.4.bias"),
        ({"head.weight": torch.ones(2, 5)}, "1 unexpected: head.weight"),
        ({"model.0.bias": torch.ones(7)}, r"shape: model.0.bias is \[7\], not \[4\]"),
        (add_prefix("teacher."), "several models, under model., teacher."),
    ],
)
def test_mismatch_names_the_keys(changes, message):
    state = add_prefix("model.") | changes
    with pytest.raises(ValueError, match=message):
        load_state({key: tensor for key, tensor in state.items() if tensor is not None})


HEAD = nn.Linear(5, 2)


@pytest.mark.parametrize(
    "content",
    [
        {"model": STATE, "head": HEAD.state_dict()},
        {"model": STATE, "output": HEAD},
        {"model": STATE, "head": HEAD.weight},
        {"model": STATE, "outputs": [HEAD.state_dict()]},
        {"state_dict": {"model": STATE, "head": HEAD.state_dict()}},
    ],
)
def test_layer_in_another_entry_is_an_error(tmp_path, content):
    with pytest.raises(ValueError, match=r"has weights outside \S*model"):
        save_and_read(tmp_path, content)


def test_model_copies_and_optimizer_state_are_ignored(tmp_path):
    optimizer = {"state": {"head.weight": {"exp_avg": HEAD.weight}}, "param_groups": []}
    content = {"model": STATE, "solver": optimizer, "best_weights": list(EMA_STATE.values())}
    assert save_and_read(tmp_path, content).entry == "model"
