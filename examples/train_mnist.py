"""Trains a CNN that withstands eps = 0.3 on MNIST. Run it with python, or with torchrun."""

import argparse
import os

import numpy as np
import torch
from torch import distributed, nn

from thundernna_ext import Attack, adversarial_loss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", help="an .npz file with x_train and y_train, such as Keras's mnist.npz")
parser.add_argument("--out", default="mnist_robust.pt")
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--steps", type=int, default=5, help="attack steps; 1 is the one-step recipe")
args = parser.parse_args()
EPS, BATCH_SIZE, VALIDATION_SIZE = 0.3, 100, 1000

rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
with np.load(args.data) as mnist:
    images = torch.tensor(mnist["x_train"], device=device).view(-1, 1, 28, 28) / 255
    labels = torch.tensor(mnist["y_train"], device=device).long()
validation_set, batch_count = (
    (images[-VALIDATION_SIZE:], labels[-VALIDATION_SIZE:]),
    (len(images) - VALIDATION_SIZE) // BATCH_SIZE,
)

torch.manual_seed(rank)
model: nn.Module = nn.Sequential(
    *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10)),
).to(device)
wrapped_model = model
if world_size > 1:
    distributed.init_process_group()
    wrapped_model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, args.epochs * batch_count)

best_accuracy = -1.0
for epoch in range(args.epochs):
    order = torch.randperm(batch_count * BATCH_SIZE, generator=torch.Generator().manual_seed(epoch))
    for batch_index, batch in enumerate(order.view(batch_count, BATCH_SIZE)[:, rank::world_size]):
        # The budget ramps up over the first 15% of the epochs.
        eps = EPS * min((epoch + (batch_index + 1) / batch_count) / (0.15 * args.epochs), 1)
        options = {"eps": eps, "steps": args.steps, "random_start": True}
        optimizer.zero_grad()
        adversarial_loss(wrapped_model, images[batch], labels[batch], **options).backward()
        optimizer.step()
        scheduler.step()
    if rank == 0:
        one_step_accuracy, accuracy = (
            1
            - Attack(model, eps=EPS, seed=0, **method)
            .run(*validation_set)
            .success.float()
            .mean()
            .item()
            for method in ({}, {"method": "apgd", "steps": 30, "early_stop": True})
        )
        summary = f"{one_step_accuracy:.1%} after one step, {accuracy:.1%} after 30"
        print(f"epoch {epoch + 1}: {summary}", flush=True)
        if accuracy > best_accuracy:
            best_accuracy = accuracy
            torch.save(model.state_dict(), args.out)
        elif accuracy < best_accuracy / 2 < one_step_accuracy:
            print("Catastrophic overfitting: it resists only one step. Raise --steps.")
if world_size > 1:
    distributed.destroy_process_group()
