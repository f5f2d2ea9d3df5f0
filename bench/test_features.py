"""Every feature through each interface, on tiny and large inputs, first call included.

`overhead` is the time over that of the same number of passes through plain autograd.
"""

import functools

import pytest
import torch

import thundernna_ext
from bench import checks
from bench.timing import time_call, time_interleaved
from tests import assets

EPS = 8 / 255
SHAPE = (3, 32, 32)
PGD = {"method": "pgd", "steps": 10}
FEATURES = {
    "thundernna": {"method": "thundernna"},
    "fgsm": {"method": "fgsm"},
    "pgd": PGD,
    "apgd": {"method": "apgd", "steps": 10},
    "apgd_targeted": {"method": "apgd_targeted", "steps": 5},
    "second_order": {"method": "second_order"},
    "square": {"method": "square", "steps": 50},
    "fab": {"method": "fab", "steps": 5},
    "transfer": {"method": "transfer", "steps": 2},
    "cascade": {"method": "cascade"},
    "autoattack": {"method": "autoattack", "eps": 32 / 255},
    "l2": PGD | {"norm": "l2", "eps": 1.0},
    "l1": {"method": "apgd", "steps": 10, "norm": "l1", "eps": 24.0},
    "l0": {"method": "apgd", "steps": 10, "norm": "l0", "eps": 60},
    "l0_pixel": {"method": "apgd", "steps": 10, "norm": "l0_pixel", "eps": 30},
    "patch": {"method": "apgd", "steps": 10, "norm": "patch", "eps": 12},
    "decision": {"method": "decision", "steps": 50, "eps": 64 / 255},
    "restarts": PGD | {"restarts": 2},
    "early_stop": PGD | {"early_stop": True},
    "mask": PGD | {"mask": torch.arange(32) < 16},
    "eps_scale": PGD | {"eps_scale": torch.tensor([1.0, 0.5, 0.25]).view(3, 1, 1)},
    "tensor_bounds": PGD | {"bounds": (torch.zeros(3, 1, 1), torch.ones(3, 1, 1))},
    "dlr": PGD | {"loss": "dlr"},
    "eot": PGD | {"eot_samples": 2},
    "uint8": PGD,
    "probabilities": PGD,
    "model_kwargs": PGD,
    "multilabel": PGD | {"task": "multilabel"},
    "embedding": PGD | {"task": "embedding"},
    "custom": PGD
    | {"task": "custom", "loss": lambda output, labels: (output - labels).abs().sum(1)},
}
# Combinations that the API refuses.
EXCLUDED = {
    "evaluate": {"embedding", "custom"},
    "adversarial_loss": {"embedding", "custom"},
}
CASES = [
    (feature, interface)
    for feature in FEATURES
    for interface in ("attack", "run", "evaluate", "adversarial_loss")
    if feature not in EXCLUDED.get(interface, ())
]


class ConditionalModel(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, offset):
        return self.model(x) + offset


def create_inputs(feature, count, device):
    """Return a model that no call has seen, images, labels and options."""
    torch.manual_seed(0)
    model = assets.create_small_cnn().to(device)
    levels = torch.randint(0, 256, (count, *SHAPE), dtype=torch.uint8, device=device)
    images, options = levels / 255, {"eps": EPS, **FEATURES[feature]}
    with torch.no_grad():
        logits = model(images)
    labels = logits.argmax(1)
    match feature:
        case "uint8":
            images = levels
        case "probabilities":
            model = torch.nn.Sequential(model, torch.nn.Softmax(1)).eval()
        case "model_kwargs":
            model = ConditionalModel(model).eval()
            options["model_kwargs"] = {"offset": torch.zeros_like(logits)}
        case "multilabel":
            labels = (logits > 0).long()
        case "embedding" | "custom":
            labels = logits
    return model, images, labels, options


@functools.cache
def time_plain_passes(count, device):
    """Return the seconds of one forward pass and of one backward pass, for each sample."""
    model, images, *_ = create_inputs("pgd", count, device)
    x = images.requires_grad_()
    functions = {
        "forward": torch.no_grad()(lambda: model(x)),
        "gradient": lambda: torch.autograd.grad(model(x).sum(), x),
    }
    figures = time_interleaved(functions, device, 0.3)[1]
    forward_seconds = figures["forward"]["seconds"] / count
    return forward_seconds, figures["gradient"]["seconds"] / count - forward_seconds


def create_call(interface, model, images, labels, eps, options):
    loader, evaluation_options = [(images, labels)], options
    if "model_kwargs" in options:  # `evaluate` takes them from named keys of each batch.
        loader = [{"images": images, "labels": labels, **options["model_kwargs"]}]
        evaluation_options = options | {"model_kwargs": list(options["model_kwargs"])}
    return {
        "attack": lambda: thundernna_ext.attack(model, images, labels, eps=eps, **options),
        "run": lambda: thundernna_ext.Attack(model, eps=eps, **options).run(images, labels),
        "evaluate": lambda: thundernna_ext.evaluate(
            model, loader, budgets=[eps], progress=False, **evaluation_options
        ),
        "adversarial_loss": lambda: thundernna_ext.adversarial_loss(
            model, images, labels, eps=eps, **options
        ),
    }[interface]


@pytest.mark.parametrize("size", ["tiny", "large"])
@pytest.mark.parametrize(("feature", "interface"), CASES)
def test_features(device, scale_count, record, feature, interface, size):
    count = scale_count(128) if size == "large" else 1
    total = checks.get_strength_sample_count(count)
    model, all_images, all_labels, options = create_inputs(feature, total, device)
    eps = options.pop("eps")
    if feature == "model_kwargs":  # The offsets are zero, so every batch can share these rows.
        options["model_kwargs"] = {"offset": options["model_kwargs"]["offset"][:count]}
    batches = list(zip(all_images.split(count), all_labels.split(count), strict=True))
    images, labels = batches[0]
    function = create_call(interface, model, images, labels, eps, options)
    first_seconds = time_call(function, device)[1]
    output, seconds = min((time_call(function, device) for _ in range(2)), key=lambda pair: pair[1])
    result = output
    if interface in ("attack", "adversarial_loss"):
        result = thundernna_ext.Attack(model, eps=eps, **options).run(images, labels)
    pass_counts = [
        int(torch.as_tensor(n).sum()) for n in (result.forward_passes, result.gradient_passes)
    ]
    forward_seconds, backward_seconds = time_plain_passes(count, device)
    plain_seconds = pass_counts[0] * forward_seconds + pass_counts[1] * backward_seconds
    figures = {
        "first_seconds": first_seconds,
        "seconds": seconds,
        "overhead": seconds / plain_seconds,
    }
    record({"feature": feature, "interface": interface, "batch": count}, {"ours": figures})

    # Strength is asserted over all batches, each through the call that was timed.
    outputs = [output, *(create_call(interface, model, *b, eps, options)() for b in batches[1:])]
    if interface == "evaluate":
        assert all(each.correct == count and each.masked[eps] == 0 for each in outputs)
        assert sum(each.fooled[eps] for each in outputs) > 0
    elif interface == "adversarial_loss":
        output.backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
        small_eps = 0 if feature == "uint8" or isinstance(eps, int) else eps / 1000  # Whole units.
        baselines = [create_call(interface, model, *b, small_eps, options)() for b in batches]
        assert sum(outputs) > sum(baselines)
    else:
        adversarial = torch.cat([o if interface == "attack" else o.adversarial for o in outputs])
        if feature == "uint8":
            adversarial, all_images = adversarial.double() / 255, all_images.double() / 255
            eps += 1e-12
        checks.assert_within_budget(adversarial, all_images, eps, options.get("norm", "linf"))
        assert not torch.equal(adversarial, all_images)
