"""Runs a call on the CPU with a GPU's policies, and counts what would cost time on one."""

import contextlib
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from thundernna_ext.engines import policy, profile
from thundernna_ext.models import ModelAdapter
from thundernna_ext.runtime import slots
from thundernna_ext.runtime.cuda_graphs import GraphExecutor

GPU = torch.device("cuda")
HOST_READS = profile._HOST_SYNC_FUNCTIONS - {torch.Tensor.numpy}  # It always follows `cpu`.


@dataclass
class WorkCounts:
    iteration_count: int = 0  # They run one after another.
    unreplayed_count: int = 0  # Of those, outside a graph.
    float32_gradient_count: int = 0  # Of those, with a gradient in full precision.
    float32_query_count: int = 0  # Of those, without one.
    row_count: int = 0  # Active slots, summed over the iterations.
    # Outside the iterations and the model. Calls on host tensors count too.
    launch_count: int = 0
    host_read_count: int = 0
    model_batch_sizes: list = field(default_factory=list)  # Of passes without a fast engine.
    is_paused: bool = False

    @contextlib.contextmanager
    def pause(self):
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused


class LaunchCounter(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_launch = not (func.is_view or "empty" in func.name())
        self.counts.launch_count += is_launch and not self.counts.is_paused
        return func(*args, **(kwargs or {}))


class ReadCounter(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_indexing = func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
        is_read = func in HOST_READS or (is_indexing and profile._is_host_sync_index(args[1]))
        self.counts.host_read_count += is_read and not self.counts.is_paused
        return func(*args, **(kwargs or {}))


def use_gpu_policies(monkeypatch, work_factor):
    """The model is treated as if each sample took `work_factor` times its multiply-adds."""
    get_chunk_size = policy.get_chunk_size
    monkeypatch.setattr(policy, "get_chunk_size", lambda _, *more: get_chunk_size(GPU, *more))
    monkeypatch.setattr(policy, "get_low_precisions", lambda *_: {"float16"})
    monkeypatch.setitem(slots._WORK_PER_SYNC, "cpu", slots._WORK_PER_SYNC["cuda"] / work_factor)


def count_work(monkeypatch, function):
    """Return the result of `function` and its counts."""
    counts, create_executor = WorkCounts(), slots.SlotLoop._create_executor

    def create_counted_executor(loop):
        executor = create_executor(loop)
        run_steps, finish = executor.run_steps, executor.finish
        is_float32 = not loop.context.engines.is_low_precision

        def count_iteration(run, has_gradient):
            with counts.pause():
                counts.iteration_count += 1
                counts.unreplayed_count += not executor.is_state_reused
                counts.float32_gradient_count += is_float32 and has_gradient
                counts.float32_query_count += is_float32 and not has_gradient
                counts.row_count += int(executor.state.active_mask.sum())
                run()

        def run_counted_steps(count):
            for _ in range(count):
                count_iteration(lambda: run_steps(1), loop.method.gradient_passes_per_step > 0)

        executor.run_steps = run_counted_steps
        executor.finish = lambda: count_iteration(finish, False)
        return executor

    capture, run_model = GraphExecutor._capture, ModelAdapter.run_model

    def run_counted_model(adapter, x, *arguments, **keywords):
        counts.model_batch_sizes += [len(x)] if type(x) is torch.Tensor else []
        with counts.pause():
            return run_model(adapter, x, *arguments, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(slots.SlotLoop, "_create_executor", create_counted_executor)
        patch.setattr(GraphExecutor, "_capture", counts.pause()(capture))
        patch.setattr(ModelAdapter, "run_model", run_counted_model)
        with LaunchCounter(counts), ReadCounter(counts):
            return function(), counts
