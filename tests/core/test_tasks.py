"""Multi-label, segmentation, embedding and custom objectives, against hand-written attacks."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from tests import assets
from thundernna_ext import Attack, adversarial_loss, attack, evaluate
from thundernna_ext.core.objectives import OBJECTIVES
from thundernna_ext.ops.pixel_score import pixel_score, score_pixels_eagerly

EPS = 0.05


def run_pgd(compute_loss, images, eps, steps):
    """Textbook PGD from a random start."""
    noise = torch.rand(images.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    x = (images + eps * noise).clamp(0, 1)
    for _ in range(steps):
        (grad,) = torch.autograd.grad(compute_loss(x.requires_grad_()).sum(), x)
        x = x.detach() + 2.5 * eps / steps * grad.sign()
        x = x.clamp(images - eps, images + eps).clamp(0, 1)
    return x


def create_linear_problem(output_count=5, sample_count=40):
    """A linear model, and inputs far enough from the bounds that EPS never reaches them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, output_count)).requires_grad_(False)
    model[1].weight.normal_()
    model[1].bias.copy_(-model[1].weight.sum(1) / 2)
    return model.eval(), torch.rand(sample_count, 3, 2, 2) * 0.8 + 0.1


def create_scenes(count):
    """Noisy images of four colored regions, and their masks."""
    masks = functional.interpolate(torch.randn(count, 4, 3, 3), 16, mode="bilinear").argmax(1)
    palette = 0.35 + 0.3 * torch.cat([torch.eye(3), torch.zeros(1, 3)])
    images = palette[masks].permute(0, 3, 1, 2) + 0.1 * torch.randn(count, 3, 16, 16)
    return images.clamp(0, 1), masks


@pytest.fixture(scope="module")
def segmentation():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1))
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(120):
        images, masks = create_scenes(8)
        optimizer.zero_grad()
        functional.cross_entropy(model(images), masks).backward()
        optimizer.step()
    images, masks = create_scenes(8)
    masks[:, :3] = 255
    return model.eval().requires_grad_(False), images, masks


def compute_pixel_accuracy(logits, masks):
    return (logits.argmax(1) == masks)[masks != 255].double().mean().item()


@pytest.mark.parametrize("eps", [0.04, 0.08])
def test_segmentation_is_stronger_than_pgd_on_cross_entropy(segmentation, eps):
    model, images, masks = segmentation
    baseline = run_pgd(
        lambda x: functional.cross_entropy(model(x), masks, ignore_index=255), images, eps, 10
    )
    result = Attack(model, eps=eps, task="segmentation", method="pgd", seed=0).run(images, masks)
    logits = model(result.adversarial)
    assert compute_pixel_accuracy(model(images), masks) > 0.85
    assert compute_pixel_accuracy(logits, masks) < compute_pixel_accuracy(model(baseline), masks)
    assert torch.equal(result.predictions, logits.argmax(1))
    is_majority_wrong = (result.predictions != masks)[:, 3:].flatten(1).float().mean(1) > 0.5
    assert torch.equal(result.success, is_majority_wrong)


def test_ignored_pixels_do_not_steer(segmentation):
    model, images, masks = segmentation
    options = {"eps": EPS, "task": "segmentation", "steps": 3}
    expected = attack(model, images, masks, **options)
    assert torch.equal(expected[:, :, 0], images[:, :, 0])  # Outside every labeled pixel's field.
    is_void = masks == 255
    for labels, extra in [
        (masks.masked_fill(is_void, -100), {}),
        (masks.masked_fill(is_void, 19), {"ignore_index": 19}),
        (masks[:, None].float(), {}),
        (masks.byte().numpy(), {}),
    ]:
        assert torch.equal(attack(model, images, labels, **options, **extra), expected)


def test_segmentation_reaches_a_target_mask(segmentation):
    model, images, masks = segmentation
    options = {"eps": 0.25, "task": "segmentation", "method": "apgd", "steps": 10, "seed": 0}
    result = Attack(model, **options).run(images, targets=torch.full_like(masks, 2))
    assert result.success.all() and (result.predictions == 2).float().mean() > 0.95


@pytest.mark.parametrize("stride", [1, 2])
def test_evaluate_reports_pixel_accuracy_and_miou(segmentation, stride):
    network, images, masks = segmentation

    def model(x):
        return {"out": functional.avg_pool2d(network(x), stride), "aux": x}

    loader = list(zip(images.split(3), masks.split(3), strict=True))
    options = {"task": "segmentation", "steps": 5, "keep_samples": True}
    result = evaluate(model, loader, budgets=[0, 0.02, 0.1], **options)
    logits = functional.interpolate(model(images)["out"], 16, mode="bilinear")
    assert result.clean_accuracy == result.accuracy[0] == compute_pixel_accuracy(logits, masks)
    assert result.accuracy[0] > result.accuracy[0.02] > result.accuracy[0.1]
    predictions, labels = result.per_sample.predictions[:, 2, 3:], masks[:, 3:]
    iou = [
        ((predictions == k) & (labels == k)).sum() / ((predictions == k) | (labels == k)).sum()
        for k in range(4)
    ]
    assert result.miou[0.1] == pytest.approx(sum(iou).item() / 4)
    assert result.pixel_accuracy[0.1] == (predictions == labels).double().mean()
    assert result.clean_miou == result.miou[0] and f"{result.miou[0.1]:.1%}" in str(result)


@settings(max_examples=20)
@given(st.integers(0, 999), st.booleans(), st.sampled_from([1e-3, 1.0, 1e3]))
def test_segmentation_gradient_moves_labeled_pixels_toward_a_success(seed, targeted, scale):
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(2, 3, 4, 4, generator=generator) * scale
    labels = torch.randint(-1, 3, (2, 4, 4), generator=generator)
    objective = OBJECTIVES["segmentation"]("margin", targeted)
    score = objective.score(logits, labels, None, True)
    label_grad = score.grad_output.gather(1, labels.clamp_min(0)[:, None])[:, 0]
    assert (label_grad * (1 if targeted else -1) >= 0).all() and label_grad.any()
    assert not score.grad_output.abs().sum(1)[labels < 0].any()
    assert torch.equal(score.margin > 0, objective.is_adversarial(logits, labels))


@settings(max_examples=30)
@given(
    st.integers(2, 9),
    st.sampled_from([1, 7, 700]),
    st.booleans(),
    st.sampled_from([1e-3, 1.0, 5.0, 1e3]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_pixel_score_kernel_matches_its_eager_equivalent(
    device, class_count, pixel_count, targeted, scale, dtype
):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, class_count, pixel_count, generator=generator, dtype=dtype) * scale
    labels = torch.randint(-1, class_count + 1, (5, pixel_count), generator=generator)
    logits[0, 0, 0], logits[1, 1], labels[2] = torch.nan, -torch.inf, 255
    for with_gradient in True, False:
        actual = pixel_score(logits.to(device), labels.to(device), targeted, with_gradient)
        expected = score_pixels_eagerly(logits, labels, targeted, with_gradient)
        tolerance = {"rtol": 1e-3, "atol": 1e-6, "equal_nan": True, "check_device": False}
        torch.testing.assert_close(actual, expected, **tolerance)


def test_pixel_score_passes_opcheck(device):
    logits, labels = torch.randn(2, 3, 5, device=device), torch.ones(2, 5, device=device).long()
    results = torch.library.opcheck(pixel_score, (logits, labels, False, True))
    assert set(results.values()) == {"SUCCESS"}


def test_multilabel_evaluation_finds_the_exact_match_accuracy():
    model, images = create_linear_problem(8, 40)
    labels = (model(images) > 0).float()
    labels[::10, 0] = 1 - labels[::10, 0]
    margins = model(images) * (2 * labels - 1) / model[1].weight.abs().sum(1)
    result = evaluate(model, [(images, labels)], budgets=[0.005, 0.02], task="multilabel")
    assert result.clean_accuracy == 0.9
    assert result.robust == {eps: (margins > eps).all(1).sum() for eps in (0.005, 0.02)}
    assert result.robust[0.02] > 0
    # Each sample has as many labels as channels, so it looks like a batch of three.
    dataset = torch.utils.data.TensorDataset(images[1:9], labels[1:9, :3])
    options = {"budgets": 0.01, "task": "multilabel", "method": "fgsm"}
    assert evaluate(lambda x: model(x)[:, :3], dataset, **options).correct == 8


def test_multilabel_follows_binary_cross_entropy_even_when_it_underflows():
    model, images = create_linear_problem()
    labels, x = model(images) > 0, images.clone().requires_grad_()
    functional.binary_cross_entropy_with_logits(model(x), labels.float()).backward()
    options = {"eps": EPS, "task": "multilabel", "method": "fgsm"}
    for variant in model, lambda x: model(x).sigmoid():
        actual = attack(variant, images, labels, **options)
        torch.testing.assert_close(actual, images + EPS * x.grad.sign())
    confident = Attack(lambda x: model(x) * 1e4, **options).run(images, labels)
    assert confident.success.any() and not confident.masked.any()


def test_multilabel_targets_may_leave_labels_unknown():
    model, images = create_linear_problem()
    result = Attack(model, eps=0.4, task="multilabel", steps=10).run(
        images, targets=[1, 0, -1, -1, -1]
    )
    assert result.success.all()
    assert (model(result.adversarial)[:, :2].sign() == torch.tensor([1, -1])).all()


@pytest.mark.parametrize("loss", ["l2", "cosine"])
def test_embedding_matches_pgd_and_approaches_targets(loss):
    model = assets.create_small_cnn(classes=16).requires_grad_(False)
    images = torch.rand(16, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    clean = model(images)

    def compute_distance(x, references=clean):
        if loss == "cosine":
            return 1 - functional.cosine_similarity(model(x), references)
        return (model(x) - references).square().sum(1)

    options = {"eps": 0.02, "task": "embedding", "loss": loss, "seed": 0}
    baseline = compute_distance(run_pgd(compute_distance, images, 0.02, 10))
    assert compute_distance(attack(model, images, steps=10, **options)).mean() > baseline.mean()
    from_clean = Attack(model, random_start=False, **options).run(images)
    assert (from_clean.distance > 0).all() and not from_clean.masked.any()
    approached = attack(model, images[1:], targets=clean[0], steps=10, **options)
    assert (compute_distance(approached, clean[:1]) < compute_distance(images[1:], clean[:1])).all()


def test_a_criterion_gives_embeddings_an_accuracy():
    model, images = create_linear_problem(1)
    reach = model[1].weight.abs().sum().item()

    def has_moved(output, references):
        return (output - references).abs()[:, 0] > EPS * reach

    options = {"task": "embedding", "is_adversarial": has_moved, "steps": 5}
    result = evaluate(model, [images], budgets=[0.9 * EPS, 1.1 * EPS], **options)
    assert list(result.accuracy.values()) == [1, 0]


@pytest.mark.parametrize("method", ["thundernna", "pgd", "apgd", "second_order"])
def test_custom_labels_and_model_kwargs_follow_their_samples(method):
    network, images = create_linear_problem(1, 10)
    signs, gains = torch.tensor([1.0, -1.0] * 5), torch.tensor([1.0] * 5 + [-2.0] * 5)

    def model(x, gain, offset):
        return {"value": network(x)[:, 0] * gain + offset.sum(), "count": 1}

    def compute_loss(output, labels):
        return output["value"] * labels["sign"][0] * labels["weight"]

    labels = {"sign": (signs.tolist(),), "weight": 2.0}
    kwargs = {"gain": gains, "offset": torch.ones(3)}
    options = {"task": "custom", "loss": compute_loss, "method": method, "steps": 8, "seed": 0}
    result = Attack(model, eps=EPS, batch_size=3, **options).run(
        images, labels, model_kwargs=kwargs
    )
    direction = (signs * gains)[:, None] * network[1].weight
    torch.testing.assert_close(result.adversarial, images + EPS * direction.sign().view_as(images))
    torch.testing.assert_close(result.predictions, model(result.adversarial, **kwargs))
    assert not result.success.any()


@pytest.mark.parametrize(
    "options", [{}, {"steps": 3}, {"method": "pgd", "steps": 2, "restarts": 2}]
)
def test_a_custom_loss_never_ends_below_its_clean_value(options):
    model, images = create_linear_problem(3)
    goals = model(images) + torch.linspace(0.001, 2, len(images))[:, None]

    def compute_loss(output, goals):
        return -(output - goals).square().sum(1)

    x = attack(model, images, goals, eps=0.1, task="custom", loss=compute_loss, seed=0, **options)
    gain = compute_loss(model(x), goals) - compute_loss(model(images), goals)
    assert (gain >= 0).all() and gain[-10:].min() > 0


def test_a_closure_over_per_sample_data_works_or_names_the_remedy():
    model, images = create_linear_problem()
    references = model(images) + 1

    def compute_loss(output, _):
        return (output - references).square().sum(1)

    options = {"eps": EPS, "task": "custom", "loss": compute_loss, "steps": 3}
    assert (compute_loss(model(attack(model, images, **options)), None) > 5).all()
    for batch_size in 1, 7:
        with pytest.raises(ValueError, match="pass that data as `labels`"):
            attack(model, images, batch_size=batch_size, **options)


class ConditionedModel(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x, metadata, scale=None):
        return self.network(x) * (1 if scale is None else scale) + metadata


def test_evaluate_passes_model_kwargs():
    network, images = create_linear_problem(3)
    model, metadata = ConditionedModel(network), torch.randn(len(images), 3)
    logits = model(images, metadata)
    labels, weight = logits.argmax(1), network[1].weight
    reach = EPS * (weight[None] - weight[labels][:, None]).abs().sum(2)
    expected = {EPS: (logits + reach <= logits.amax(1, keepdim=True)).all(1).sum()}
    samples = [
        {"image": x, "label": y, "metadata": row, "id": "a"}
        for x, y, row in zip(images, labels, metadata, strict=True)
    ]
    loader = torch.utils.data.DataLoader(samples, batch_size=7, shuffle=True)
    assert evaluate(model, loader, budgets=EPS, model_kwargs=["metadata"]).robust == expected
    batches = list(zip(images.split(3), labels.split(3), strict=True))
    kwargs = {"metadata": metadata, "scale": torch.ones(3)}
    options = {"model_kwargs": kwargs, "method": "apgd_targeted", "steps": 10}
    assert evaluate(model, batches, budgets=EPS, **options).robust == expected
    with pytest.raises(ValueError, match="batches must be dicts"):
        evaluate(model, batches, budgets=EPS, model_kwargs="metadata")


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_tabular_features_keep_their_own_bounds_and_budgets(norm):
    torch.manual_seed(0)
    low, high = torch.tensor([18.0, 0, -1, 0]), torch.tensor([90.0, 1e6, 1, 1])
    scale = (high - low) * torch.tensor([1, 1, 1, 0])
    rows, weight = low + torch.rand(50, 4) * (high - low), torch.randn(4, 2)

    def model(x):
        return ((x - low) / (high - low) - 0.5) @ weight

    options = {"bounds": (low, high), "eps_scale": scale, "norm": norm, "steps": 10}
    result = Attack(model, eps=0.2, **options).run(rows)
    x = result.adversarial
    offsets = (x.double() - rows.double())[:, :3] / scale[:3]
    distance = offsets.norm({"linf": torch.inf, "l2": 2, "l1": 1}[norm], dim=1)
    assert distance.max() <= 0.2 and distance.median() > 0.19
    assert ((low <= x) & (x <= high)).all() and torch.equal(x[:, 3], rows[:, 3])
    assert torch.equal(result.success, model(x).argmax(1) != model(rows).argmax(1))
    assert result.success.any()


def test_soft_labels_are_attacked_and_trained_toward():
    model, images = create_linear_problem()
    classes = model(images).argmax(1)
    labels = functional.one_hot(classes, 5) * 0.9 + 0.02
    result = Attack(model, eps=EPS, steps=5).run(images, labels)
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != classes)
    assert result.success.any()
    loss, logits = adversarial_loss(model, images, labels, eps=EPS, return_outputs=True)
    assert loss == functional.cross_entropy(logits, labels)


def test_training_uses_the_loss_of_the_task(segmentation):
    model, images, masks = segmentation
    options = {"eps": EPS, "return_outputs": True}
    loss, logits = adversarial_loss(model, images, masks, task="segmentation", **options)
    torch.testing.assert_close(loss, functional.cross_entropy(logits, masks, ignore_index=255))
    assert loss > functional.cross_entropy(model(images), masks, ignore_index=255)
    model, images = create_linear_problem()
    labels = (model(images) > 0).float()
    loss, logits = adversarial_loss(model, images, labels, task="multilabel", **options)
    torch.testing.assert_close(loss, functional.binary_cross_entropy_with_logits(logits, labels))


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (torch.ones(40, 5), {}, "multilabel"),
        (torch.full((40, 1), 0.5), {}, "custom"),
        (torch.zeros(40, 2, 2), {}, "segmentation"),
        (None, {"task": "ranking"}, "unknown"),
        (None, {"task": "detection"}, "returns boxes"),
        (None, {"task": "custom"}, "requires loss="),
        (None, {"task": "embedding", "loss": "dlr"}, "cosine"),
        (None, {"task": "embedding", "early_stop": True}, "is_adversarial"),
        (None, {"task": "embedding", "method": "cascade"}, "apgd"),
        (None, {"task": "multilabel", "method": "apgd_targeted"}, "classification"),
        (None, {"task": "multilabel", "method": "fab"}, "classification"),
        (None, {"task": "segmentation"}, r"\[N, C, \.\.\.\]"),
        (None, {"ignore_index": 3}, "segmentation"),
        (torch.zeros(40).long(), {"task": "multilabel"}, "multi-hot"),
        (torch.full((40, 5), 0.3), {"task": "multilabel"}, "threshold"),
        (torch.ones(40, 4), {"task": "multilabel"}, "4 columns"),
        (torch.zeros(40).long(), {"task": "embedding"}, "floating-point"),
        (torch.ones(40, 4), {"task": "embedding"}, "output="),
        (torch.ones(3), {"task": "custom", "loss": lambda z, _: z[:, 0]}, "40 rows"),
        (None, {"task": "custom", "loss": lambda z, _: z.mean()}, "one value for each"),
    ],
)
def test_invalid_combinations_name_the_cause(labels, options, message):
    model, images = create_linear_problem()
    with pytest.raises(ValueError, match=message):
        attack(model, images, labels, eps=EPS, **options)


def test_data_that_cannot_follow_its_samples_is_refused():
    model, images = create_linear_problem()
    options = {"eps": EPS, "task": "custom", "loss": lambda output, _: output["z"][:, 0]}
    with pytest.raises(TypeError, match=r"torch\.arange"):
        attack(model, images, ["caption"] * 40, **options)
    for wrap in lambda z: {"z": z, "mean": z.mean()}, lambda z: SimpleNamespace(z=z), list:
        with pytest.raises(ValueError, match="output="):
            attack(lambda x, wrap=wrap: wrap(model(x)), images, **options)


def test_invalid_masks_and_evaluations_name_the_cause(segmentation):
    model, images, masks = segmentation
    for labels, message in [
        (masks.clamp_max(19), "ignore_index=19"),
        (masks[:, :8], "one class index for each pixel"),
        (masks / 255, "without scaling"),
    ]:
        with pytest.raises(ValueError, match=message):
            attack(model, images, labels, eps=EPS, task="segmentation")
    with pytest.raises(ValueError, match="is_adversarial="):
        evaluate(model, [images], budgets=EPS, task="embedding")
    with pytest.raises(ValueError, match="overstate"):
        evaluate(model, [images], budgets=EPS, task="segmentation", method="cascade")
