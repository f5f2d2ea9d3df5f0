"""The white-box methods. Each returns its result as pixels."""

import math
from collections.abc import Callable
from itertools import accumulate, count, pairwise, takewhile

import torch
from torch import Tensor

from .search import Search
from .tensors import select_rows


def run_thundernna(search: Search) -> Tensor:
    x, criterion = search.create_start(), search.criterion
    for step in range(search.steps):
        log_odds, _, grad = search.visit(x)
        # grad(cross-entropy) = sigmoid(log_odds) * grad(log_odds), and the step is its reciprocal.
        scale = log_odds.sigmoid() if criterion.loss == "ce" and not criterion.is_targeted else 0.0
        x = search.apply_step(x, grad, search.get_step_size(1) * (1 - step / search.steps), scale)
    return search.finish(x)


def run_fgsm(search: Search) -> Tensor:
    return _run_sign_steps(search, 1 / search.steps, lambda progress: 1.0)


def run_pgd(search: Search) -> Tensor:
    return _run_sign_steps(search, 2.5 / search.steps, lambda progress: 1.0)


def run_cosine_pgd(search: Search) -> Tensor:
    return _run_sign_steps(search, 1, lambda progress: (1 + math.cos(math.pi * progress)) / 2)


def _run_sign_steps(search: Search, eps_multiple: float, decay: Callable[[float], float]) -> Tensor:
    x, step_size = search.create_start(), search.get_step_size(eps_multiple)
    for step in range(search.steps):
        x = search.apply_step(x, search.visit(x).grad, step_size * decay(step / search.steps))
    return search.finish(x)


def run_second_order(search: Search) -> Tensor:
    x, step_size = search.create_start(), search.get_step_size(1)
    for step in range(search.steps):
        loss = search.visit(x, with_gradient=False).loss
        if step == 0:
            x_accepted, accepted_loss = x, loss
        else:
            is_accepted = loss > accepted_loss
            x_accepted = select_rows(is_accepted, x, x_accepted)
            accepted_loss = loss.where(is_accepted, accepted_loss)
            step_size = step_size.where(is_accepted, step_size / 2)
        grad, multiply_by_hessian = search.compute_curvature(x_accepted)
        first_order_move = search.apply_step(x_accepted, grad, step_size) - x_accepted
        x = search.apply_step(x_accepted, grad + multiply_by_hessian(first_order_move), step_size)
    return search.finish(x)


def run_apgd(search: Search) -> Tensor:
    steps, step_size = search.steps, search.get_step_size(2)
    x = search.create_surface_start(search.batch.eps)
    first, decrement, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    lengths = (max(first - index * decrement, shortest) for index in count())
    checkpoints = takewhile(lambda step: step < steps, accumulate(lengths, initial=0))
    previous_checkpoints = {end: start for start, end in pairwise(checkpoints)}

    loss, _, grad = search.visit(x)
    x_peak, grad_peak, peak_loss, checkpoint_loss = x, grad, loss, loss
    losses, was_halved = [loss], torch.ones_like(loss, dtype=torch.bool)
    x_previous, x = x, search.apply_step(x, grad, step_size)
    for step in range(1, steps):
        loss, _, grad = search.visit(x)
        losses.append(loss)
        is_peak = loss > peak_loss
        x_peak, grad_peak = select_rows(is_peak, x, x_peak), select_rows(is_peak, grad, grad_peak)
        peak_loss = loss.where(is_peak, peak_loss)
        if step in previous_checkpoints:
            has_increased = torch.stack(losses[previous_checkpoints[step] :]).diff(dim=0) > 0
            has_stalled = ~was_halved & (peak_loss <= checkpoint_loss)
            was_halved = (has_increased.sum(0) <= 0.75 * len(has_increased)) | has_stalled
            step_size, checkpoint_loss = step_size.where(~was_halved, step_size / 2), peak_loss
            x, grad = select_rows(was_halved, x_peak, x), select_rows(was_halved, grad_peak, grad)
        move = search.apply_step(x, grad, step_size) - x
        blended = move * 0.75 + (x + (x - x_previous) * 0.25)
        x_previous, x = x, search.apply_step(blended, torch.zeros_like(x), 0.0)
    return search.finish(x)
