"""Runs pyautoattack's standard suite on the zoo, and caches its results.

    python -m bench.zoo_peer [NAME[:COUNT] ...]

fills the cache ahead of `pytest --benchmark bench/test_zoo.py`. An interrupted run resumes at its
last complete chunk.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import time

from bench import peers
from bench.timing import time_call
from bench.zoo import ZOO, load_entry
from bench.zoo_cache import CACHE_DIRECTORY, compute_digest, write_atomically

_paths_written_by_this_process = set()


@dataclasses.dataclass(frozen=True)
class PeerResult:
    is_survivor: list[bool]
    forward_passes: int
    backward_passes: int
    cpu_seconds: float
    seconds: float | None  # None if another process ran a chunk, under an unknown load.


def find_survivors(workload, adversarial):
    """Return which rows of `adversarial` are classified correctly, as checks.measure_accuracy."""
    return workload.peer_model.compute_logits(adversarial).argmax(1) == workload.labels


def _get_cache_path(chunk):
    device, version = chunk.images.device.type, importlib.metadata.version("pyautoattack")
    settings = (chunk.eps, ZOO[chunk.name].norm, device, version)
    tensors = (*chunk.model.state_dict().values(), chunk.images, chunk.labels)
    digest = compute_digest(chunk.model, *tensors, settings)
    return CACHE_DIRECTORY / f"{chunk.name}-autoattack-{digest}.json"


def _split_chunks(workload):
    is_cuda = workload.images.is_cuda
    return workload.split(len(workload.images) if is_cuda else ZOO[workload.name].chunk_size)


def _attack_chunk(chunk):
    model, norm = peers.PassCounter(chunk.peer_model), ZOO[chunk.name].norm
    cpu_start = time.process_time()
    adversarial, seconds = time_call(
        lambda: peers.run_autoattack(model, chunk.images, chunk.labels, chunk.eps, norm),
        chunk.images.device.type,
    )
    cpu_seconds = time.process_time() - cpu_start
    is_survivor = find_survivors(chunk, adversarial).tolist()
    return PeerResult(is_survivor, model.forward_count, model.backward_count, cpu_seconds, seconds)


def read_peer_result(workload):
    """Return the cached result for a workload of `load_entry`, or None if a chunk is missing."""
    paths = [_get_cache_path(chunk) for chunk in _split_chunks(workload)]
    if not all(path.exists() for path in paths):
        return None
    chunks = [PeerResult(**json.loads(path.read_text())) for path in paths]
    is_timed = _paths_written_by_this_process.issuperset(paths)
    return PeerResult(
        is_survivor=[value for chunk in chunks for value in chunk.is_survivor],
        forward_passes=sum(chunk.forward_passes for chunk in chunks),
        backward_passes=sum(chunk.backward_passes for chunk in chunks),
        cpu_seconds=sum(chunk.cpu_seconds for chunk in chunks),
        seconds=sum(chunk.seconds for chunk in chunks) if is_timed else None,
    )


def run_peer(workload):
    """Attack the chunks that are not cached, and return the result for the whole `workload`."""
    for chunk in _split_chunks(workload):
        if not (path := _get_cache_path(chunk)).exists():
            write_atomically(path, json.dumps(dataclasses.asdict(_attack_chunk(chunk))).encode())
            _paths_written_by_this_process.add(path)
    return read_peer_result(workload)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("entries", nargs="*", default=list(ZOO), metavar="NAME[:COUNT]")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    requests = [entry.partition(":")[::2] for entry in arguments.entries]
    for name, count in requests:
        if name not in ZOO:
            parser.error(f"NAME must be one of {', '.join(ZOO)}; got {name!r}")
        if count and not (count.isdecimal() and int(count) > 0):
            parser.error(f"COUNT must be a positive integer, got {count!r}")
    for name, count in requests:
        result = run_peer(load_entry(name, int(count) if count else None, arguments.device))
        print(
            f"{name}: {sum(result.is_survivor)} of {len(result.is_survivor)} survive; "
            f"{result.forward_passes} forward and {result.backward_passes} backward passes, "
            f"{result.cpu_seconds:.0f} CPU seconds",
            flush=True,
        )


if __name__ == "__main__":
    main()
