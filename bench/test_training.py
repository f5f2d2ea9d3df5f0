"""One adversarial training step, beside the same recipe written with a peer or by hand."""

import copy

import pytest
import torch
from torch.nn import functional as F

import thundernna_ext
from bench import checks
from bench.comparisons import compare_training, create_training_step
from bench.peers import compute_peer_training_loss, run_handwritten_pgd
from bench.timing import time_interleaved

BETA = 6.0


@pytest.mark.parametrize(("network", "batch_size"), [("mnist_cnn", 100), ("resnet18", 50)])
def test_training_step(load_trained, device, seconds, record, network, batch_size):
    pytest.importorskip("torchattacks")
    workload = load_trained(network, batch_size)
    model, batch, eps = workload.peer_model, (workload.images, workload.labels), workload.eps
    losses = {
        "ours": lambda: thundernna_ext.adversarial_loss(
            workload.model, *batch, eps=eps, **workload.normalization
        ),
        "torchattacks": lambda: compute_peer_training_loss(model, *batch, eps),
    }
    steps = {name: create_training_step(model, loss) for name, loss in losses.items()}
    torch.manual_seed(0)
    results, figures = time_interleaved(steps, device, seconds)
    for name, loss in results.items():
        figures[name]["loss"] = loss
    record(workload.case, figures)
    tolerance = 2 / len(workload.images)  # Random starts differ.
    assert results["ours"] == pytest.approx(results["torchattacks"], rel=0.15, abs=tolerance)


def test_pgd_training(device, scale_count, seconds):
    compare_training(device, "robust_preact18", scale_count(128), 10, seconds)


def compute_divergence(adversarial_logits, clean_logits):
    log_probabilities = adversarial_logits.log_softmax(1), clean_logits.log_softmax(1)
    return F.kl_div(*log_probabilities, reduction="batchmean", log_target=True)


def compute_trades_loss(model, images, adversarial, labels):
    clean_logits = model(images)
    divergence = compute_divergence(model(adversarial), clean_logits)
    return F.cross_entropy(clean_logits, labels) + BETA * divergence


def test_trades(load_trained, device, seconds, record):
    workload = load_trained("robust_preact18", 128 if device == "cuda" else 32)
    model, images, labels, eps = workload.model, workload.images, workload.labels, workload.eps
    options = {"eps": eps, "recipe": "trades", "beta": BETA, "steps": 10}

    def compute_ours():
        return thundernna_ext.adversarial_loss(model, images, labels, **options)

    def compute_handwritten():
        """Zhang et al. (2019), with the clean logits computed once and not at every step."""
        with torch.no_grad():
            clean_logits = model.eval()(images)
        start = images + 0.001 * torch.randn_like(images)
        adversarial = run_handwritten_pgd(
            lambda x: compute_divergence(model(x), clean_logits), images, eps, 10, start
        )
        return compute_trades_loss(model.train(), images, adversarial, labels)

    losses = {"ours": compute_ours, "handwritten": compute_handwritten}
    # Strength is compared on one state of the model, which each timed step changes.
    state, initial_losses = copy.deepcopy(model.state_dict()), {}
    for name, compute_loss in losses.items():
        torch.manual_seed(0)
        model.train()
        initial_losses[name] = compute_loss().item()
        model.load_state_dict(state)
    steps = {name: create_training_step(model, loss) for name, loss in losses.items()}
    torch.manual_seed(0)
    _, figures = time_interleaved(steps, device, seconds)
    for name, loss in initial_losses.items():
        figures[name]["loss"] = loss
    record(workload.case, figures)
    assert initial_losses["ours"] >= 0.9 * initial_losses["handwritten"] - 1 / len(images)

    # The last pass in train mode gets our perturbed images; the formula must agree on those.
    inputs = []
    with model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        loss = compute_ours()
    adversarial = inputs[-1].detach()
    checks.assert_within_budget(adversarial, images, eps)
    expected = compute_trades_loss(model, images, adversarial, labels)
    torch.testing.assert_close(loss, expected, rtol=1e-3, atol=0)
    gradient, expected_gradient = (
        torch.cat([part.flatten() for part in torch.autograd.grad(value, list(model.parameters()))])
        for value in (loss, expected)
    )
    assert (gradient - expected_gradient).norm() <= 0.02 * expected_gradient.norm()
