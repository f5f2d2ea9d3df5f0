"""`evaluate_union` beside a separate `evaluate` call for each norm."""

import torch
from torch.utils.data import DataLoader, TensorDataset

import thundernna_ext
from bench.timing import time_interleaved
from thundernna_ext.evaluation import Verdict

# Each leaves cnn_a_adv about the same accuracy.
THREATS = {"linf": 2 / 255, "l2": 0.25, "l1": 2.5}


def test_union(load_trained, device, seconds, record):
    workload = load_trained("cnn_a_adv", 200)
    loader = DataLoader(TensorDataset(workload.images, workload.labels), batch_size=50)
    options = {"keep_samples": True, "progress": False, **workload.normalization}

    def run_union(loader=loader):
        return thundernna_ext.evaluate_union(workload.model, loader, THREATS, **options)

    def run_separately():
        return {
            norm: thundernna_ext.evaluate(workload.model, loader, budgets=eps, norm=norm, **options)
            for norm, eps in THREATS.items()
        }

    functions = {"ours": run_union, "separate": run_separately}
    warmups = dict.fromkeys(functions, lambda: run_union([next(iter(loader))]))
    results, figures = time_interleaved(functions, device, seconds, warmups, min_round_count=3)
    union, separate = results.values()
    verdicts = torch.cat([each.per_sample.verdicts for each in separate.values()], 1)
    is_robust = (verdicts == Verdict.ROBUST).all(1)
    figures["ours"]["accuracy"] = 100 * union.accuracy
    figures["separate"]["accuracy"] = 100 * is_robust.double().mean().item()
    for norm, eps in THREATS.items():
        figures["ours"][norm] = 100 * union.evaluations[norm].accuracy[eps]
    record({"network": workload.name, "samples": len(is_robust)}, figures)
    assert union.evaluations == separate
    assert torch.equal(union.verdicts == Verdict.ROBUST, is_robust)
