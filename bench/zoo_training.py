"""The zoo's MNIST models: each an architecture and a seeded recipe of about a minute on one core.

The recipes use no code of the package, so that a change to it cannot change the weights.
"""

import dataclasses
import inspect
import io
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from bench import zoo_layers
from bench.zoo_cache import CACHE_DIRECTORY, compute_digest, write_atomically
from tests import assets

BATCH_SIZE = 100


@dataclasses.dataclass(frozen=True)
class Recipe:
    create: Callable  # Returns the untrained model.
    train: Callable  # Takes the model, the images and the labels, and updates the model.


def create_cnn(create_activation=nn.ReLU, in_channels=1, width=16, digit_count=1):
    """Return the two-layer MNIST CNN, for `digit_count` digits side by side."""
    return nn.Sequential(
        *(nn.Conv2d(in_channels, width, 4, 2, 1), create_activation()),
        *(nn.Conv2d(width, 2 * width, 4, 2, 1), create_activation(), nn.Flatten()),
        *(nn.Linear(2 * width * 49 * digit_count, 100), create_activation()),
        nn.Linear(100, 10**digit_count),
    )


def join_digit_pairs(images, labels):
    """Return half as many images of 28x56, each labeled with its two-digit number."""
    return torch.cat([images[0::2], images[1::2]], dim=3), 10 * labels[0::2] + labels[1::2]


def take_sign_step(model, images, labels, step_size):
    x = images.clone().requires_grad_()
    (grad,) = torch.autograd.grad(F.cross_entropy(model(x), labels), x)
    return (images + step_size * grad.sign()).clamp(0, 1)


def minimize_loss(model, images, labels, compute_loss=None, epoch_count=2, learning_rate=3e-3):
    """Minimize compute_loss(x, y, progress), where `progress` rises from 0 to 1 over the run."""
    compute_loss = compute_loss or (lambda x, y, _: F.cross_entropy(model(x), y))
    orders = torch.cat([torch.randperm(len(images)) for _ in range(epoch_count)])
    batches = orders.split(BATCH_SIZE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, len(batches))
    for step, indices in enumerate(batches, start=1):
        optimizer.zero_grad()
        compute_loss(images[indices], labels[indices], step / len(batches)).backward()
        optimizer.step()
        schedule.step()


def train_with_logit_squeezing(model, images, labels):
    """Label smoothing, a penalty on the logits and Gaussian noise (Shafahi et al., 2019)."""

    def compute_loss(x, y, _):
        logits = model(x + 0.3 * torch.randn_like(x))
        return F.cross_entropy(logits, y, label_smoothing=0.5) + 0.5 * logits.square().mean()

    minimize_loss(model, images, labels, compute_loss, epoch_count=3)


def train_with_fgsm(model, images, labels):
    """FGSM at 0.3 without a random start, which overfits catastrophically (Wong et al., 2020)."""

    def compute_loss(x, y, _):
        adversarial = take_sign_step(model, x, y, 0.3)
        return F.cross_entropy(model(torch.cat([x, adversarial])), y.repeat(2))

    minimize_loss(model, images, labels, compute_loss, epoch_count=3)


def train_with_random_start(model, images, labels):
    """FGSM at 0.1 from a uniform start, which does not overfit at this budget."""

    def compute_loss(x, y, _):
        start = (x + torch.empty_like(x).uniform_(-0.1, 0.1)).clamp(0, 1)
        adversarial = take_sign_step(model, start, y, 0.125).clamp(x - 0.1, x + 0.1)
        return F.cross_entropy(model(adversarial), y)

    minimize_loss(model, images, labels, compute_loss, epoch_count=3)


def train_and_steepen(model, images, labels):
    """Train with a slope that rises to 4, and then set it to 1000."""

    def set_slope(slope):
        for module in model.modules():
            if isinstance(module, zoo_layers.SteepTanh):
                module.slope.fill_(slope)

    def compute_loss(x, y, progress):
        set_slope(1 + 3 * progress)
        return F.cross_entropy(model(x), y)

    minimize_loss(model, images, labels, compute_loss)
    set_slope(1000)


def train_members(model, images, labels):
    for member in model.members:
        minimize_loss(member, images, labels, epoch_count=1, learning_rate=1e-2)


def train_on_digit_pairs(model, images, labels):
    minimize_loss(model, *join_digit_pairs(images, labels), epoch_count=4)


def train_by_distillation(model, images, labels, temperature=100):
    """Defensive distillation (Papernot et al., 2016): the softmax saturates at temperature 1."""

    def train_at_temperature(network, targets):
        def compute_loss(x, y, _):
            return F.cross_entropy(network(x) / temperature, y)

        minimize_loss(network, images, targets, compute_loss, learning_rate=1e-2)

    teacher = create_cnn()
    train_at_temperature(teacher, labels)
    with torch.no_grad():
        logits = torch.cat([teacher(batch) for batch in images.split(BATCH_SIZE)])
    train_at_temperature(model, (logits / temperature).softmax(1))


def train_with_uniform_noise(model, images, labels):
    def compute_loss(x, y, _):
        return F.cross_entropy(model(x + torch.empty_like(x).uniform_(-0.2, 0.2)), y)

    minimize_loss(model, images, labels, compute_loss)


RECIPES = {
    "k_winners": Recipe(lambda: create_cnn(lambda: zoo_layers.KWinnersTakeAll(0.1)), minimize_loss),
    "logit_squeezing": Recipe(create_cnn, train_with_logit_squeezing),
    "catastrophic_overfitting": Recipe(create_cnn, train_with_fgsm),
    "steep_activations": Recipe(lambda: create_cnn(zoo_layers.SteepTanh), train_and_steepen),
    "majority_vote": Recipe(
        lambda: zoo_layers.MajorityVote([create_cnn(width=4) for _ in range(5)]), train_members
    ),
    "hundred_classes": Recipe(lambda: create_cnn(digit_count=2), train_on_digit_pairs),
    "distillation": Recipe(create_cnn, train_by_distillation),
    "thermometer": Recipe(
        lambda: nn.Sequential(zoo_layers.ThermometerEncoding(4), *create_cnn(in_channels=4)),
        train_with_uniform_noise,
    ),
    "high_frequency": Recipe(
        lambda: nn.Sequential(zoo_layers.HighFrequencyTerm(0.01, 2000), *create_cnn()),
        minimize_loss,
    ),
    "perceptron": Recipe(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 10)),
        train_with_random_start,
    ),
}


def load_trained_model(name):
    """Return the model of RECIPES[name] on the CPU, and train it unless its weights are cached.

    The cache key covers the architecture and the training code.
    """
    recipe = RECIPES[name]
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.manual_seed(0)
        model = recipe.create()
        digest = compute_digest(model, *map(inspect.getsource, (recipe.train, minimize_loss)))
        path = CACHE_DIRECTORY / f"{name}-{digest}.pt"
        if not path.exists():
            recipe.train(model, *assets.load_mnist(None, "train"))
            torch.save(model.state_dict(), buffer := io.BytesIO())
            write_atomically(path, buffer.getvalue())
    model.load_state_dict(torch.load(path))
    model.zero_grad()
    return model.eval()
