"""Plain-language phrases for the names of attacks, budgets and checks."""

import re

from thundernna_ext.core.threat_models import THREAT_MODELS
from thundernna_ext.runtime.suites.steering import EARLY_LOGITS, STRAIGHT_THROUGH, SURROGATE

from ..series import MIN_PERTURBATION

LEVEL_COUNT = 255
# Methods, and the stages of the suites. Each phrase holds under every norm.
_ATTACKS = {
    "cascade": "a series of attacks, cheapest first, with the costly ones kept for close cases",
    "autoattack": "the fixed series of attacks that research papers report",
    MIN_PERTURBATION: "a search for the smallest change that fools the model on each image",
    "min_norm": "shrinks a change for as long as it still fools the model",
    "thundernna": "a quick attack along the gradient, in one step by default",
    "fgsm": "the fast gradient sign method: follows the gradient, in one step by default",
    "one step": "a single step along the gradient",
    "pgd": "projected gradient descent: repeated small steps along the gradient",
    "cosine_pgd": "repeated steps along the gradient, each smaller than the last",
    "second_order": "steps that use both the gradient and how it changes",
    "screen": "a few quick steps along the gradient",
    "apgd": "a longer run of steps along the gradient, which adjusts its own step size",
    "apgd_targeted": "long runs along the gradient, each aimed at one likely wrong class",
    "apgd-ce": "a long run along the gradient that lowers the confidence in the right class",
    "apgd-dlr": "a long run along the gradient that narrows the lead of the right class",
    "restart": "further runs along the gradient, on images that were nearly fooled",
    "eot": "steps along a gradient that is averaged over the model's randomness",
    "fab": "a search for the nearest point at which the model's answer changes",
    "square": "tries random changes and keeps those that help, with no gradient",
    "square+pgd": "random trials, followed by steps along the gradient",
    "decision": "trial and error that sees only the model's final answer",
    "transfer": "steps along the gradient, designed to fool other models too",
    "earlier cascade": "the default attacks of the earlier release that started this run",
}
_ALIASES = {"apgd-t": "apgd_targeted", "fab-t": "fab"}
_PREFIXES = {
    "audit ": "in the audit",
    STRAIGHT_THROUGH: "bypassing operations that block the gradient",
    EARLY_LOGITS: "on the model's scores before their post-processing",
    SURROGATE: "with the gradient of a substitute model",
}
CHECK_PURPOSES = {
    "Many steps beat one": "A crude attack should add almost nothing to a thorough one.",
    "Gradients beat queries": "Trial and error should add almost nothing to a guided attack.",
    "A surrogate does no better": "Attacking through a stand-in should add almost nothing.",
    "An unbounded budget fools everything": "With no limit on the change, an attack should win.",
    "The audit found nothing": "As a shortcut, the attack stops early where it makes no progress. "
    "More effort on the images that survived should fool none.",
}
NORM_SUMMARIES = {
    "linf": "A slight change to every pixel",
    "l2": "A change of limited overall energy",
    "l1": "A change of limited total amount",
    "l0": "Any change to a few color values",
    "l0_pixel": "Any change to a few pixels",
    "patch": "A square patch, like a sticker",
}
_BUDGETS = {
    "linf": "each pixel value may change by up to {levels:.4g} of the 255 levels from black to "
    "white",
    "l2": "the changes to all pixel values may have a Euclidean length of {eps:g}, where black to "
    "white is 1",
    "l1": "the changes to all pixel values may add up to {eps:g}, where black to white is 1",
    "l0": "up to {eps:.0f} of the image's color values may change, by any amount",
    "l0_pixel": "up to {eps:.0f} of the image's pixels may change, to any color",
    "patch": "one square of {eps:.0f}x{eps:.0f} pixels may be replaced with any content",
}


def explain_attack(name: str) -> str:
    """`name` is a method, or a stage with any prefixes, such as "surrogate audit apgd"."""
    stage = re.sub("|".join(_PREFIXES), "", name)
    phrase = _ATTACKS.get(_ALIASES.get(stage, stage), "another stage of the attack")
    return "; ".join([phrase, *(text for prefix, text in _PREFIXES.items() if prefix in name)])


def explain_acronyms(text: str) -> str:
    """A sentence for each attack that the audit's `text` names."""
    names = (name for name in ("APGD", "FAB") if name in text)
    return " ".join(f"{name} is {explain_attack(name.lower())}." for name in names)


def is_below_one_level(eps: float, norm: str) -> bool:
    """Whether no 8-bit image other than the original lies within the budget."""
    return not THREAT_MODELS[norm].is_discrete and 0 < eps * LEVEL_COUNT < 1 - 1e-6


def explain_budget(eps: float, norm: str) -> str:
    if not eps:
        return "the image may not change"
    phrase = _BUDGETS[norm].format(eps=eps, levels=eps * LEVEL_COUNT)
    if is_below_one_level(eps, norm):
        phrase += ". This is finer than an 8-bit file, such as a PNG or JPEG, can hold"
    return phrase
