"""Why one step fails at large budgets: the tables of docs/paper.md that `compare` does not make.

THUNDERNNA_DATA=... python -m bench.paper
"""

import torch
from torch.nn.functional import cross_entropy

from tests import assets
from thundernna_ext import Attack

DISTANCES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)
PAPER_BUDGETS = DISTANCES[-5:]


def print_row(name, values, format_spec):
    print(
        f"| {name} | " + " | ".join(format(float(v), format_spec) for v in values) + " |",
        flush=True,
    )


def load_correct_photos(model, device):
    """Return the correctly classified photos, normalized."""
    images, labels, _ = assets.load_photos()
    mean, std = (torch.tensor(values)[:, None, None] for values in (assets.MEAN, assets.STD))
    images, labels = ((images - mean) / std).to(device), labels.to(device)
    is_correct = Attack(model).logits(images).argmax(1) == labels
    return images[is_correct], labels[is_correct]


def print_losses_along_step(model, images, labels):
    losses, fooled, slopes = [], [], []
    for x, y in zip(images.split(8), labels.split(8), strict=True):
        x = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(cross_entropy(model(x), y, reduction="sum"), x)
        with torch.no_grad():
            logits = [model(x + distance * grad.sign()) for distance in (0, *DISTANCES)]
        losses.append(torch.stack([cross_entropy(z, y, reduction="none") for z in logits], 1))
        fooled.append(torch.stack([z.argmax(1) != y for z in logits], 1))
        slopes.append(grad.flatten(1).abs().sum(1))
    losses, fooled, slopes = map(torch.cat, (losses, fooled, slopes))
    distances = torch.tensor([0, *DISTANCES])
    print_row("Distance", distances, "g")
    print_row("Mean loss", losses.mean(0), ".1f")
    print_row(
        "Mean loss if it were linear",
        losses[:, 0].mean().cpu() + slopes.mean().cpu() * distances,
        ".1f",
    )
    print_row("Fooled here, %", 100 * fooled.float().mean(0), ".1f")
    print_row("Fooled here or earlier, %", 100 * (fooled.cumsum(1) > 0).float().mean(0), ".1f")
    peaks_early = losses[:, -1] < losses.amax(1)
    print(f"\nThe loss peaks before the end on {int(peaks_early.sum())} of {len(images)} photos.\n")


def print_multi_step_success(model, images, labels):
    attack = Attack(model, steps=10, early_stop=True, bounds=None)
    results = [attack.run(images, labels, eps=eps) for eps in PAPER_BUDGETS]
    print_row("Budget", PAPER_BUDGETS, "g")
    print_row("Success, %", [100 * result.success.float().mean() for result in results], ".1f")
    print_row(
        "Gradients an image", [result.gradient_passes.float().mean() for result in results], ".2f"
    )


if __name__ == "__main__":
    device = assets.DEVICES[-1]
    model = (
        assets.load_resnet18().requires_grad_(False).to(device, memory_format=torch.channels_last)
    )
    photos = load_correct_photos(model, device)
    print_losses_along_step(model, *photos)
    print_multi_step_success(model, *photos)
