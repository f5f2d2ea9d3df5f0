"""`Evaluator`: a verdict for every sample of a batch at every budget."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..api import Attack
from ..core.batch import find_indices, select_rows
from ..core.model_kwargs import ModelKwargs
from ..core.objectives import OBJECTIVES
from ..core.options import AttackOptions
from ..core.threat_models import THREAT_MODELS
from ..min_perturbation import find_min_perturbation
from ..models import ModelSession
from ..runtime.audit import FollowUp, Survivors, run_audit, run_unbounded_attack
from ..runtime.strategies import get_strategy
from .batches import Batch
from .budgets import parse_budgets
from .checks import Evidence
from .clean import copy_clean_results, create_clean_results, probe_batch, validate_budgets
from .curve import CurveSearch
from .detection import require_evaluator
from .distributed import DistributedContext
from .samples import SampleResults, Verdict
from .settings import create_settings

# Suites whose verdicts carry over between budgets. Any other method runs at each independently.
MONOTONIC_METHODS = ("cascade", "autoattack")


class Evaluator:
    """Runs the cascade, or the attack that `method` names, over ascending budgets.

    With `budgets=None` it finds each sample's smallest perturbation, and reports it as the
    `distance` under one budget: `max_eps`, or infinity.
    """

    def __init__(
        self, model: Callable[..., Any], budgets: float | Iterable[float] | None, **options: Any
    ) -> None:
        self.finds_distances = budgets is None
        self.model: Any = ModelSession(model)  # Every attack shares one probe of the model.
        max_eps = options.pop("max_eps", None) if self.finds_distances else None
        is_unbounded = self.finds_distances and max_eps in (None, math.inf)
        self.budgets = (
            (math.inf,) if is_unbounded else parse_budgets(budgets if max_eps is None else max_eps)
        )
        self.options: dict[str, Any] = {"seed": 0}
        self.options |= {k: v for k, v in options.items() if v is not None or k == "bounds"}
        if "eps" in self.options:
            raise TypeError("evaluate takes budgets=[...] instead of eps")
        if "targets" in self.options:
            raise TypeError("evaluate measures untargeted accuracy; pass targets to Attack.run")
        if self.finds_distances and self.options.get("method", "decision") != "decision":
            raise ValueError(
                f"method={self.options['method']!r} requires budgets; without them, the smallest "
                "perturbations are found by a search of their own"
            )
        self.attack: Attack = Attack(
            self.model, **(_get_default_options(self.options) | self.options)
        )
        self._is_monotonic = self.finds_distances or (
            self.options.get("method", "cascade") in MONOTONIC_METHODS
        )
        strategy = get_strategy(self.attack.options)
        self.is_audited = strategy.is_audited and not self.finds_distances
        task, objective = self.attack.options.task, self.attack.options.objective_type
        self._is_detection = objective.output_kind == "detection"
        if self._is_detection:
            require_evaluator()
            self._is_monotonic = False
        if objective.has_dataset_metric and self.options.get("method") in MONOTONIC_METHODS:
            raise ValueError(
                f"method={self.options['method']!r} stops at a sample's first success, which "
                f"would overstate {'AP' if self._is_detection else 'pixel accuracy'}: leave out "
                'method, or use "apgd"'
            )
        if not objective.has_criterion and "is_adversarial" not in self.options:
            raise ValueError(
                f"task={task!r} has no accuracy of its own: pass is_adversarial=, a function of "
                "(output, labels) that returns True for each sample whose output is wrong"
            )
        strategy.validate_call(self.attack.options, False)

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings = create_settings(self.attack.options)
        return settings | {"method": "min_perturbation"} if self.finds_distances else settings

    def validate(self, images: Tensor) -> None:
        """Raise if the model, mask or budgets do not suit such inputs. Runs no attack."""
        batch = Batch(images[:1], None, torch.arange(1), None)
        create_clean_results(self.model, self.attack.options, batch, self.budgets)

    def is_independent(self, images: Tensor, model_kwargs: Any, batch_size: int) -> bool:
        """Whether the caller's batches, of `batch_size` samples, may be joined into `images`."""
        self.model.batch_size = batch_size
        spec = probe_batch(self.model, self.attack.options, images, model_kwargs)
        self.model.batch_size = None
        return spec.is_independent

    def evaluate_batch(
        self,
        images: Tensor,
        labels: Any,
        indices: Any,
        model_kwargs: Any = None,
        target: int | None = None,
    ) -> SampleResults:
        """Attack the correct samples. With `labels=None`, the clean predictions are the labels.
        The cascade's survivors still need `audit_survivors`.

        With `target`, a classifier is attacked toward that class at each budget independently.
        """
        return evaluate_threats([self], images, labels, indices, model_kwargs, target)[0]

    def attack_batch(self, batch: Batch, results: SampleResults, target: int | None) -> None:
        """Update the batch's clean `results`."""
        options = self.attack.options
        search = CurveSearch(batch, results, self.budgets, self._is_monotonic and target is None)
        if self.finds_distances:
            self._find_distances(search)
        elif options.objective_type.is_dense:
            search.minimize_pixel_accuracy(self.attack)
        elif self._is_detection:
            search.minimize_detections(self.attack)
        elif not search.is_monotonic:
            search.attack_each_budget(self.attack, target)
        else:
            has_several_budgets = len(self.budgets) - search.first_index > 1
            if has_several_budgets and self.is_audited and options.max_queries is None:
                search.bisect_budgets(self._screen)
            search.descend_budgets(self.attack)
            if any(spec.is_randomized for spec in self.model.specs.values()):
                search.strengthen_errors(self._screen)
        results.forward_passes += self.model.report_passes(torch.zeros_like(batch.indices))

    def audit_survivors(
        self, survivors: Survivors, context: DistributedContext, target: int | None = None
    ) -> Evidence:
        """Complete the cascade's verdicts, once `evaluate_batch` has seen every sample."""
        options, specs = self.attack.options, self.model.specs.values()
        has_gradient = any(context.all_gather(any(spec.is_differentiable for spec in specs)))
        if not self.is_audited:
            return Evidence(has_gradient)
        assert options.seed is not None
        audit = run_audit(survivors, options, options.seed)
        limits = {"mask", "eps_scale", "is_adversarial", "max_queries"} & self.options.keys()
        if limits or target is not None or not has_gradient:
            return Evidence(has_gradient, audit)
        return Evidence(has_gradient, audit, run_unbounded_attack(survivors, options.seed))

    def find_survivors(self, results: SampleResults, target: int | None = None) -> Tensor:
        """Whether each sample's verdict awaits the audit."""
        if target is not None:
            classes = results.labels, results.clean_predictions, results.predictions[:, 0]
            is_survivor = (torch.stack(classes) != target).all(0) & (self.budgets[0] > 0)
        else:
            is_survivor = (results.verdicts[:, int(self.budgets[0] == 0) :] == Verdict.ROBUST).any(
                1
            )
        return is_survivor & self.is_audited

    def list_survivors(self, results: SampleResults, target: int | None = None) -> np.ndarray:
        """As `Survivors.list_survivors`, for these results."""
        columns = results.indices, (results.verdicts == Verdict.ROBUST).sum(1).clamp_min(1)
        return torch.stack(columns)[:, self.find_survivors(results, target)].numpy()

    def attack_survivors(
        self,
        batch: Batch,
        results: SampleResults,
        follow_up: FollowUp,
        is_drawn: Tensor,
        target: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Update `results`. Return the rows that could be attacked, and those that fell."""
        search = CurveSearch(batch, results, self.budgets, target is None)
        is_drawn = is_drawn & self.find_survivors(results, target)
        return search.attack_survivors(self.attack, follow_up, is_drawn, target)

    def _find_distances(self, search: CurveSearch) -> None:
        batch, results = search.batch, search.results
        if not len(rows := find_indices(results.verdicts[:, 0] == Verdict.MASKED)):
            return
        rows = rows if search.is_independent else torch.arange(len(batch))
        options = dict(self.options)
        if "max_queries" in options:
            options["max_queries"] -= int(results.forward_passes.max())
        result = find_min_perturbation(
            self.model,
            batch.images[rows],
            results.labels[rows],
            max_eps=self.budgets[0],
            indices=batch.indices[rows],
            model_kwargs=select_rows(batch.model_kwargs, rows),
            **options,
        )
        search.add_work(result, rows)
        search.record_result(result, rows, torch.zeros_like(rows))

    @cached_property
    def _screen(self) -> Attack:
        options = {k: v for k, v in self.options.items() if k not in ("steps", "restarts")}
        return Attack(self.model, **{**options, "method": "screen"})


def create_evaluators(
    model: Callable[..., Any], threats: Mapping[str, Any], **options: Any
) -> list[Evaluator]:
    """One for each norm in `threats`, at its budgets. They share one probe of the model."""
    if not isinstance(threats, Mapping) or not threats:
        raise (ValueError if isinstance(threats, Mapping) else TypeError)(
            'threats must give a budget for each norm, as in {"linf": 8 / 255, "l2": 0.5}, got '
            f"{threats!r:.60}"
        )
    if names := sorted(options.keys() & {"norm", "eps", "budgets", "max_eps"}):
        raise TypeError(f"threats holds the norms and their budgets: leave out {names[0]}")
    if len(threats) > 1 and options.get("step_size") is not None:
        raise ValueError(
            "step_size has the units of one norm, so it would weaken the attack under the others: "
            "leave it out, and each norm's step follows its budget"
        )
    if options.get("task") == "detection":
        raise ValueError(
            "AP ranks the detections of all images together, so it has no worst case for each "
            "image: call evaluate for each norm"
        )
    evaluators = [
        Evaluator(model, parse_budgets(budgets, f"the budgets of {norm!r}"), norm=norm, **options)
        for norm, budgets in threats.items()
    ]
    # Each session counts its own passes, so that `max_queries` applies as in a separate call.
    shared = evaluators[0].model
    for each in evaluators[1:]:
        each.model.specs, each.model.max_batch_sizes = shared.specs, shared.max_batch_sizes
    return evaluators


def evaluate_threats(
    evaluators: Sequence[Evaluator],
    images: Tensor,
    labels: Any,
    indices: Any,
    model_kwargs: Any = None,
    target: int | None = None,
) -> list[SampleResults]:
    """`Evaluator.evaluate_batch` for each result of `create_evaluators`, after one clean pass.
    Every norm's budgets are validated before the first attack."""
    model_kwargs = ModelKwargs.create(model_kwargs, len(images), images.device)
    batch = Batch(images, labels, torch.as_tensor(indices).cpu(), model_kwargs)
    first, *others = evaluators
    all_results = [create_clean_results(first.model, first.attack.options, batch, first.budgets)]
    for each in others:
        validate_budgets(each.model, each.attack.options, batch, each.budgets)
        all_results.append(copy_clean_results(all_results[0], len(each.budgets)))
    for evaluator, results in zip(evaluators, all_results, strict=True):
        evaluator.attack_batch(batch, results, target)
    return all_results


def _get_default_options(options: dict[str, Any]) -> dict[str, Any]:
    """The cascade ranks points by margin, so the tasks that have none use one method."""
    objective = OBJECTIVES.get(options.get("task", AttackOptions.task))
    if "method" in options or objective is None or not objective.is_graded:
        return {"method": "cascade"}
    stops_early = "is_adversarial" in options and not objective.has_dataset_metric
    norm = THREAT_MODELS.get(options.get("norm", AttackOptions.norm))
    if objective.output_kind == "detection" and norm and not (norm.is_sparse or norm.is_discrete):
        # As strong as APGD at 100 steps, and on DETR far stronger if the caller takes ten.
        return {"method": "cosine_pgd", "steps": 100, "random_start": True}
    return {"method": "apgd", "early_stop": stops_early}
