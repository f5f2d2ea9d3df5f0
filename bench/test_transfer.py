"""Transfer from ResNet-18 to models that the attack never sees, beside torchattacks."""

import pytest
import torch

import thundernna_ext
from bench import checks
from bench.timing import time_call

EPS = 8 / 255
PEER_SETTINGS = {"eps": EPS, "alpha": 2 / 255, "steps": 10, "decay": 1.0}
# Ten steps of one gradient each, as the peers take.
EQUAL_WORK = {"steps": 10, "eot_samples": 1}


@pytest.mark.parametrize("setting", ["default", "equal_work"])
def test_transfer(load_trained, device, record, setting):
    torchattacks = pytest.importorskip("torchattacks")
    source = load_trained("resnet18", 100)
    victims = {name: load_trained(name, 1).peer_model for name in ("resnet50", "vit_s")}
    images, labels = source.images, source.labels
    options = source.normalization | (EQUAL_WORK if setting == "equal_work" else {})
    ours = thundernna_ext.Attack(source.model, eps=EPS, method="transfer", seed=0, **options)
    functions = {"ours": lambda: ours(images, labels)}
    if setting == "equal_work":
        peer = torchattacks.TIFGSM(source.peer_model, len_kernel=5, **PEER_SETTINGS)
        functions["tifgsm"] = lambda: torch.cat(list(map(peer, images.split(50), labels.split(50))))
    figures = {}
    torch.manual_seed(0)
    for name, function in (functions | {"clean": lambda: images}).items():
        adversarial, seconds = time_call(function, device)
        figures[name] = {} if name == "clean" else {"seconds": seconds}
        for victim, model in victims.items():
            figures[name][victim] = checks.measure_accuracy(model, adversarial, labels)
        if name == "ours":
            checks.assert_within_budget(adversarial, images, EPS)
    record({"setting": setting, "samples": len(images)}, figures)
    # Chance alone moves an accuracy by about one standard error.
    points = 0 if len(images) >= 100 else 50 / len(images) ** 0.5
    limits = figures.get("tifgsm", {"resnet50": 12, "vit_s": 50})
    for victim in victims:
        checks.assert_accuracy_at_most(figures["ours"][victim], limits[victim], len(images), points)
