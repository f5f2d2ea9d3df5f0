"""`TvmEngine`: traces the model on each call, and caches the compiled programs."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...core.errors import UnsupportedError

# The errors with which the tracer and TVM reject a program.
_REJECTIONS = RuntimeError, ValueError, AssertionError
MAX_PROGRAMS = 8
_programs: dict[tuple[Any, ...], Any] = {}  # Least recently used first. They hold no weights.


class TvmEngine:
    """Runs `function`, which maps a float32 batch to [N, C] logits, one sample at a time."""

    name = "tvm"

    def __init__(self, function: Callable[[Tensor], Tensor], tuning_trials: int = 0) -> None:
        if type(tuning_trials) is not int or tuning_trials < 0:
            raise ValueError(f"tuning_trials must be an integer >= 0, got {tuning_trials!r}")
        if importlib.util.find_spec("tvm") is None:
            raise ImportError('engine="tvm" needs Apache TVM: pip install ".[tvm]"')
        self._function = function
        self._trials = tuning_trials
        self._loaded: dict[torch.Size, tuple[Any, list[Any]]] = {}

    def compute_output(self, x: Tensor, model_kwargs: Any = None) -> Tensor:
        return self.forward(x)[0]

    def forward(
        self, x: Tensor, model_kwargs: Any = None
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The logits, and a function from their cotangent [N, C] to the gradient of `x`."""
        from .lowering import to_tvm

        if x.device.type != "cpu":
            raise ValueError(f'engine="tvm" runs on the CPU only, got images on {x.device}')
        if x.dtype != torch.float32:
            raise UnsupportedError(f'engine="tvm" runs float32 models only, got {x.dtype}')
        if len(x) == 0:
            raise ValueError('engine="tvm" needs at least one sample')
        if x.shape[1:] not in self._loaded:
            graph, weights = _trace(self._function, x[:1])
            program = _get_program(graph, self._trials)
            self._loaded[x.shape[1:]] = program, [to_tvm(weight) for weight in weights]
        program, inputs = self._loaded[x.shape[1:]]
        passes = [program["forward"](to_tvm(sample), *inputs) for sample in x.split(1)]

        def compute_vjp(grad_output: Tensor) -> Tensor:
            gradients = [
                program["backward"](to_tvm(row), *inputs, *saved)[0]
                for row, (_, *saved) in zip(grad_output.float().split(1), passes, strict=True)
            ]
            return torch.cat([torch.from_dlpack(gradient) for gradient in gradients])

        return torch.cat([torch.from_dlpack(outputs[0]) for outputs in passes]), compute_vjp


@torch.inference_mode(False)
@torch.enable_grad()
def _trace(
    function: Callable[[Tensor], Tensor], sample: Tensor
) -> tuple[fx.GraphModule, list[Tensor]]:
    """The graph `(x, grad_output, *weights) -> (logits, gradient)` and its live tensors."""

    def run_both_passes(x: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        logits = function(x.clone())
        return logits, torch.autograd.grad(logits, x, grad_output)[0]

    sample = sample.detach().clone(memory_format=torch.contiguous_format)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            grad_output = torch.zeros(function(sample.clone()).shape)
            if grad_output.ndim != 2 or len(grad_output) != 1:
                raise ValueError(f"one sample gave shape {list(grad_output.shape)}, not [1, C]")
            traced = make_fx(run_both_passes)(sample.requires_grad_(), grad_output)
    except _REJECTIONS as error:
        raise UnsupportedError(f"the model cannot be traced for TVM: {error}") from error

    graph = traced.graph
    last = graph.find_nodes(op="placeholder")[-1]
    weights = []
    for node in graph.find_nodes(op="get_attr"):
        weights.append(getattr(traced, node.target).detach())
        with graph.inserting_after(last):
            last = graph.placeholder(f"weight_{len(weights)}")
        last.meta["val"] = weights[-1]
        node.replace_all_uses_with(last)
        graph.erase_node(node)
    return fx.GraphModule({}, graph), weights


def _get_program(graph: fx.GraphModule, trials: int) -> Any:
    """The compiled form of `graph`, from the process-wide cache if it is there."""
    from . import lowering

    values = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    types = tuple((value.shape, value.dtype) for value in values)
    cache_directory = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thundernna/tvm"
    )
    key = (graph.code, types, cache_directory, trials)
    program = _programs.pop(key, None)
    if program is None:
        try:
            module = lowering.lower(graph, [torch.zeros(s, dtype=dtype) for s, dtype in types])
        except _REJECTIONS as error:
            raise UnsupportedError(f"TVM cannot convert the model: {error}") from error
        try:
            if trials and lowering.tune(module, trials, cache_directory):
                _programs.clear()  # Any of them may contain a kernel that has just been improved.
            program = lowering.build(module, cache_directory)
        except RuntimeError as error:
            raise UnsupportedError(f"TVM cannot compile the model: {error}") from error
    _programs[key] = program
    if len(_programs) > MAX_PROGRAMS:
        del _programs[next(iter(_programs))]
    return program
