"""Plain baselines for L0 and patches, for which no library has a batched PyTorch version."""

import torch
from torch.nn import functional as F

# Sparse-RS (Croce et al., 2022): after each fraction of the queries, the divisor of the share of
# pixels that one query replaces.
SHARE_DIVISORS = {0: 1, 0.005: 2, 0.02: 4, 0.05: 5, 0.1: 6, 0.2: 8, 0.4: 10, 0.6: 12, 0.8: 15}


def compute_margins(logits, labels):
    label_logits = logits.gather(1, labels[:, None])[:, 0]
    return logits.scatter(1, labels[:, None], -torch.inf).amax(1) - label_logits


@torch.no_grad()
def run_sparse_rs(model, images, labels, pixel_count, query_count, share=0.3):
    """Each sample has a permutation of its pixels, of which the first `pixel_count` are colored."""
    count, channel_count = images.shape[:2]
    pixels, device = images.flatten(2), images.device
    order = torch.rand(count, pixels.shape[2], device=device).argsort(1)
    colors = torch.randint(2, (count, channel_count, pixel_count), device=device).to(images)
    best, margins = images.clone(), torch.full((count,), -torch.inf, device=device)
    for query in range(query_count):
        if not len(rows := (margins <= 0).nonzero()[:, 0]):
            break
        new_order, new_colors = order[rows], colors[rows]
        divisor = max(v for start, v in SHARE_DIVISORS.items() if query >= start * query_count)
        swap_count = max(int(share / divisor * pixel_count), 1)
        old = torch.rand(len(rows), pixel_count, device=device).topk(swap_count).indices
        new = torch.rand(len(rows), order.shape[1] - pixel_count, device=device)
        new = new.topk(swap_count).indices + pixel_count
        restored, added = new_order.gather(1, old), new_order.gather(1, new)
        new_order.scatter_(1, old, added).scatter_(1, new, restored)
        old = old[:, None].expand(-1, channel_count, -1)
        new_colors.scatter_(2, old, torch.randint_like(old, 2).to(images))
        indices = new_order[:, None, :pixel_count].expand(-1, channel_count, -1)
        x = pixels[rows].scatter(2, indices, new_colors).view(-1, *images.shape[1:])
        new_margins = compute_margins(model(x), labels[rows])
        is_better = new_margins > margins[rows]
        for kept, value in (
            (order, new_order),
            (colors, new_colors),
            (best, x),
            (margins, new_margins),
        ):
            kept[rows[is_better]] = value[is_better]
    return best


def run_patch_everywhere(model, images, labels, side, steps=20):
    """Sign steps on cross-entropy at every position, until one succeeds. Returns the results and
    the number of gradients."""
    height, width = images.shape[2:]
    windows = images.new_zeros(height - side + 1, width - side + 1, 1, height, width)
    for top in range(windows.shape[0]):
        for left in range(windows.shape[1]):
            windows[top, left, :, top : top + side, left : left + side] = 1
    windows, results, gradient_count = windows.flatten(0, 1), images.clone(), 0
    for result, image, label in zip(results, images, labels, strict=True):
        x, repeated = image.expand(len(windows), -1, -1, -1).clone(), label.repeat(len(windows))
        for step in range(steps + 1):
            logits = model(x.requires_grad_())
            margins = compute_margins(logits, repeated)
            if margins.max() > 0 or step == steps:
                result.copy_(x.detach()[margins.argmax()])
                break
            (grad,) = torch.autograd.grad(F.cross_entropy(logits, repeated, reduction="sum"), x)
            x = (x.detach() + windows * grad.sign() * (1 - step / steps)).clamp(0, 1)
            gradient_count += len(x)
    return results, gradient_count
