"""The attacks that a command's options ask for."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from thundernna_ext.evaluation import Evaluator
from thundernna_ext.evaluation.driver import create_evaluators

from .inputs.classifier import Classifier

PAPER_METHODS = ("thundernna", "fgsm", "pgd", "second_order")
ATTACK_OPTIONS = (
    *("method", "norm", "loss", "steps", "step_size", "restarts", "early_stop", "max_queries"),
)
OPTIONS = (*ATTACK_OPTIONS, "precision", "engine", "seed")
MIN_PERTURBATION = "min_perturbation"


@dataclass(frozen=True)
class Series:
    """One attack over its budgets, which are in the space "pixels" or "normalized"."""

    method: str
    space: str
    evaluator: Evaluator

    @property
    def norm(self) -> str:
        return self.evaluator.attack.options.norm


def create_series(
    arguments: Namespace, classifier: Classifier, surrogates: list[Any]
) -> list[Series]:
    options = {name: getattr(arguments, name) for name in OPTIONS} | {"output": classifier.output}
    options["surrogate"] = surrogates[0] if len(surrogates) == 1 else surrogates or None
    pixel_space = {"mean": classifier.mean, "std": classifier.std}
    if threats := arguments.threat:
        del options["norm"]
        budgets_by_norm = {
            norm: [eps for other, eps in threats if other == norm] for norm, _ in threats
        }
        evaluators = create_evaluators(
            classifier.network, budgets_by_norm, **options, **pixel_space
        )
        return [Series(arguments.method or "cascade", "pixels", each) for each in evaluators]
    if arguments.command != "compare":
        evaluator = Evaluator(classifier.network, arguments.eps, **options, **pixel_space)
        method = MIN_PERTURBATION if arguments.eps is None else arguments.method or "cascade"
        return [Series(method, "pixels", evaluator)]
    if not arguments.eps and not arguments.normalized_eps:
        raise ValueError("there are no budgets; give --eps or --normalized-eps at least one")
    # The paper attacks the model's own input, with no bounds on the pixels.
    spaces: list[tuple[str, list[float], dict[str, Any]]] = [
        ("normalized", arguments.normalized_eps, {"bounds": None}),
        ("pixels", arguments.eps, pixel_space),
    ]
    # An image's first success decides its verdict, so the curves need no later steps.
    variants = {
        method: options | {"method": method, "early_stop": method in PAPER_METHODS[2:]}
        for method in PAPER_METHODS
    }
    return [
        Series(method, space, Evaluator(classifier.network, budgets, **variant, **space_options))
        for space, budgets, space_options in spaces
        for method, variant in variants.items()
        if budgets
    ]
