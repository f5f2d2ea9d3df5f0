"""`adversarial_loss` in the training loops that users write."""

import copy

import pytest
import torch
from torch import distributed, multiprocessing, nn
from torch.nn import functional

from tests import assets
from thundernna_ext import adversarial_loss, attack
from thundernna_ext.methods import METHODS

DEFAULT_ATTACK = {"eps": 0.02, "random_start": True, "step_size": 0.025, "seed": 0}


def create_problem(device="cpu"):
    """A CNN with batch norm, and whole-level images labeled with its predictions."""
    model = assets.create_small_cnn().to(device)
    levels = torch.randint(-8, 264, (8, 3, 16, 16), generator=torch.Generator().manual_seed(1))
    images = (levels.clamp(0, 255) / 255).to(device)
    return model, images, model(images).argmax(1)


def compute_madry_loss(model, images, labels, **options):
    return functional.cross_entropy(model(attack(model, images, labels, **options)), labels)


def compute_divergence(clean_logits, logits):
    return functional.kl_div(logits.log_softmax(1), clean_logits.softmax(1), reduction="batchmean")


def assert_same_state(model, reference):
    tolerance = {"rtol": 1e-4, "atol": 1e-5}  # Channels-last changes the order of summation.
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerance)
    gradients = ([p.grad for p in each.parameters()] for each in (model, reference))
    torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.parametrize("engine", ["auto", "fused"])
def test_each_step_is_an_attack_on_the_current_weights_then_one_pass(device, engine):
    model, images, labels = create_problem(device)
    reference, options = copy.deepcopy(model.train()), {"engine": engine, "precision": "full"}
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference)]
    for step in range(6):  # Gradients accumulate over two steps.
        adversarial_loss(model, images, labels, eps=0.02, seed=0, **options).backward()
        compute_madry_loss(reference, images, labels, **DEFAULT_ATTACK, **options).backward()
        assert_same_state(model, reference)
        for optimizer in optimizers if step % 2 else ():
            optimizer.step(), optimizer.zero_grad()
    assert model.training and model[1].num_batches_tracked == 40 + 6


# The search on labels returns a sample unchanged unless it finds a success.
@pytest.mark.parametrize("method", [name for name in METHODS if name != "decision"])
def test_any_method_raises_the_loss_and_leaves_no_gradient(device, method):
    model, images, labels = create_problem(device)
    steps = min(METHODS[method].default_steps, 6)
    loss = adversarial_loss(model, images, labels, eps=0.02, method=method, steps=steps, seed=0)
    assert loss.shape == () and loss > functional.cross_entropy(model(images), labels)
    assert all(weight.grad is None for weight in model.parameters())


def test_other_forms_of_inputs_and_outputs(device):
    model, images, labels = create_problem(device)
    options = {"eps": 4 / 255, "seed": 0, "random_start": False, "engine": "eager"}
    expected = adversarial_loss(model, images, labels, **options)
    stored, one_hot = (images * 255).round().byte().cpu(), functional.one_hot(labels, 10)

    class ProbabilityModel(nn.Sequential):
        def forward(self, x, shift):
            return {"logits": super().forward(x / 2 + shift[:, None, None, None]).softmax(1)}

    options |= {"mean": 0.5, "std": 0.5, "model_kwargs": {"shift": torch.full((8,), 0.5)}}
    actual = adversarial_loss(ProbabilityModel(model), stored, one_hot, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


def test_trades_equals_a_hand_written_step_on_the_same_perturbation(device):
    model, images, labels = create_problem(device)
    reference, inputs = copy.deepcopy(model.train()), []
    model.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    loss = adversarial_loss(model, images, labels, eps=0.03, recipe="trades", beta=3.0, seed=0)
    loss.backward()
    assert 0.029 < (inputs[-1].double() - images).abs().max() <= 0.03
    clean_logits = reference(images)
    expected = functional.cross_entropy(clean_logits, labels)
    expected = expected + 3 * compute_divergence(clean_logits, reference(inputs[-1]))
    expected.backward()
    torch.testing.assert_close(loss, expected)
    assert_same_state(model, reference)


def test_trades_attack_maximizes_the_divergence_like_a_hand_written_one():
    model = assets.create_small_cnn()
    images = torch.rand(64, 3, 16, 16, generator=torch.Generator().manual_seed(1))
    clean_logits = model(images).detach()
    labels = clean_logits.argmax(1)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    x = images + 0.001 * noise
    for _ in range(10):
        (grad,) = torch.autograd.grad(
            compute_divergence(clean_logits, model(x.requires_grad_())), x
        )
        x = (x.detach() + 0.0075 * grad.sign()).clamp(images - 0.03, images + 0.03).clamp(0, 1)
    options = {"eps": 0.03, "recipe": "trades", "return_outputs": True, "seed": 0, "batch_size": 24}
    _, logits = adversarial_loss(model, images, labels, **options)
    assert compute_divergence(clean_logits, logits) > 0.95 * compute_divergence(
        clean_logits, model(x)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": None}, "labels"),
        ({"recipe": "mart"}, "trades"),
        ({"recipe": "trades", "beta": -1}, "beta"),
        ({"recipe": "trades", "loss": "margin"}, "takes no loss"),
        ({"recipe": "trades", "random_start": False}, "random_start=True"),
        ({"recipe": "trades", "method": "apgd_targeted"}, "pgd"),
        ({"recipe": "trades", "task": "multilabel"}, "classification"),
        ({"task": "embedding"}, "pass criterion="),
    ],
)
def test_invalid_arguments_name_the_cause(options, message):
    model, images, labels = create_problem()
    with pytest.raises(ValueError, match=message):
        adversarial_loss(model, images, **{"labels": labels, "eps": 0.1, **options})


@pytest.mark.parametrize("recipe", ["madry", "trades"])
def test_a_criterion_replaces_the_cross_entropy(recipe):
    model, images, labels = nn.Linear(6, 3), torch.rand(8, 6), torch.arange(8) % 3
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0]), label_smoothing=0.1)
    options = {"eps": 0.1, "recipe": recipe, "seed": 0}
    plain, logits = adversarial_loss(model, images, labels, return_outputs=True, **options)
    logits = model(images) if recipe == "trades" else logits
    expected = plain - nn.CrossEntropyLoss()(logits, labels) + criterion(logits, labels)
    actual = adversarial_loss(model, images, labels, criterion=criterion, **options)
    torch.testing.assert_close(actual, expected)


def test_a_criterion_gets_the_original_masks_and_logits_of_their_size():
    model, images = nn.Conv2d(1, 3, 2, stride=2), torch.rand(2, 1, 4, 4)
    masks = torch.tensor([0, 1, 2, 9]).expand(2, 4, 4)
    options = {"eps": 0, "task": "segmentation", "ignore_index": 9}
    criterion = nn.CrossEntropyLoss(ignore_index=9)
    torch.testing.assert_close(
        adversarial_loss(model, images, masks, criterion=criterion, **options),
        adversarial_loss(model, images, masks, **options),
    )


def test_a_list_of_models_is_refused():
    model, images, labels = create_problem()
    with pytest.raises(TypeError, match="one model"):
        adversarial_loss([model, model], images, labels, eps=0.1)


@pytest.mark.parametrize(
    ("compiled", "recipe"), [("nothing", "madry"), ("model", "madry"), ("step", "trades")]
)
def test_learns_under_autocast_a_scaler_and_compile(device, compiled, recipe):
    model, images, labels = create_problem(device)
    optimizer, scaler = torch.optim.Adam(model.train().parameters(), 0.01), torch.GradScaler(device)
    network = torch.compile(model, backend="aot_eager") if compiled == "model" else model

    def run_step(images, labels):
        with torch.autocast(device):
            return adversarial_loss(
                network, images, labels, eps=0.01, steps=1, recipe=recipe, seed=0
            )

    run_step = torch.compile(run_step, backend="aot_eager") if compiled == "step" else run_step
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        losses.append(run_step(images, labels))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer), scaler.update()
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("recipe", ["madry", "trades"])
def test_transformers_trainer_trains_and_predicts(tmp_path, recipe):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    class AdversarialTrainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            options = {"eps": 0.02, "steps": 2, "recipe": recipe, "return_outputs": return_outputs}
            return adversarial_loss(model, inputs["pixel_values"], inputs["labels"], **options)

    torch.manual_seed(0)
    sizes = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    labels = [0, 1] * 8
    dataset = [{"pixel_values": torch.rand(3, 8, 8) / 2 + y / 2, "labels": y} for y in labels]
    for sample in dataset:
        sample["pixel_values"][0] = 0.5
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=25, learning_rate=0.01, save_strategy="no", use_cpu=True
    )
    model = transformers.ViTForImageClassification(config)
    trainer = AdversarialTrainer(model, arguments, train_dataset=dataset)
    initial_loss = trainer.evaluate(dataset)["eval_loss"]
    trainer.train()
    output = trainer.predict(dataset)
    assert output.metrics["test_loss"] < initial_loss / 2
    assert output.predictions.argmax(1).tolist() == labels


def _train_on_two_ranks(rank, store):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    images, labels = (tensor[rank::2] for tensor in create_problem()[1:])
    model, reference = (
        nn.parallel.DistributedDataParallel(assets.create_small_cnn().train()) for _ in range(2)
    )
    for _ in range(3):
        with model.no_sync(), reference.no_sync():
            adversarial_loss(model, images, labels, eps=0.02, seed=0).backward()
            compute_madry_loss(reference, images, labels, **DEFAULT_ATTACK).backward()
        # The ranks make different numbers of passes, which must not involve collectives.
        options = {"eps": 0.02, "steps": 2 + 3 * rank, "early_stop": True}
        adversarial_loss(model, images, labels, **options).backward()
        compute_madry_loss(reference, images, labels, **options).backward()
        assert_same_state(model, reference)
    for _ in range(2):  # TRADES makes two forward passes before its backward pass.
        adversarial_loss(model, images, labels, eps=0.02, recipe="trades", steps=2).backward()
    gradients = [None, None]
    distributed.all_gather_object(gradients, model.module[0].weight.grad)
    assert torch.equal(*gradients) and model.module[1].num_batches_tracked == 40 + 10
    distributed.destroy_process_group()


def test_two_processes_with_batch_norm(tmp_path):
    multiprocessing.spawn(_train_on_two_ranks, (tmp_path / "store",), nprocs=2)
