"""A linear classifier, whose robust accuracy is known exactly."""

import torch
from torch import nn

from tests.models.interfaces import evaluate_batch

EPS = 0.01


def create_linear_case(count=40, class_count=10, shape=(1, 6, 6)):
    """The model in eval mode, images in 0.1..0.9, and labels of which every fifth is wrong."""
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), class_count)).eval()
    weight = torch.randn(model[1].weight.shape, generator=generator)
    model[1].weight.data, model[1].bias.data = weight, -0.5 * weight.sum(1)
    images = 0.1 + 0.8 * torch.rand(count, *shape, generator=generator)
    images *= torch.linspace(0.6, 1, count).view(-1, *[1] * len(shape))
    labels = model(images).argmax(1)
    labels[::5] = (labels[::5] + 1) % class_count
    return model, images, labels


def count_exactly(compute_logits, images, labels, eps=EPS):
    """The correct and the robust samples of a function that is affine in each sample."""
    x = images.clone().requires_grad_()
    logits = compute_logits(x)
    margins = logits - logits.gather(1, labels[:, None])
    slopes = [torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in margins.T]
    gains = eps * torch.stack(slopes, 1).flatten(2).abs().sum(2)
    return int((margins <= 0).all(1).sum()), int((margins + gains <= 0).all(1).sum())


def count_by_evaluation(model, images, labels, **options):
    evaluation = evaluate_batch(model, images, labels, EPS, **options)
    assert evaluation.masked[EPS] == 0
    return evaluation.correct, evaluation.robust[EPS]
