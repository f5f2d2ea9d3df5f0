"""The peers, each set up as its documentation shows, with the same inputs as ours."""

import copy
import importlib
import importlib.util
import sys
import types

import torch
from torch import nn
from torch.nn import functional as F

from bench.records import has_fast_bfloat16


def is_installed(name):
    return importlib.util.find_spec(name) is not None


class PeerModel(nn.Module):
    """Takes images in 0..1 and returns logits, as every peer requires."""

    def __init__(self, model, mean=None, std=None, output=None, vote_count=1):
        super().__init__()
        self.model, self.output, self.vote_count = model, output, vote_count
        device = next(model.parameters()).device
        for name, values in [("mean", mean), ("std", std)]:
            self.register_buffer(
                name, values and torch.tensor(values, device=device).view(-1, 1, 1)
            )
        self.eval()

    def forward(self, x):
        output = self.model(x if self.mean is None else (x - self.mean) / self.std)
        return self.output(output) if self.output else getattr(output, "logits", output)

    @torch.no_grad()
    def compute_logits(self, images):
        """With `vote_count` above 1, return each class's votes over that many passes."""
        if self.vote_count > 1:
            passes = (self(images) for _ in range(self.vote_count))
            return sum(F.one_hot(logits.argmax(1), logits.shape[1]) for logits in passes)
        chunk_size = max(1, (2**25 if images.is_cuda else 2**19) // images[0].numel())
        return torch.cat([self(chunk) for chunk in images.split(chunk_size)])


def use_expert_precision(device):
    """Return a context with bfloat16 autocast, on a device where that is faster."""
    return torch.autocast(device, torch.bfloat16, enabled=has_fast_bfloat16(device))


class ExpertModel(nn.Module):
    """A copy of `model` as an expert would run it: channels-last, and under autocast."""

    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model).to(memory_format=torch.channels_last)
        self.eval()

    def forward(self, x):
        with use_expert_precision(x.device.type):
            return self.model(x.contiguous(memory_format=torch.channels_last)).float()


class PassCounter(nn.Module):
    """Counts the samples in every forward and backward pass of `model`."""

    def __init__(self, model):
        super().__init__()
        self.model, self.forward_count, self.backward_count = model, 0, 0
        self.eval()

    def count_backward(self, grad_output):
        self.backward_count += len(grad_output)

    def forward(self, x):
        logits = self.model(x)
        self.forward_count += len(x)
        if logits.requires_grad:
            logits.register_hook(self.count_backward)
        return logits


def create_torchattacks(model, eps, steps, step_size=None, norm="linf", targeted=False):
    """Return FGSM for one step without `step_size`, and otherwise PGD from a random start."""
    import torchattacks

    if steps == 1 and step_size is None:
        return torchattacks.FGSM(model, eps)
    attack_type = torchattacks.PGD if norm == "linf" else torchattacks.PGDL2
    attack = attack_type(model, eps, step_size or 2.5 * eps / steps, steps, random_start=True)
    if targeted:
        attack.set_mode_targeted_by_label(quiet=True)
    return attack


def create_foolbox(model, eps, steps, step_size=None, norm="linf", targeted=False):
    """Uses `run`, which omits the forward pass that scores the result."""
    import foolbox

    wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=next(model.parameters()).device)
    attack_type = foolbox.attacks.LinfPGD if norm == "linf" else foolbox.attacks.L2PGD
    attack = attack_type(abs_stepsize=step_size or 2.5 * eps / steps, steps=steps)
    attack = foolbox.attacks.FGSM() if steps == 1 else attack
    criterion = foolbox.TargetedMisclassification if targeted else foolbox.Misclassification
    return lambda images, labels: attack.run(wrapped, images, criterion(labels), epsilon=eps)


def compute_peer_training_loss(model, images, labels, eps):
    """The default recipe of `adversarial_loss`, written with torchattacks."""
    adversarial = create_torchattacks(model, eps, 1, 1.25 * eps)(images, labels)
    return F.cross_entropy(model(adversarial), labels)


def run_autoattack(model, images, labels, eps, norm):
    """Run the standard suite. On a GPU, one batch is faster than its default of 250 samples."""
    from pyautoattack import AutoAttack

    suite = AutoAttack(model, eps=eps, norm=norm.capitalize(), device=images.device, seed=0)
    batch_size = len(images) if images.is_cuda else 250
    return suite.run_standard_evaluation(images, labels, batch_size=batch_size)[0]


def run_handwritten_pgd(compute_loss, images, eps, steps, start=None):
    """Maximise compute_loss(x) with sign steps of 2.5 * eps / steps, from a uniform start."""
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    x = images + torch.empty_like(images).uniform_(-eps, eps) if start is None else start
    x = x.clamp(low, high)
    for _ in range(steps):
        (grad,) = torch.autograd.grad(compute_loss(x.requires_grad_()), x)
        x = (x.detach() + 2.5 * eps / steps * grad.sign()).clamp(low, high)
    return x


def import_adv_lib_attacks():
    """adv-lib imports visdom for optional plots; an empty module satisfies that import."""
    if "visdom" not in sys.modules and not is_installed("visdom"):
        sys.modules["visdom"] = types.ModuleType("visdom")
    return importlib.import_module("adv_lib.attacks")


PGD_PEERS = {"torchattacks": create_torchattacks, "foolbox": create_foolbox}
