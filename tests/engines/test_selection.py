"""A fast engine computes the model's gradient, or the call falls back."""

import pytest
import torch
import torchvision
from torch import nn

from tests import assets
from tests.engines.networks import NETWORKS, create_network
from tests.toys import WrappedModel
from thundernna_ext import Attack, attack
from thundernna_ext.engines import policy
from thundernna_ext.engines.eager import AutogradEngine
from thundernna_ext.engines.profile import profile_model
from thundernna_ext.engines.scaled import ScaledEngine
from thundernna_ext.ops.score import compute_named_loss

FUSED = {"engine": "fused", "precision": "full"}


def compute_agreement(a, b):
    return (a == b).float().mean().item()


def compute_retained_gain(model, images, labels, adversarial, eps):
    """The step's first-order gain on the log-odds, as a fraction of the best possible."""
    x = images.clone().requires_grad_()
    loss = compute_named_loss(model(x.clone()), labels, None, "ce", False).sum()
    (grad,) = torch.autograd.grad(loss, x)
    return (((adversarial - images) * grad).sum() / (eps * grad.abs().sum())).item()


@pytest.mark.parametrize("name", NETWORKS)
def test_low_precision_is_kept_only_where_it_keeps_the_gain(device, name, monkeypatch):
    if not policy.has_fast_bfloat16(torch.device(device)):
        pytest.skip("no bfloat16 instructions")
    precisions = {"float16", "bfloat16"} if device == "cuda" else {"bfloat16", "mixed"}
    monkeypatch.setattr(policy, "get_low_precisions", lambda *_: precisions)
    model, images = create_network(name, device), torch.rand(2, 3, 32, 32, device=device)
    labels = model(images.clone()).argmax(1)
    for _ in range(5):  # Enough for a CUDA graph.
        result = Attack(model, eps=0.01, engine="fused", bounds=None).run(images, labels)
    assert result.engine == ("fused+graph" if device == "cuda" else "fused")
    # This MobileNet's gradient is about 3e-11, which underflows in float16 even when scaled.
    assert device == "cpu" or result.precision == ("bfloat16" if name == "mobilenet" else "float16")
    assert torch.equal(result.predictions, model(result.adversarial.clone()).argmax(1))
    assert compute_retained_gain(model, images, labels, result.adversarial, 0.01) >= 0.9


@pytest.mark.parametrize("name", ["resnet18.tv_in1k", "resnet50.a1_in1k"])
def test_default_precision_keeps_a_steps_gain(data_dir, name):
    """Wholly in bfloat16, ResNet-50 keeps 79%."""
    model, (images, labels, _) = assets.load_pretrained(name), assets.load_photos(4)
    adversarial = attack(model, images, labels, eps=1 / 255, bounds=None, **assets.IMAGENET)
    normalized = nn.Sequential(torchvision.transforms.Normalize(**assets.IMAGENET), model)
    assert compute_retained_gain(normalized, images, labels, adversarial, 1 / 255) > 0.92


def test_scaling_keeps_a_tiny_gradient_from_underflowing_in_float16():
    engine = AutogradEngine(lambda x, _: (x.half() * 1e-3).float(), str)
    grad_output = torch.tensor([[1e-7, -2e-7], [3.0, 0.0]])
    assert not engine.forward(torch.ones(2, 2))[1](grad_output)[0].any()
    grad = ScaledEngine(engine).forward(torch.ones(2, 2))[1](grad_output)
    torch.testing.assert_close(grad, grad_output * 1e-3, rtol=2e-3, atol=0)


def test_auto_fuses_large_work_only():
    model, images = torchvision.models.resnet18().eval(), torch.rand(6, 3, 224, 224)
    result = Attack(model, eps=0.01, precision="full").run(images)
    assert (result.engine, result.precision) == ("fused", "float32")
    assert Attack(model, eps=0.01).run(images[:1]).engine == "eager"


GAIN = [1.0]
CHANGES = {
    "weights": lambda m: m.model[4].weight.detach().neg_(),
    "weights through .data": lambda m: m.model[4].weight.data.neg_(),
    "new storage": lambda m: setattr(m.model[0].weight, "data", -m.model[0].weight.data),
    "statistics": lambda m: m.model[5].running_mean.data.sub_(0.2),
    "layer": lambda m: m.model.__setitem__(6, nn.Tanh()),
    "attribute": lambda m: setattr(m.model[1], "eps", 1.0),
    "function": lambda m: setattr(m, "before", lambda x: x.flip(3)),
    "global": lambda m: GAIN.__setitem__(0, -GAIN[0]),
    "hook": lambda m: m.model[4].register_forward_hook(lambda _, __, out: -out),
    "backward hook": lambda m: m.model[4].register_full_backward_hook(lambda _, g, __: (-g[0],)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore:engine=")
def test_the_next_call_sees_a_change(case, change):
    model, images, labels = WrappedModel(case[0], after=lambda z: z * GAIN[0]), *case[1:]
    fast = Attack(model, eps=0.01, **FUSED)
    before = [fast(images, labels) for _ in range(5)][-1]
    CHANGES[change](model)
    expected = attack(model, images, labels, eps=0.01, engine="eager")
    assert (
        compute_agreement(fast(images, labels), expected)
        > 0.999
        > compute_agreement(before, expected)
    )


def create_input_overwriter(layer):
    def before(x):
        x = x + x.mean()
        late = layer(x)
        return late + x.mul_(0.5)

    return before


@pytest.mark.parametrize("obstacle", ["late read", "type branch", "wrong gradient"])
def test_a_model_that_cannot_be_rewritten_falls_back(case, device, obstacle):
    layer = nn.Linear(16, 16).to(device).requires_grad_(False)
    before = {
        "late read": create_input_overwriter(layer),
        "type branch": lambda x: x if type(x) is torch.Tensor else 1 - x,
        "wrong gradient": lambda x: x if type(x) is torch.Tensor else 2 * x.detach() - x,
    }[obstacle]
    model = WrappedModel(case[0], before)
    model.layer = layer
    with pytest.warns(UserWarning, match="falling back to 'eager'"):
        result = Attack(model, eps=0.01, engine="fused").run(*case[1:])
    assert (result.engine, result.precision) == ("eager", "float32")
    assert torch.equal(result.adversarial, attack(model, *case[1:], eps=0.01, engine="eager"))


def test_a_model_that_needs_its_precision_keeps_it(case, monkeypatch):
    monkeypatch.setattr(policy, "get_low_precisions", lambda *_: {"bfloat16"})
    inner, images, labels = case
    inner[0].bias.data += 3000  # 16 bits lose the signal beside this offset.
    model = nn.Sequential(inner[0], WrappedModel(inner[1:], before=lambda x: x - 3000))
    result = Attack(model, eps=0.01, engine="fused").run(images, labels)
    assert (result.engine, result.precision) == ("fused", "float32")


def test_control_flow_follows_the_data(case):
    model, images, labels = case
    branching = WrappedModel(model, before=lambda x: x if x.mean() > 0.3 else x.flip(2))
    fast = Attack(branching, eps=0.01, **FUSED)
    for batch in [images] * 4 + [images / 4]:
        result = fast.run(batch, labels)
        expected = attack(branching, batch, labels, eps=0.01, engine="eager")
        assert result.engine == "fused" and compute_agreement(result.adversarial, expected) > 0.999


@pytest.mark.parametrize(
    ("function", "requires_host_sync"),
    [
        (lambda x: x[:, 1:].flip(1) * 2, False),
        (lambda x: x[:, [2, 1, 0]], True),
        (lambda x: x[x > 0], True),
        (lambda x: x - x.new_tensor(0.5), True),
        (lambda x: x / x.max().item(), True),
    ],
)
def test_the_profile_finds_host_syncs(function, requires_host_sync):
    assert profile_model(function, torch.ones(1, 3)).requires_host_sync == requires_host_sync


def test_a_value_that_the_model_keeps_is_usable_afterwards(case):
    kept = []
    model = nn.Sequential(
        case[0][0], WrappedModel(case[0][1:], before=lambda x: kept.append(x) or x)
    )
    attack(model, *case[1:], eps=0.01, **FUSED)
    whole = next(x for x in kept if len(x) == 8)
    torch.testing.assert_close(whole + 0, case[0][0](case[1]))


def test_compile_makes_one_program_for_a_shrinking_batch(case):
    model, images, labels = case
    eps = torch.linspace(0.001, 0.012, 8)
    options = {"eps": eps, "steps": 6, "early_stop": True, "precision": "full"}
    compiled = Attack(model, engine="compile", **options)
    assert compiled.run(images, labels).engine == "compile"
    model[4].weight.data.mul_(1.01)
    with torch.compiler.set_stance("fail_on_recompile"):
        results = [
            compiled.run(images[:count], labels[:count], eps=eps[:count]) for count in (1, 8)
        ]
    assert [result.engine for result in results] == ["compile"] * 2
    expected = Attack(model, engine="eager", **options).run(images, labels)
    assert torch.equal(results[1].success, expected.success)
