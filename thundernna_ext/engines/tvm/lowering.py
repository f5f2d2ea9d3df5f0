"""From a traced graph to a TVM program: operator converters, schedules and tuning."""

import contextlib
import hashlib
import json
import math
import operator
import os
import sys
import types
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import tvm
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from tvm import relax, s_tir, te
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter
from tvm.s_tir import meta_schedule

from ...core.errors import UnsupportedError

# Left to itself, TVM takes half of the cores and pins the calling thread, and so PyTorch, to them.
os.environ.setdefault("TVM_BIND_THREADS", "0")
os.environ.setdefault("TVM_NUM_THREADS", str(torch.get_num_threads()))

aten = torch.ops.aten
LANES = 32  # Output pixels in one register tile of a convolution.
CPU = tvm.target.codegen.llvm_get_system_cpu()
TARGET = tvm.target.Target({"kind": "llvm", "mcpu": CPU, "num-cores": tvm.runtime.num_threads()})


def to_tvm(tensor: Tensor) -> Any:
    # A copy, because TVM's kernels need an alignment that slices and mapped weights lack.
    return tvm.runtime.tensor(tensor.detach().contiguous().numpy())


class Window:
    """A 2-D sliding window that takes an `image` shape to an `output` shape."""

    def __init__(self, image: Any, output: Any, size: Any, stride: Any, pad: Any, gap: Any) -> None:
        if len(image) != 4:
            raise UnsupportedError("only 2-D convolution and pooling are supported")
        self.image, self.output = [int(n) for n in image], [int(n) for n in output]
        pairs = [np.broadcast_to(v, 2).tolist() for v in (size, stride or size, pad, gap)]
        self.size, self.stride, self.pad, self.gap = pairs
        self.taps = math.prod(self.size)

    def get_pixel(self, tap: Any, i: Any, j: Any) -> tuple[Any, Any]:
        """The pixel under one tap of window (i, j)."""
        h = i * self.stride[0] - self.pad[0] + tap // self.size[1] * self.gap[0]
        return h, j * self.stride[1] - self.pad[1] + tap % self.size[1] * self.gap[1]

    def index(self, tap: Any, i: Any, j: Any) -> Any:
        h, w = self.get_pixel(tap, i, j)
        return (h * self.image[3] + w).astype("int64")

    def read(self, x: Any, n: Any, c: Any, tap: Any, i: Any, j: Any, fill: float) -> Any:
        h, w = self.get_pixel(tap, i, j)
        inside = te.all(h >= 0, h < self.image[2], w >= 0, w < self.image[3])
        return te.if_then_else(inside, x[n, c, h, w], fill)

    def spread(self, value: Callable[..., Any]) -> Any:
        """The adjoint of `read`: each pixel sums `value(n, c, tap, i, j)` over the taps on it."""
        r, s = (te.reduce_axis((0, size)) for size in self.size)

        def pixel(n: Any, c: Any, h: Any, w: Any) -> Any:
            h, w = h + self.pad[0] - r * self.gap[0], w + self.pad[1] - s * self.gap[1]
            i, j = h // self.stride[0], w // self.stride[1]
            hit = te.all(h % self.stride[0] == 0, w % self.stride[1] == 0, h >= 0, w >= 0)
            hit = te.all(hit, i < self.output[2], j < self.output[3])
            tap = r * self.size[1] + s
            return te.sum(te.if_then_else(hit, value(n, c, tap, i, j), 0.0), [r, s])

        return te.compute(self.image, pixel, name="spread")

    def product(self, rows: int, depth: int, groups: int, left: Any, right: Any) -> Any:
        """Maps (n, g, row, i, j) to the sum over k of `left(g, row, k) * right(n, g, k, i, j)`."""
        batch, _, height, width = self.output
        tiles = [batch, groups, math.ceil(height * width / LANES)]
        k = te.reduce_axis((0, depth))

        def pack(n: Any, g: Any, tile: Any, k: Any, lane: Any) -> Any:
            pixel = te.min(tile * LANES + lane, height * width - 1)
            return right(n, g, k, pixel // width, pixel % width)

        packed = te.compute([*tiles, depth, LANES], pack, name="pack")
        sums = te.compute(
            [*tiles, rows, LANES],
            lambda n, g, t, row, lane: te.sum(left(g, row, k) * packed[n, g, t, k, lane], k),
            name="product",
        )
        return lambda n, g, row, i, j: sums[
            n, g, (i * width + j) // LANES, row, (i * width + j) % LANES
        ]


def _convolution(shape: Any, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    window, groups, rows, depth, entry = _filter(x.shape, shape, weight, *options)
    channels, taps = depth // window.taps, window.taps
    sums = window.product(
        rows,
        depth,
        groups,
        entry,
        lambda n, g, k, i, j: window.read(x, n, g * channels + k // taps, k % taps, i, j, 0.0),
    )
    return te.compute(
        shape,
        lambda n, c, i, j: sums(n, c // rows, c % rows, i, j) + (0.0 if bias is None else bias[c]),
    )


def _convolution_backward(shape: Any, grad: Any, _: Any, weight: Any, *options: Any) -> Any:
    window, groups, rows, depth, entry = _filter(shape, grad.shape, weight, *options[1:-1])
    channels = depth // window.taps
    sums = window.product(
        depth,
        rows,
        groups,
        lambda g, k, row: entry(g, row, k),
        lambda n, g, row, i, j: grad[n, g * rows + row, i, j],
    )
    return window.spread(
        lambda n, c, tap, i, j: sums(n, c // channels, c % channels * window.taps + tap, i, j)
    )


def _filter(image: Any, output: Any, weight: Any, *options: Any) -> Any:
    """A convolution's window, and its weight as one [rows, depth] matrix for each group."""
    stride, pad, gap, transposed, _, groups = options
    if transposed:
        raise UnsupportedError("transposed convolution is not supported")
    filters, channels, *size = (int(n) for n in weight.shape)
    window, rows = Window(image, output, size, stride, pad, gap), filters // groups

    def entry(g: Any, row: Any, k: Any) -> Any:
        return weight[g * rows + row, k // window.taps, k % window.taps // size[1], k % size[1]]

    return window, groups, rows, channels * window.taps, entry


def _max_pool(
    shape: Any, x: Any, size: Any, stride: Any = (), pad: Any = 0, gap: Any = 1, *_: Any
) -> Any:
    window = Window(x.shape, shape, size, stride, pad, gap)

    def first_maximum(n: Any, c: Any, i: Any, j: Any) -> Any:
        best, index = window.read(x, n, c, 0, i, j, -math.inf), window.index(0, i, j)
        for tap in range(1, window.taps):
            value = window.read(x, n, c, tap, i, j, -math.inf)
            index = te.if_then_else(value > best, window.index(tap, i, j), index)
            best = te.max(best, value)
        return best, index

    return list(te.compute(shape, first_maximum, name="pool"))


def _max_pool_backward(shape: Any, grad: Any, _: Any, *options: Any) -> Any:
    window, indices = Window(shape, grad.shape, *options[:4]), options[-1]
    return window.spread(
        lambda n, c, tap, i, j: te.if_then_else(
            indices[n, c, i, j] == window.index(tap, i, j), grad[n, c, i, j], 0.0
        )
    )


def _avg_pool_backward(shape: Any, grad: Any, _: Any, *options: Any) -> Any:
    size, stride, pad, ceil_mode, count_pad, divisor = options
    if ceil_mode or divisor or (np.any(pad) and not count_pad):
        raise UnsupportedError("average pooling must divide by the size of its window")
    window = Window(shape, grad.shape, size, stride, pad, 1)
    return window.spread(lambda n, c, tap, i, j: grad[n, c, i, j] / window.taps)


def _adaptive_pool_backward(shape: Any, grad: Any, x: Any) -> Any:
    size, rest = np.divmod(shape[-2:], [int(n) for n in grad.shape][-2:])
    if rest.any():
        raise UnsupportedError("adaptive pooling must divide its input evenly")
    return _avg_pool_backward(shape, grad, x, size.tolist(), (), 0, False, True, None)


def _var_mean(x: Tensor, dim: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    return x.var(dim, **options), x.mean(dim, options.get("keepdim", False))


# Each takes the shape of its (first) result and then the ATen operator's arguments.
KERNELS: dict[Any, Callable[..., Any]] = {
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _max_pool,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
    aten.avg_pool2d_backward.default: _avg_pool_backward,
    aten._adaptive_avg_pool2d_backward.default: _adaptive_pool_backward,
}
NORMS = [aten.native_batch_norm, aten.native_layer_norm, aten.native_group_norm]


def _convert(importer: Any, node: Any) -> Any:
    if node.target in KERNELS:
        value = node.meta["val"]
        shape = list((value if isinstance(value, Tensor) else value[0]).shape)
        arguments = fx.node.map_arg(node.args, importer.env.get)
        result = importer.block_builder.emit_te(KERNELS[node.target], shape, *arguments)
        return [result] if node.target is aten.convolution_backward.default else result
    return importer.convert_map[node.target.__name__](node)


def lower(traced: fx.GraphModule, examples: list[Tensor]) -> Any:
    """A module of fused, unscheduled kernels and the two functions that call them.

    `forward(x, *weights)` gives `(logits, *saved)`, and `backward(seed, *weights, *saved)` gives
    `(gradient,)`.
    """
    table = {**core_aten_decompositions(), **get_decompositions(NORMS)}
    table[aten.var_mean.correction] = _var_mean
    graph = make_fx(torch.func.functionalize(traced), table, "fake")(*examples).graph
    graph.eliminate_dead_code()
    x, seed, *weights = graph.find_nodes(op="placeholder")
    logits, gradient = cast(tuple[fx.Node, fx.Node], graph.output_node().args[0])
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if any(torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ()) for n in calls):
        raise UnsupportedError("it draws random numbers")
    names = {node.target.__name__ for node in calls if node.target not in KERNELS}
    if missing := names - ExportedProgramImporter().convert_map.keys():
        raise UnsupportedError(f"no converter for {', '.join(sorted(missing))}")
    early = {x, logits}
    for node in reversed(calls):
        if node in early:
            early.update(node.all_input_nodes)
    early.update(n for n in calls if n.target is operator.getitem and n.args[0] in early)
    late = [node for node in calls if node not in early]
    needed = {source for node in late for source in node.all_input_nodes}
    saved = [node for node in [x, *calls] if node in early and node in needed]

    builder = relax.BlockBuilder()
    for name, inputs, body, outputs in (
        ("forward", [x, *weights], [node for node in calls if node in early], [logits, *saved]),
        ("backward", [seed, *weights, *saved], late, [gradient]),
    ):
        importer = ExportedProgramImporter()
        importer.block_builder = builder
        for node in inputs:
            value = node.meta["val"]
            kind = relax.TensorType(list(value.shape), str(value.dtype).removeprefix("torch."))
            importer.env[node] = relax.Var(node.name, kind)
        with builder.function(name, [importer.env[node] for node in inputs]):
            with builder.dataflow():
                for node in body:
                    importer.env[node] = _convert(importer, node)
                result = builder.emit_output(relax.Tuple([importer.env[n] for n in outputs]))
            builder.emit_func_output(result)
    with TARGET:
        return relax.get_pipeline("zero")(builder.get())


def _default_schedule(kernel: Any) -> Any:
    """Inlines elementwise chains, threads the outer loops and tiles the convolutions."""
    schedule = s_tir.Schedule(kernel)
    root = schedule.get_sblock("root")
    for block in schedule.get_child_blocks(root):
        statement = schedule.get(block)
        kept = statement.name_hint.startswith(("pack", "pool")) or statement.init is not None
        if not kept and len(schedule.get_consumers(block)) == 1:
            with contextlib.suppress(s_tir.ScheduleError):  # It is also one of the outputs.
                schedule.compute_inline(block)
    for block in schedule.get_child_blocks(root):
        statement, loops = schedule.get(block), schedule.get_loops(block)
        if statement.name_hint.startswith("product"):
            *outer, row, lane, k = loops
            rows = max(n for n in range(1, 9) if int(schedule.get(row).extent) % n == 0)
            row, tile = schedule.split(row, [None, rows])
            schedule.reorder(row, k, tile, lane)
            schedule.parallel(schedule.fuse(*outer, row))
            schedule.unroll(tile)
            schedule.vectorize(lane)
            schedule.decompose_reduction(block, k)
        elif len(loops) >= 4 and all(axis.iter_type == 0 for axis in statement.iter_vars[:3]):
            schedule.parallel(schedule.fuse(*loops[: 4 if "pack" in statement.name_hint else 2]))
    return schedule.mod["main"]


def _kernels(module: Any) -> dict[Any, Any]:
    return {name: f for name, f in module.functions_items() if not isinstance(f, relax.Function)}


def _stored(kernel: Any, store: Path) -> tuple[Path, int, Any]:
    """A kernel's file in the store, the trials spent on it and its fastest known schedule."""
    identity = f"{tvm.__version__} {TARGET} {kernel.script()}"
    path = store / f"{hashlib.sha256(identity.encode()).hexdigest()}.json"
    if not path.exists():
        return path, 0, _default_schedule(kernel)
    try:
        record = json.loads(path.read_text())
        return path, int(record["trials"]), tvm.ir.load_json(record["kernel"])
    except (ValueError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"the tuning record {path} is damaged: delete it") from error


def _seconds(kernel: Any) -> float:
    library = tvm.tirx.build(kernel.with_attr("global_symbol", "main"), TARGET)
    infos = meta_schedule.arg_info.ArgInfo.from_prim_func(kernel)
    arguments = [tvm.runtime.tensor(np.ones(tuple(i.shape), str(i.dtype))) for i in infos]
    timer = library.time_evaluator("main", tvm.cpu(), number=1, repeat=3, min_repeat_ms=5)
    return float(timer(*arguments).median)


@contextlib.contextmanager
def _skip_tensor_intrinsics() -> Iterator[None]:
    """TuneContext imports intrinsics that the "llvm" rules never use; that takes a minute."""
    placeholder = types.ModuleType("tvm.s_tir.tensor_intrin")
    is_skipped = sys.modules.setdefault(placeholder.__name__, placeholder) is placeholder
    try:
        yield
    finally:
        if is_skipped:
            del sys.modules[placeholder.__name__]


def tune(module: Any, trials: int, store: Path) -> bool:
    """Shares `trials` among the kernels by their arithmetic; true if any were still to be run."""
    kernels = list(_kernels(module).values())
    flops = [s_tir.analysis.estimate_tir_flops(tvm.IRModule({"main": k})) for k in kernels]
    work = np.cumsum([0, *flops])
    boundaries = np.round(trials * work / max(work[-1], 1))
    shares = np.diff(boundaries).astype(int).tolist()
    done, ran = 0, False
    for kernel, share in zip(kernels, shares, strict=True):
        path, spent, best = _stored(kernel, store)
        done += min(spent, share)
        if spent >= share:
            continue
        ran = True
        store.mkdir(parents=True, exist_ok=True)
        space = meta_schedule.space_generator.PostOrderApply(
            sch_rules="llvm", postprocs="llvm", mutator_probs="llvm"
        )
        with _skip_tensor_intrinsics():
            search = meta_schedule.TuneContext(
                kernel,
                target=TARGET,
                space_generator=space,
                search_strategy="replay-trace",
                num_threads=1,
            )
        search.pre_tuning(share - spent, share - spent)
        fastest = _seconds(best)
        for candidate in search.generate_measure_candidates() or ():
            with contextlib.suppress(RuntimeError):  # Not every sampled schedule compiles.
                seconds = _seconds(candidate.sch.mod["main"])
                if seconds < fastest:
                    fastest, best = seconds, candidate.sch.mod["main"]
            done += 1
            print(f"\rTuning with TVM: {done}/{trials} trials", end="", file=sys.stderr, flush=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        draft.write_text(json.dumps({"trials": share, "kernel": tvm.ir.save_json(best)}))
        draft.replace(path)  # Atomic, so an interruption leaves the old record or the new one.
    if ran:
        print(file=sys.stderr)
    return ran


def build(module: Any, store: Path) -> Any:
    """A virtual machine that runs `module` with the fastest known schedule of each kernel."""
    for name, kernel in _kernels(module).items():
        module[name] = _stored(kernel, store)[2].without_attr("global_symbol")
    return relax.VirtualMachine(tvm.compile(module, TARGET, relax_pipeline="default"), tvm.cpu())
