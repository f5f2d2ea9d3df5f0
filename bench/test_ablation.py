"""What each of the fused engine's own kernels gains on a whole attack, over torch's operator."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
from torch.nn import functional

import thundernna_ext
from bench import checks
from bench.timing import time_interleaved
from bench.workloads import load_workload
from thundernna_ext.engines import policy
from thundernna_ext.engines.fused import rules

STEPS = 3  # Short calls take many turns, which averages out a virtual machine's drift.


def disable_condition(name):
    return mock.patch.object(policy, name, lambda *_: False)


def disable_rules(*functions):
    return mock.patch.dict(rules.RULES, dict.fromkeys(functions))


# A patch that removes the kernel, and networks that use it and on which it was not tuned.
KERNELS = {
    "winograd": (disable_condition("should_use_winograd"), ["resnet10t", "hrnet_w18_small"]),
    "layer_norm": (disable_rules(functional.layer_norm), ["convnext_atto", "pvt_v2_b0"]),
    "activation": (
        disable_rules(functional.gelu, functional.silu),
        ["convnext_atto", "tinynet_c", "deit_tiny_patch16_224"],
    ),
    "max_pool": (disable_rules(functional.max_pool2d), ["resnet10t", "seresnet18"]),
}
CASES = [(kernel, network) for kernel, (_, networks) in KERNELS.items() for network in networks]


@pytest.mark.parametrize(("kernel", "network"), CASES)
def test_ablation(device, scale_count, seconds, record, kernel, network):
    if kernel == "layer_norm" and device == "cpu":
        pytest.skip("only a GPU uses this kernel")
    workload = load_workload(network, scale_count(64 if device == "cuda" else 4), device)
    options = {"eps": workload.eps, "method": "pgd", "steps": STEPS, "engine": "fused", "seed": 0}
    options |= workload.normalization

    def attack(model, patch):
        with patch:
            return thundernna_ext.attack(model, workload.images, workload.labels, **options)

    patches = {"with": contextlib.nullcontext(), "without": KERNELS[kernel][0]}
    # Each has its own copy of the model, and so its own CUDA graphs.
    functions = {
        name: functools.partial(attack, copy.deepcopy(workload.model), patch)
        for name, patch in patches.items()
    }
    results, figures = time_interleaved(functions, device, 14 * seconds)
    record({"kernel": kernel, "network": network, "batch": len(workload.images)}, figures)
    clean, *losses = (
        checks.measure_strength(workload, x)["loss"] for x in (workload.images, *results.values())
    )
    assert losses[0] - clean == pytest.approx(losses[1] - clean, rel=0.1)
