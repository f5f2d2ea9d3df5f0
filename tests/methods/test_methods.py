"""What each method and option computes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tests import assets, toys
from tests.toys import GRADIENT_METHODS, compute_distance, create_short_options, each_method
from thundernna_ext import Attack, attack
from thundernna_ext.engines.eager import AutogradEngine
from thundernna_ext.methods.apgd import compute_checkpoints

METHODS = [*GRADIENT_METHODS, "square", "transfer"]


def test_thundernna_is_the_published_rule(device):
    model = toys.create_linear_model(12).to(device).double()
    model[1].weight.data *= 3
    images = torch.rand(6, 12, generator=torch.Generator().manual_seed(0)).to(device).double()
    labels, x = torch.arange(6, device=device), images.clone().requires_grad_()
    (grad,) = torch.autograd.grad(functional.cross_entropy(model(x), labels, reduction="sum"), x)
    published = images + (1 / grad).clamp(-0.4, 0.4)
    torch.testing.assert_close(attack(model, images, labels, eps=0.4, bounds=None), published)
    fgsm = attack(model, images, labels, eps=0.4, bounds=None, method="fgsm")
    torch.testing.assert_close(fgsm, images + 0.4 * grad.sign())
    assert not torch.allclose(published, fgsm)
    small = [attack(model, images, labels, eps=0.01, method=m) for m in ("thundernna", "fgsm")]
    assert torch.equal(*small)


@each_method
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_reaches_the_optimum_of_a_linear_model(device, method, norm):
    model = toys.create_linear_model(20, classes=2).to(device)
    images, labels = toys.create_batch(model, (5, 20), device)
    adversarial = attack(
        model, images, labels, eps=0.01, method=method, norm=norm, bounds=None, seed=0
    )
    weight = model[1].weight.detach()
    ascent_direction = weight[1 - labels] - weight[labels]
    optimum = 0.01 * ascent_direction.norm(1 if norm == "linf" else 2, dim=1)
    assert (((adversarial - images) * ascent_direction).sum(1) >= 0.98 * optimum).all()


@pytest.mark.parametrize("loss", ["ce", "margin", "dlr"])
@pytest.mark.parametrize("method", ["thundernna", "pgd", "second_order", "apgd"])
def test_targets_are_reached(case, method, loss):
    model, images, labels = case
    targets = (labels + 3) % 10
    options = create_short_options(method, steps=20, eps=0.15, loss=loss, targets=targets)
    result = Attack(model, **options).run(images, labels)
    assert torch.equal(result.success, result.predictions == targets)
    # The second-order method accepts no loss, so it can stall on a kink of DLR.
    assert result.success.sum() >= (7 if (method, loss) == ("second_order", "dlr") else 8)


@settings(max_examples=60)
@given(
    method=st.sampled_from(METHODS),
    dtype=st.sampled_from(
        [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    ),
    norm=st.sampled_from(["linf", "l2"]),
    eps=st.lists(st.just(0.0) | st.floats(0.004, 0.3), min_size=5, max_size=5),
    early_stop=st.booleans(),
    restarts=st.integers(1, 2),
    batch_size=st.sampled_from([None, 2]),
)
def test_result_fields_match_the_model(
    device, method, dtype, norm, eps, early_stop, restarts, batch_size
):
    model = toys.create_linear_model(48, classes=4).to(device)
    pixels, labels = toys.create_batch(model, (5, 3, 4, 4), device)
    level_count = 255 if dtype == torch.uint8 else 1
    images = (pixels * 255).round().byte() if level_count == 255 else pixels.to(dtype)
    mask = torch.arange(4, device=device) > 0
    options = create_short_options(
        method, norm=norm, early_stop=early_stop, restarts=restarts, mask=mask
    )
    result = Attack(model, eps=eps, batch_size=batch_size, **options).run(images, labels)
    adversarial = result.adversarial
    assert (
        adversarial.dtype == dtype and adversarial.min() >= 0 and adversarial.max() <= level_count
    )
    assert torch.equal(adversarial[..., 0], images[..., 0])
    measured = compute_distance(adversarial, images, norm) / level_count
    assert (measured.cpu() <= torch.tensor(eps, dtype=torch.float64)).all()
    torch.testing.assert_close(result.distance, measured)
    assert torch.equal(result.predictions, model(adversarial.float() / level_count).argmax(1))
    assert torch.equal(result.success, result.predictions != labels)
    assert not result.masked.any()


@pytest.mark.parametrize("method", ["fgsm", "pgd", "apgd"])
def test_an_intermediate_success_is_kept(method):
    def model(x):  # Misclassifies only near 0.6, while the loss keeps rising beyond it.
        return torch.cat([torch.zeros_like(x), x - 2 + 2 * ((x - 0.6).abs() < 0.01)], 1)

    options = {"steps": 4, "step_size": 0.1, "random_start": False, "loss": lambda z, y: z[:, 1]}
    result = Attack(model, eps=0.4, method=method, **options).run(torch.tensor([[0.5]]), [0])
    assert result.success.item() and result.adversarial.item() == pytest.approx(0.6)


@pytest.mark.parametrize("method", METHODS)
def test_a_misclassified_sample_stays_a_success(method):
    def model(x):  # Misclassifies exactly 0.5.
        return torch.cat([torch.zeros_like(x), x - 2 + 2 * (x == 0.5)], 1)

    result = Attack(model, eps=0.1, **create_short_options(method)).run(
        torch.tensor([[0.5], [0.4]]) / 1, [0, 0]
    )
    assert result.success[0] and result.adversarial[0] == 0.5


@pytest.mark.parametrize("engine", ["eager", "auto"])
def test_early_stop_spends_no_gradient_on_misclassified_samples(case, engine, monkeypatch):
    # Capturing a graph runs the model's Python, though it computes no sample's gradient.
    monkeypatch.setattr("thundernna_ext.engines.policy.should_capture_graph", lambda *_: False)
    model, images, labels = case
    labels = torch.cat([(labels[:2] + 1) % 10, labels[2:]])
    eps = [0.1] * 7 + [1e-6]
    sizes = []
    recording_model = toys.WrappedModel(model, before=lambda x: sizes.append(len(x)) or x)
    result = Attack(recording_model, eps=eps, steps=10, early_stop=True, engine=engine).run(
        images, labels
    )
    assert result.success.tolist() == [True] * 7 + [False]
    assert result.gradient_passes.tolist() == [0, 0, 1, 1, 1, 1, 1, 10]
    assert torch.equal(result.adversarial[:2], images[:2])
    assert sum(size > 2 for size in sizes) <= 3


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_random_start_depends_on_seed_and_index_alone(device, norm):
    model = toys.create_linear_model(300).to(device)
    images = torch.full((40, 300), 0.5, device=device)
    options = {"eps": 0.25, "random_start": True, "step_size": 0, "norm": norm}
    full_batch = attack(model, images, seed=5, **options)
    torch.testing.assert_close(full_batch, attack(model, images, seed=5, batch_size=7, **options))
    tail = Attack(model, seed=5, **options)(images[30:], indices=range(30, 40))
    torch.testing.assert_close(full_batch[30:], tail)
    perturbations = torch.cat([full_batch, attack(model, images, seed=6, **options)]) - 0.5
    assert (torch.corrcoef(perturbations).cpu() - torch.eye(80)).abs().max() < 0.27
    if norm == "linf":
        assert (perturbations.histc(10, -0.25, 0.25) / 2400 - 1).abs().max() < 0.08


def test_restarts_only_add_successes(case):
    model, images, labels = case
    options = {"eps": 0.005, "method": "pgd", "steps": 2, "seed": 0}
    one, five = (Attack(model, restarts=n, **options).run(images, labels) for n in (1, 5))
    assert (five.success >= one.success).all()
    assert (five.gradient_passes[one.success] == 2).all()
    assert (five.gradient_passes[~five.success] == 10).all()


@pytest.mark.parametrize("method", ["pgd", "apgd", "square"])
@pytest.mark.filterwarnings("ignore:The gradient is masked")
def test_each_restart_draws_a_new_start(device, method):
    def model(x):  # Misclassifies one quadrant. Elsewhere the loss carries no information.
        in_quadrant = (x[:, :2] > 0.5).all(1, keepdim=True) & (x[:, 2:4] < 0.5).all(1, keepdim=True)
        return torch.cat([x[:, :1] * 0, 2.0 * in_quadrant - 1 + 1e-3 * x[:, -1:]], 1)

    images = torch.full((400, 5), 0.5, device=device)
    options = {"eps": 0.1, "method": method, "steps": 1, "seed": 0}
    counts = [Attack(model, restarts=n, **options).run(images).success.sum() for n in (1, 16)]
    # A start succeeds with probability 1/16, so 16 independent ones do with probability 0.64.
    assert 10 < counts[0] < 70 and counts[1] > 220


def test_apgd_checkpoints():
    assert list(compute_checkpoints(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_hessian_vector_product_matches_the_full_hessian():
    model, x = toys.create_linear_model(6).double(), torch.rand(1, 6, dtype=torch.float64)

    def compute_loss(logits):
        return functional.cross_entropy(logits.tanh(), torch.tensor([2]), reduction="none")

    hessian = torch.autograd.functional.hessian(lambda t: compute_loss(model(t)).sum(), x)
    _, multiply = AutogradEngine(lambda t, _: model(t), str).compute_curvature(
        x, None, compute_loss
    )
    torch.testing.assert_close(multiply(x), x @ hessian.view(6, 6))


def test_second_order_runs_through_attention(device):
    def attend(x):
        tokens = x.view(len(x), 1, 48, 16)
        return functional.scaled_dot_product_attention(tokens, tokens, tokens).view_as(x) + x

    model = toys.WrappedModel(assets.create_small_cnn(), before=attend).eval().to(device)
    images, labels = toys.create_batch(model, device=device)
    assert Attack(model, eps=0.1, method="second_order").run(images, labels).success.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "cw"}, "'cw'.*'pgd'"),
        ({"steps": 0}, "steps=0"),
        ({"steps": 2.5}, "steps=2.5"),
        ({"batch_size": -1}, "batch_size=-1"),
        ({"loss": "hinge"}, "'hinge'.*'margin'"),
        ({"loss": functional.cross_entropy}, 'reduction="none"'),
        ({"loss": lambda z, y: z.detach()[:, 0]}, "detached"),
        ({"precision": "half"}, "'half'.*'full'"),
        ({"engine": "jit"}, "'jit'.*'compile'"),
        ({"restarts": 2, "random_start": False}, "requires random_start=True"),
        ({"tuning_trials": 5}, 'engine="tvm"'),
        ({"mean": 0.5}, "both mean and std"),
        ({"normalized": True}, "both mean and std"),
        ({"mean": 0.5, "std": 0}, "std above 0"),
        ({"mean": [0, 0], "std": [1, 1]}, "3 channels"),
        ({"mask": torch.full((16,), 0.5)}, "0 and 1"),
        ({"targets": 10}, "targets hold 10"),
        ({"eps": [0.1, 0.2]}, "one per sample"),
        ({"eps": None}, "eps is missing"),
        ({"alpha": 0.1}, "alpha"),
        ({"method": "square", "step_size": 0.1}, "leave out step_size"),
    ],
)
def test_invalid_options(case, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attack(*case, **{"eps": 0.01, **options})
