"""Describes the attack of a run, and what accuracy under it means."""

from typing import Any

from thundernna_ext import Attack

from ..job import Job
from ..series import ATTACK_OPTIONS, MIN_PERTURBATION

# Suites of several attacks, which are strong enough to estimate robust accuracy.
SUITES = {
    "cascade": "the default cascade",
    "autoattack": "standard AutoAttack",
    MIN_PERTURBATION: "the minimum-perturbation search",
}


def describe_attack(job: Job) -> dict[str, Any]:
    method, options = job.series[0].method, job.series[0].evaluator.options
    settings = {name: options[name] for name in ATTACK_OPTIONS[2:] if name in options}
    if method not in SUITES and not job.arguments.threat:  # Each norm resolves its own.
        resolved = Attack(job.classifier.network, **options).options
        settings = {name: getattr(resolved, name) for name in ("steps", "restarts")} | settings
    if job.arguments.surrogate:
        settings["surrogate"] = " and ".join(job.arguments.surrogate)
    if job.target is not None:
        settings["target"] = job.classes.names[job.target]
    norms = "+".join(series.norm for series in job.series)
    settings = {"norm": norms, **settings, "seed": job.arguments.seed}
    listed = ", ".join(f"{name}={_format_value(value)}" for name, value in settings.items())
    description = f"{SUITES.get(method, method)} ({listed})"
    # Whole levels and a target both exclude perturbations that the threat model allows.
    is_estimate = method in SUITES and job.arguments.command != "attack"
    meaning = (
        f"Accuracy is the fraction of images that survived {description}. A stronger attack could "
        "only lower it."
        if is_estimate
        else f"Accuracy is the fraction of images that survived {description}, the only attack "
        "that ran. Stronger attacks may fool many more: `thundernna evaluate` without --method "
        "measures that."
    )
    return {
        "method": method,
        "settings": settings,
        "description": description,
        "estimates_robustness": is_estimate,
        "meaning": meaning,
    }


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
