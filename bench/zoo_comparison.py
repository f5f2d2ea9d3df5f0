"""Runs `evaluate` on an entry of the zoo, and rescores its result as the peer's is scored."""

import time

from bench import checks
from bench.timing import time_call
from bench.zoo import ZOO
from bench.zoo_peer import find_survivors
from thundernna_ext import evaluate

AUDIT_FIELDS = ("sample_count", "success_count", "escalated")


def run_ours(workload, **options):
    """Return the evaluation, a mask of its survivors and its figures.

    A masked sample survives, and so does a reported success that the model classifies correctly.
    """
    images, eps, norm = workload.images, workload.eps, ZOO[workload.name].norm
    options |= {"budgets": [eps], "norm": norm, "progress": False, "keep_samples": True}
    cpu_start = time.process_time()
    evaluation, seconds = time_call(
        lambda: evaluate(workload.model, [(images, workload.labels)], **options), images.device.type
    )
    cpu_seconds = time.process_time() - cpu_start
    samples = evaluation.per_sample
    adversarial = samples.adversarial.to(images.device)
    checks.assert_within_budget(adversarial, images, eps, norm)
    is_reported_survivor = samples.distance.isinf()
    is_survivor = is_reported_survivor | find_survivors(workload, adversarial).cpu()
    survivor_passes = (samples.forward_passes + samples.gradient_passes)[is_survivor].sum().item()
    figures = {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "survivors": is_survivor.sum().item(),
        "masked": evaluation.masked[eps],
        "unconfirmed": (is_survivor & ~is_reported_survivor).sum().item(),
        "passes": (evaluation.forward_passes + evaluation.gradient_passes) / len(images),
        "passes_per_survivor": survivor_passes / max(is_survivor.sum().item(), 1),
    }
    if audit := evaluation.audit:
        figures |= {f"audit_{field}": getattr(audit, field) for field in AUDIT_FIELDS}
    return evaluation, is_survivor, figures
