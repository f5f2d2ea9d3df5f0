"""One way to run every method through every public interface."""

import pytest

from thundernna_ext import Attack, adversarial_loss, attack, evaluate
from thundernna_ext.core.codec import InputCodec
from thundernna_ext.core.options import AttackOptions
from thundernna_ext.core.state import Samples
from thundernna_ext.models import ModelAdapter
from thundernna_ext.runtime.probing import probe_spec

GRADIENT_METHODS = ["thundernna", "fgsm", "pgd", "apgd", "apgd_targeted", "second_order"]
METHODS = [*GRADIENT_METHODS, "square", "fab", "cascade"]
each_gradient_method = pytest.mark.parametrize("method", GRADIENT_METHODS)
each_method = pytest.mark.parametrize("method", METHODS)


def get_brief_options(method, **options):
    """Options for a short, repeatable run."""
    steps = {"thundernna": 1, "fgsm": 1, "square": 60, "cascade": None}.get(method, 6)
    return {"method": method, "steps": steps, "seed": 0, **options}


def run_attack(model, images, labels, method="pgd", **options):
    return Attack(model, **get_brief_options(method, **options)).run(images, labels)


def probe(model, x, finds_obstacles=False):
    """An adapter whose spec comes from a probe on `x`."""
    adapter = ModelAdapter(model, x)
    with adapter.open_scope():
        samples = Samples(x, None, x)
        probe_spec(
            adapter, InputCodec(x, AttackOptions.parse({}), x.device), samples, 8, finds_obstacles
        )
    return adapter


def count_successes(model, images, labels, method="pgd", **options):
    return int(run_attack(model, images, labels, method, **options).success.sum())


def evaluate_batch(model, images, labels, eps, **options):
    return evaluate(model, [(images, labels)], budgets=[eps], progress=False, **options)


def call_attack(model, images, labels, **options):
    return attack(model, images, labels, **options)


def call_run(model, images, labels, **options):
    return Attack(model, **options).run(images, labels)


def call_adversarial_loss(model, images, labels, **options):
    return adversarial_loss(model, images, labels, **options)


INTERFACES = {
    "attack": call_attack,
    "run": call_run,
    "evaluate": evaluate_batch,
    "adversarial_loss": call_adversarial_loss,
}
each_interface = pytest.mark.parametrize("call", INTERFACES.values(), ids=INTERFACES)
