"""`find_min_perturbation`: each sample's smallest adversarial perturbation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .api import Result
from .core.options import AttackOptions
from .ops.validation import validate_amount
from .runtime.call import run_attack
from .runtime.inputs import BatchArguments
from .runtime.min_perturbation import MinPerturbationStrategy

_FIXED_OPTIONS = (
    *("eps", "method", "step_size", "random_start", "restarts"),
    *("task", "loss", "is_adversarial"),
)


def find_min_perturbation(
    model: Callable[..., Any],
    images: Tensor,
    labels: Any = None,
    *,
    norm: str = "linf",
    max_eps: Any = None,
    indices: Any = None,
    **options: Any,
) -> Result:
    """Finds, for each sample, the smallest perturbation that `model` misclassifies.

    Args:
        model, images, labels: as for `attack`.
        norm: "linf", "l2", "l1", "l0", "l0_pixel" or "patch".
        max_eps: the largest distance to report; a number, or one for each sample.
        indices: the samples' indices in their data set, on which random numbers depend.
        **options: targets, mask, bounds, mean, std and others; see docs/min-perturbation.md.
            With method="decision" or a model that gives labels only, `steps` counts queries.

    Returns:
        A `Result` whose `distance` is 0 for a sample that is already misclassified, and infinite,
        with the sample unchanged, where no perturbation was found.
    """
    parsed, defaults = AttackOptions.parse({"norm": norm, **options}), AttackOptions.parse({})
    for name in _FIXED_OPTIONS:
        if name == "method" and parsed.method == "decision":
            continue
        value, default = getattr(parsed, name), getattr(defaults, name)
        if value is not default and not (isinstance(value, str | int) and value == default):
            remedy = "pass max_eps instead" if name == "eps" else "leave it out, or call attack"
            raise ValueError(f"find_min_perturbation does not take {name}={value!r:.60}: {remedy}")
    # The boundary is located to 0.01%, which the margins of a 16-bit engine cannot resolve.
    parsed.precision = "full"
    strategy = MinPerturbationStrategy()
    if isinstance(max_eps, float) and max_eps == torch.inf:
        max_eps = None
    if max_eps is not None and isinstance(images, Tensor):
        validate_amount("max_eps", max_eps, images)
    arguments = BatchArguments(labels, max_eps, indices=indices)
    call = run_attack(
        model, strategy.resolve_options(parsed), images, arguments, True, strategy=strategy
    )
    result = Result.from_call(call)
    return replace(result, distance=result.distance.where(result.success, torch.inf))
