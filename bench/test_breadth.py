"""Every interface beside torchattacks, on networks that the engines were not tuned for."""

import statistics

import pytest
import torch

import thundernna_ext
from bench import checks, peers
from bench.comparisons import create_training_step
from bench.timing import time_call, time_interleaved
from bench.workloads import load_workload

LARGE_BATCH_SIZES = {
    "mobilenet_v3": 16,
    "squeezenet": 16,
    "densenet121": 8,
    "hf_resnet50": 8,
    "wrn10_1": 128,
    "signal": 128,
    "perceptron": 4096,
}
STEPS = 5


def create_functions(workload, interface):
    """Return ours and the peer. `run` and `evaluate` take five steps and score the result."""
    model, wrapped, eps = workload.model, workload.peer_model, workload.eps
    batch, options = (workload.images, workload.labels), {"eps": eps, **workload.normalization}
    if interface == "attack":
        fgsm = peers.create_torchattacks(wrapped, eps, 1)
        return lambda: thundernna_ext.attack(model, *batch, **options), lambda: fgsm(*batch)
    if interface == "adversarial_loss":
        losses = (
            lambda: thundernna_ext.adversarial_loss(model, *batch, **options),
            lambda: peers.compute_peer_training_loss(wrapped, *batch, eps),
        )
        return [create_training_step(wrapped, loss) for loss in losses]
    pgd = peers.create_torchattacks(wrapped, eps, STEPS)
    options |= {"method": "pgd", "steps": STEPS, "step_size": pgd.alpha, "random_start": True}

    def run_peer():
        if interface == "evaluate":
            checks.measure_accuracy(wrapped, *batch)
        adversarial = pgd(*batch)
        accuracy = checks.measure_accuracy(wrapped, adversarial, workload.labels)
        return accuracy if interface == "evaluate" else adversarial

    if interface == "run":
        attack = thundernna_ext.Attack(model, **options)
        return lambda: attack.run(*batch).adversarial, run_peer
    options |= {"budgets": [options.pop("eps")], "progress": False}
    return lambda: 100 * thundernna_ext.evaluate(model, [batch], **options).accuracy[eps], run_peer


@pytest.mark.parametrize("interface", ["attack", "run", "evaluate", "adversarial_loss"])
@pytest.mark.parametrize("size", ["tiny", "large"])
@pytest.mark.parametrize("network", LARGE_BATCH_SIZES)
def test_interfaces(device, scale_count, seconds, record, network, size, interface):
    pytest.importorskip("torchattacks")
    count = scale_count(LARGE_BATCH_SIZES[network]) if size == "large" else 1
    workload, first_seconds = load_workload(network, count, device), {}
    functions = dict(
        zip(["ours", "torchattacks"], create_functions(workload, interface), strict=True)
    )

    def time_first_call(name):
        first_seconds[name] = time_call(functions[name], device)[1]

    torch.manual_seed(0)
    warmups = {name: lambda name=name: time_first_call(name) for name in functions}
    results, figures = time_interleaved(functions, device, seconds / 4, warmups)
    for name in figures:
        figures[name]["first_seconds"] = first_seconds[name]
    record({"network": network, "batch": count, "interface": interface}, figures)

    if interface == "adversarial_loss":
        assert results["ours"] == pytest.approx(results["torchattacks"], rel=0.15)
        return
    checked, outputs = workload.strength_workload, [[results[name]] for name in functions]
    if checked is not workload:
        pairs = [create_functions(part, interface) for part in checked.split(count)]
        outputs = [[function() for function in column] for column in zip(*pairs, strict=True)]
    if interface == "evaluate":
        points = checks.get_random_start_tolerance(len(checked.images))
        checks.assert_accuracy_at_most(*map(statistics.mean, outputs), len(checked.images), points)
    else:
        ours, peer = map(torch.cat, outputs)
        checks.assert_within_budget(ours, checked.images, workload.eps)
        workload.assert_as_strong(*(checks.measure_strength(checked, x) for x in (ours, peer)))
