"""Two real processes on gloo. torchrun runs this very file as their script."""

import pickle
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, SubsetRandomSampler

from tests.evaluation.test_evaluate import create_loader, create_problem
from tests.ranks import run_on_two_ranks
from tests.runtime.cliff import EPS, create_cliff_model, create_samples
from thundernna_ext import evaluate, evaluate_union
from thundernna_ext.evaluation import distributed

# One short step from a random start: the totals depend on every sample's own seed.
SEEDED = {"budgets": [0.05, 0.1], "method": "pgd", "steps": 1, "step_size": 0.02}
AUDITED = {"budgets": [EPS], "steps": 10}


def run_evaluations(rank, size):
    model, x, y = create_problem(101)

    def run(loader, model=model, **options):
        return evaluate(model, loader, precision="full", **(options or SEEDED))

    results = {
        "cascade": run(create_loader(x, y), budgets=[0.03, 0.1], steps=10),
        "audit": run(create_loader(*create_samples(50)[:2]), create_cliff_model(), **AUDITED),
        "shuffled": run(create_loader(x, y, shuffle=True, drop_last=True)),
        "padded": run(create_loader(x, y, sampler=DistributedSampler(x, size, rank))),
        "own shards": run(create_loader(x, y, sampler=range(rank, 101, size))),
        "subset": run(create_loader(x, y, sampler=SubsetRandomSampler(range(3, 40)))),
        "stream": run(zip(x.split(15), y.split(15), strict=True)),
        "one sample": run(create_loader(x[1:2], y[1:2])),
        "one batch": run([(x, y)]),
    }
    results["union"] = evaluate_union(
        create_cliff_model(),
        create_loader(*create_samples(12)[:2], batch_size=5),
        {"l2": 0.01, "linf": EPS},
        steps=10,
    )
    kept = run(create_loader(x, y), keep_samples=True, **SEEDED).per_sample
    results["per sample"] = [kept.indices.tolist(), kept.adversarial.tolist(), kept.attacks]
    normalized = nn.Sequential(nn.BatchNorm2d(3), model).eval()
    normalized[0].running_mean += 0.1 * rank
    results["batch-norm statistics"] = run(create_loader(x, y), normalized)
    assert normalized[0].running_mean[0].item() == pytest.approx(0.1 * rank)
    if size > 1:
        other = create_problem(seed=rank)[0]
        for different in other, lambda images: other(images):
            with pytest.raises(ValueError, match="different weights"):
                run([(x, y)], different)
        if rank == 0:
            with (
                mock.patch.object(distributed, "JOIN_TIMEOUT", timedelta(seconds=0.2)),
                pytest.raises(RuntimeError, match="distributed=False"),
            ):
                run([(x, y)])
        torch.distributed.barrier()
        model.register_buffer("synchronised", x[0].clone())
        model = DistributedDataParallel(model)
        for shard in [(x[rank::2], y[rank::2])], create_loader(x[rank::2], y[rank::2]):
            with pytest.raises(ValueError, match="different data on different ranks"):
                run(shard)
    results["ddp"] = run([(x, y)], model)
    if rank == 0:
        results["rank 0 alone"] = run([(x, y)], model, distributed=False, **SEEDED)
    return results


def test_two_ranks_count_every_sample_once(tmp_path):
    run_on_two_ranks("tests.evaluation.test_distributed", tmp_path)
    alone = run_evaluations(0, 1)
    assert [alone[name].samples for name in ("shuffled", "padded", "subset")] == [101, 101, 37]
    assert alone["audit"].robust[EPS] == 33 and alone["audit"].audit.escalated
    assert alone["union"].robust == 8
    first, second = (pickle.loads((tmp_path / rank).read_bytes()) for rank in "01")
    assert first == alone
    del alone["rank 0 alone"]
    assert second == alone


if __name__ == "__main__":
    import os

    rank = os.environ["RANK"]
    Path(sys.argv[1], rank).write_bytes(pickle.dumps(run_evaluations(int(rank), 2)))
