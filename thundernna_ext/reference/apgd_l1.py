"""APGD-L1 (Croce and Hein, 2021), one phase of the shrinking radius at a time."""

import math

import torch
from torch import Tensor

from .random import draw_gaussian
from .search import Search
from .tensors import broadcast_rows, select_rows


def run_apgd_l1(search: Search) -> Tensor:
    steps, origin, x = search.steps, search.origin, search.origin
    if search.options.random_start:
        x = origin + draw_gaussian(search.random_keys, search.batch.mask, origin.dtype)
    if steps >= 10:
        point_count = math.ceil(3 * steps / 10)
        for multiple in (3, 2):
            x = _run_phase(search, x, multiple, point_count)
        steps -= 2 * point_count
    search.record(origin, *torch.full((2, len(x)), -torch.inf).to(search.batch.eps))
    _run_phase(search, x, 1, steps + 1)
    return search.x_best


def _run_phase(search: Search, x: Tensor, multiple: int, point_count: int) -> Tensor:
    """Scores `point_count` points within `multiple` times the budget, and returns the one with the
    highest loss. Only those within the budget can be results."""
    radius, max_step_size = search.batch.eps * multiple, search.get_step_size(1) * multiple
    x = search.project(x, radius)
    for index in range(point_count):
        loss, margin, grad = search.evaluate_within(x, radius)
        if multiple == 1:
            search.record(x, loss, margin)
        if index == 0:
            x_peak, grad_peak, peak_loss = x, grad, loss
        is_peak = loss > peak_loss
        x_peak, grad_peak = select_rows(is_peak, x, x_peak), select_rows(is_peak, grad, grad_peak)
        peak_loss = loss.where(is_peak, peak_loss)

        nonzero_count = (x_peak != search.origin).flatten(1).sum(1).double()
        if index == 0:
            step_size, checkpoint_count = max_step_size, nonzero_count
        elif index % max(point_count // 25, 1) == 0:
            is_sparser = nonzero_count < 0.95 * checkpoint_count
            decayed = (step_size / 1.5).maximum(max_step_size / 10)
            step_size, checkpoint_count = max_step_size.where(is_sparser, decayed), nonzero_count
            x, grad = select_rows(is_sparser, x_peak, x), select_rows(is_sparser, grad_peak, grad)
        top_k = (checkpoint_count / 1.5).where(checkpoint_count > 0, 0.2 * x[0].numel()).ceil()
        x = search.project(x + _compute_top_k_move(grad, top_k, step_size), radius)
    return x_peak


def _compute_top_k_move(grad: Tensor, top_k: Tensor, step_size: Tensor) -> Tensor:
    rank = grad.abs().flatten(1).argsort(dim=1, descending=True).argsort(1).view_as(grad)
    size = broadcast_rows((step_size / top_k).to(grad.dtype), grad)
    return grad.sign() * size * (rank < broadcast_rows(top_k, grad))
