"""`fit_universal`: a loader in, a `UniversalPerturbation` out."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..core.options import validate_integer
from ..evaluation.batches import pool_batches, split_item
from ..evaluation.progress import open_progress_bar
from ..runtime.diagnosis import defer_warnings, warn_caller
from .fitting import Fitter
from .perturbation import UniversalPerturbation
from .schedule import Schedule
from .settings import FitSettings
from .stream import is_single_use, open_epoch

_SINGLE_USE_REMEDY = "pass a list, a Dataset or a DataLoader, or epochs=1"


def fit_universal(
    model: Any,
    loader: Any,
    *,
    eps: float,
    norm: str = "linf",
    targets: Any = None,
    epochs: int | None = None,
    seed: int | None = None,
    progress: bool = True,
    **options: Any,
) -> UniversalPerturbation:
    """Fit one perturbation, or one patch, that fools the model on as many samples as it can.

    Args:
        model: The model, as for `attack`. It is attacked in eval mode and left as it was.
        loader: A DataLoader, a Dataset or any iterable of batches, as for `evaluate`. Without
            labels, the model's predictions serve.
        eps: The budget in the units of `bounds`, or a patch's side in pixels.
        norm: "linf", "l2" or "patch". A patch is fitted under random position, rotation, scale and
            brightness.
        targets: The one class that every sample should reach. None asks for any error.
        epochs: Passes over `loader`, each with one gradient for each sample. The default gives at
            least 4,000 gradients, in at most 100 epochs.
        seed: Decides the order, the placements and what torch's CPU generator gives the loader
            and the model. Without it, one number is drawn from that generator.
        progress: Show a progress bar when standard error is a terminal.
        **options: Those of `attack` that describe the inputs, the model and the execution, and a
            patch's `max_rotation`, `scale_range` and `brightness_range`; see docs/universal.md.
    """
    epochs = None if epochs is None else validate_integer("epochs", epochs, 1)
    if is_single_use(loader) and epochs not in (None, 1):
        raise ValueError(
            f"epochs={epochs}, but loader is an iterator that can be read only once: "
            f"{_SINGLE_USE_REMEDY}"
        )
    deferred = dict[Any, Any]()  # Each pool would repeat the same warnings.
    with torch.inference_mode(False), defer_warnings(deferred):  # The state is updated in place.
        settings = FitSettings.parse(eps, norm, targets, {"seed": seed, **options})
        fitter = Fitter(model, settings, Schedule(epochs))
        with (
            open_progress_bar(progress, desc="fit_universal", unit="gradient") as bar,
            torch.random.fork_rng(devices=[]),
        ):
            torch.default_generator.manual_seed(fitter.global_seed)  # For the loader and the model.
            device = _run_epochs(fitter, loader, partial(_update_progress, bar, fitter.schedule))
        values, parsed = fitter.finish().to(device), settings.options
    for message, category in deferred.values():
        warn_caller(message, category)
    return UniversalPerturbation(
        values,
        settings.eps,
        norm,
        settings.target_class,
        parsed.bounds,
        (parsed.mean, parsed.std) if parsed.normalized else None,
        settings.transform_ranges,
    )


def _run_epochs(fitter: Fitter, loader: Any, on_progress: Callable[[int], object]) -> torch.device:
    """Returns the device of the images."""
    schedule, device = fitter.schedule, None
    for epoch in count():
        shard, start_count = open_epoch(loader, fitter.generator), schedule.finished_count
        if not epoch and isinstance(loader, list | tuple):
            for images, _ in map(split_item, loader):
                for each in [images] if isinstance(images, Tensor) else (e[None] for e in images):
                    fitter.validate_shape(each.shape)
        if not epoch and shard.sample_count:
            schedule.set_sample_count(shard.sample_count)
        for pool in pool_batches(shard.batches, fitter.can_pool):
            fitter.fit_pool(pool, on_progress)
            device = pool.images.device
            del pool  # Frees it before the next one is loaded.
        if device is None:
            raise ValueError("loader yielded no samples; a generator can be read only once")
        if not epoch:
            schedule.set_sample_count(schedule.finished_count)
        if epoch + 1 == schedule.epoch_count:
            break
        if schedule.finished_count == start_count:
            warn_caller(
                f"loader was exhausted after {epoch} of {schedule.epoch_count} epochs, so the fit "
                f"stopped early: {_SINGLE_USE_REMEDY}"
            )
            break
    assert device is not None
    return device


def _update_progress(bar: Any, schedule: Schedule, gradient_count: int) -> None:
    if bar is None:
        return
    if bar.total != schedule.gradient_count:  # It is unknown until the loader's length is.
        bar.total = schedule.gradient_count
        bar.refresh()
    bar.update(gradient_count)
