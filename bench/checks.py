"""Measures and asserts what a timed attack achieved, independently of the code under test."""

import math

MIN_STRENGTH_SAMPLES = 16  # With fewer, one random start decides a comparison.
NORM_ORDERS = {"linf": math.inf, "l2": 2, "l1": 1}


def compute_distances(adversarial, images, norm="linf"):
    is_changed = adversarial != images
    if norm in ("l0", "l0_pixel"):
        return (is_changed if norm == "l0" else is_changed.any(1)).flatten(1).sum(1).double()
    if norm == "patch":
        pixels = (each.any(0).nonzero() for each in is_changed)
        sides = [int((p.amax(0) - p.amin(0)).max()) + 1 if len(p) else 0 for p in pixels]
        return images.new_tensor(sides).double()
    return (adversarial.double() - images.double()).flatten(1).norm(NORM_ORDERS[norm], dim=1)


def assert_within_budget(adversarial, images, eps, norm="linf"):
    distance = compute_distances(adversarial, images, norm).max().item()
    limit = eps if norm == "linf" else eps * (1 + 1e-12)  # A sum's rounding depends on its order.
    assert distance <= limit, f"{norm} distance {distance} exceeds eps={eps}"
    assert adversarial.min() >= 0 and adversarial.max() <= 1, "a value is outside 0..1"


def measure_accuracy(peer_model, images, labels):
    """Return the accuracy in percent. A randomized model must be right in most of its passes."""
    scores = peer_model.compute_logits(images)
    is_correct = scores.argmax(1) == labels
    if peer_model.vote_count > 1:
        is_correct = 2 * scores.gather(1, labels[:, None]) > peer_model.vote_count
    return 100 * is_correct.double().mean().item()


def measure_strength(workload, images):
    """Return the accuracy in percent, and the mean log-odds of an error as `loss`.

    The log-odds rise with cross-entropy, but a few samples do not dominate their mean.
    """
    logits, labels = workload.peer_model.compute_logits(images).double(), workload.labels[:, None]
    log_odds = logits.scatter(1, labels, -math.inf).logsumexp(1) - logits.gather(1, labels)[:, 0]
    accuracy = 100 * (logits.argmax(1) == workload.labels).double().mean().item()
    return {"accuracy": accuracy, "loss": log_odds.mean().item()}


def assert_accuracy_at_most(accuracy, peer_accuracy, sample_count, points=0.0):
    """Allow `points` percentage points above `peer_accuracy`, or one sample if that is more."""
    limit = peer_accuracy + max(points, 100 / sample_count) + 1e-9
    assert accuracy <= limit, f"accuracy {accuracy:.2f}% against the peer's {peer_accuracy:.2f}%"


def get_random_start_tolerance(sample_count):
    """Return two standard errors, in points, if different random starts flip 10% of verdicts."""
    return 200 * math.sqrt(0.1 / sample_count)


def get_strength_sample_count(batch_size):
    """Return the fewest samples that can show strength in whole batches of `batch_size`."""
    return math.ceil(MIN_STRENGTH_SAMPLES / batch_size) * batch_size


def assert_as_strong(ours, peer, clean, sample_count):
    """Compare results of measure_strength."""
    assert sample_count >= MIN_STRENGTH_SAMPLES, f"{sample_count} samples cannot show strength"
    points = get_random_start_tolerance(sample_count)
    assert_accuracy_at_most(ours["accuracy"], peer["accuracy"], sample_count, points)
    gain, peer_gain = ours["loss"] - clean["loss"], peer["loss"] - clean["loss"]
    assert gain >= 0.93 * peer_gain, f"loss gain {gain:.4g} against the peer's {peer_gain:.4g}"
