"""`evaluate`: a loader in, an `Evaluation` out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from thundernna_ext import Attack

from .stream import Batch, pools, share
from .sweep import Sweep
from .tally import Evaluation, Tally
from .team import join


def evaluate(
    model: Callable[..., Any],
    loader: Iterable[Any],
    *,
    budgets: float | Iterable[float],
    progress: bool = True,
    distributed: bool = True,
    **options: Any,
) -> Evaluation:
    """Measure a classifier's accuracy under attack at each budget.

    By default a cascade runs, each stage on the survivors of the last: one sign step on the margin,
    APGD with cross-entropy, targeted APGD, then more starts for the near misses. A sample fooled at
    one budget counts as fooled at all larger ones. With `method`, that attack runs alone, at each
    budget independently.

    Args:
        model: The classifier, as for `attack`.
        loader: A DataLoader or any iterable of batches: `(images, labels)`, a dict of them, or
            images alone, in which case the model's predictions are the labels.
        budgets: The values of `eps`.
        progress: Show a progress bar when standard error is a terminal.
        distributed: Under torch.distributed or torchrun, split the samples between the ranks. All
            of them must make the call, and all get the totals. False evaluates here alone.
        **options: As for `attack`, except that `seed` defaults to 0. In the cascade, `steps` and
            `restarts` apply to the APGD stages.
    """
    from tqdm.auto import tqdm

    sweep, tally = Sweep(model, budgets, **options), Tally()
    with join(distributed) as team:
        batches, total = share(loader, team)
        hidden = None if progress and team.rank == 0 else True
        with tqdm(total=total, desc="evaluate", unit="sample", leave=False, disable=hidden) as bar:
            for pool in pools(batches):
                bar.update(_count(pool, sweep, tally))
        return sum(team.gather(tally), Tally()).evaluation(sweep)


def _count(pool: list[Batch], sweep: Sweep, tally: Tally) -> int:
    images = torch.cat([batch.images for batch in pool])
    logits = sweep.logits(images)
    if not tally.classes:
        sweep.check(images)
        tally.classes, tally.random = logits.shape[1], sweep.is_random(images)
    parts = logits.split([len(batch.images) for batch in pool])
    labels = torch.cat(
        [
            part.argmax(1) if batch.labels is None else Attack.labels(batch.labels, part)
            for batch, part in zip(pool, parts, strict=True)
        ]
    )
    clean = logits.argmax(1)
    outcome = sweep.run(images, labels, logits, torch.cat([batch.indices for batch in pool]))
    for sample in zip(labels.tolist(), clean.tolist(), outcome.verdicts.tolist(), strict=True):
        tally.add(*sample)
    return len(images)
