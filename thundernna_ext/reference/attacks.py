"""Every method in plain eager PyTorch: the caller's model, autograd, and a Python loop.

With `precision="full", engine="eager"` the fast path returns the same bits under L-infinity.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.codec import InputCodec, validate_images
from ..core.objectives import OBJECTIVES
from ..core.options import AttackOptions
from ..models import ModelAdapter
from ..ops.validation import validate_amount
from ..runtime.inputs import BatchArguments, validate_inputs
from ..runtime.probing import probe_spec
from ..runtime.strategies import get_strategy
from . import gradient_methods
from .apgd_l1 import run_apgd_l1
from .decision import run_decision
from .fab import run_fab
from .losses import Criterion, exclude_class
from .random import create_keys
from .search import Batch, Search
from .square import run_square
from .storage import StorageFormat
from .tensors import select_rows
from .transfer import run_transfer

# Each method's function, default steps, and default for `random_start`.
METHODS: dict[str, tuple[Callable[[Search], Tensor], int, bool]] = {
    "thundernna": (gradient_methods.run_thundernna, 1, False),
    "fgsm": (gradient_methods.run_fgsm, 1, False),
    "pgd": (gradient_methods.run_pgd, 10, True),
    "cosine_pgd": (gradient_methods.run_cosine_pgd, 10, False),
    "second_order": (gradient_methods.run_second_order, 3, False),
    "apgd": (gradient_methods.run_apgd, 100, True),
    "apgd_targeted": (gradient_methods.run_apgd, 100, True),
    "fab": (run_fab, 100, False),
    "square": (run_square, 5000, True),
    "decision": (run_decision, 2500, False),
    "transfer": (run_transfer, 100, False),
}
_TARGET_COUNT = 9


def attack(model: Any, images: Tensor, labels: Any = None, *, eps: Any, **options: Any) -> Tensor:
    """The contract of `thundernna_ext.attack` for a deterministic classifier with scalar bounds.
    `engine` and `precision` have no effect."""
    parsed = _parse_options({"eps": eps, **options})
    validate_images(images, parsed)
    adapter, storage = ModelAdapter(model, images, parsed.output), StorageFormat(images, parsed)
    seed = parsed.seed
    is_random = parsed.random_start or parsed.method in ("square", "decision", "transfer")
    if seed is None and is_random:
        seed = int(torch.randint(2**62, ()))
    with adapter.open_scope():
        batch = _create_batch(adapter, storage, images, labels)
        result, size = batch.images.clone(), parsed.batch_size or max(len(images), 1)
        for start in range(0, len(images) if batch.eps.any() else 0, size):
            part = batch.select(slice(start, start + size))
            part = Batch._make(v if v is None else v.to(adapter.device).contiguous() for v in part)
            adversarial = _run_rounds(adapter, storage, part, seed or 0)
            result[start : start + size] = select_rows(part.eps == 0, part.images, adversarial)
        return result


def _parse_options(arguments: dict[str, Any]) -> AttackOptions:
    validated, options = AttackOptions.parse(arguments), AttackOptions.parse(arguments)
    strategy = get_strategy(validated)
    strategy.validate_call(strategy.resolve_options(validated), options.targets is not None)
    is_implemented = {
        "method": options.method in METHODS,
        "norm": options.norm in ("linf", "l2")
        or (options.norm == "l1" and options.method not in ("square", "transfer")),
        "task": options.task == "classification",
        "bounds": isinstance(options.bounds[0], float),
        "eps_scale": options.eps_scale is None,
        "is_adversarial": options.is_adversarial is None,
        "model_kwargs": not options.model_kwargs,
    }
    for name in is_implemented:
        if not is_implemented[name]:
            raise ValueError(
                f"reference.attack does not implement {name}={arguments[name]!r:.60}: use "
                'thundernna_ext.attack with engine="eager", precision="full"'
            )
    _, default_steps, default_random_start = METHODS[options.method]
    options.steps = options.steps or default_steps
    if options.random_start is None:
        options.random_start = default_random_start or options.restarts > 1
    return options


def _create_batch(
    model: ModelAdapter, storage: StorageFormat, images: Tensor, labels: Any
) -> Batch:
    options = storage.options
    objective = OBJECTIVES["classification"](options.loss, options.targets is not None)
    codec = InputCodec(images, options, model.device)  # For validation only.
    inputs = validate_inputs(images, BatchArguments(labels), codec, objective)
    samples = inputs.samples
    classes = torch.empty(0) if samples.labels is None else samples.labels
    if len(images):
        probe_spec(model, codec, samples, 0, False)
        parts = samples.images.split(options.batch_size or len(images))
        logits = torch.cat([_compute_logits(model, storage, part) for part in parts])
        for name, values in inputs.unchecked_labels.items():
            objective.validate_labels(values, logits, name)
        classes = logits.argmax(1) if samples.labels is None else classes
        if classes.dim() != 1:
            raise ValueError("reference.attack does not implement soft labels: pass class numbers")
    eps = torch.as_tensor(validate_amount("eps", options.eps, images), dtype=torch.float64)
    eps = storage.round_budget(eps.detach().expand(len(images)))
    mask = torch.ones_like(images, dtype=torch.bool) if samples.mask is None else samples.mask
    return Batch(samples.images, classes, eps, mask, torch.arange(len(images)), samples.step_size)


@torch.no_grad()
def _compute_logits(model: ModelAdapter, storage: StorageFormat, images: Tensor) -> Tensor:
    return model(storage.to_model_input(images.to(model.device).contiguous()))


def _run_rounds(model: ModelAdapter, storage: StorageFormat, batch: Batch, seed: int) -> Tensor:
    """One search for each restart and target class, on the samples that have survived so far."""
    options = storage.options
    criterion = Criterion(options.loss, options.targets is not None)
    clean_logits = _compute_logits(model, storage, batch.images)
    targets: list[Tensor | None] = [None]
    if options.method in ("apgd_targeted", "fab"):
        count = min(_TARGET_COUNT, clean_logits.shape[1] - 1)
        finite_logits = clean_logits.nan_to_num()  # A class with logit -inf ranks before the label.
        targets = list(exclude_class(finite_logits, batch.classes).topk(count).indices.T)
    run_method, search_criterion = METHODS[options.method][0], criterion
    if options.method == "fab":
        search_criterion = Criterion("margin", is_targeted=False)
    elif options.norm == "l1" and run_method is gradient_methods.run_apgd:
        run_method = run_apgd_l1
    best, best_loss = batch.images.clone(), torch.zeros_like(batch.eps)
    has_survived = torch.ones_like(batch.classes, dtype=torch.bool)
    for restart, target_classes in enumerate(targets * options.restarts):
        if not len(rows := has_survived.nonzero()[:, 0]):
            break
        part = batch._replace(target_classes=target_classes).select(rows)
        keys = create_keys(seed, restart, part.sample_index.tolist())
        search = Search(model, options, storage, search_criterion, part, keys)
        adversarial = search.encode(run_method(search))
        logits = _compute_logits(model, storage, adversarial)
        success = criterion.is_adversarial(logits, part.classes)
        loss = criterion.compute_loss(logits, part.classes).detach().double()
        loss = loss.where(logits.amax(1).isfinite(), -torch.inf)
        is_better = success | (loss > best_loss[rows]) | (restart == 0)
        best[rows] = select_rows(is_better, adversarial, best[rows])
        best_loss[rows], has_survived[rows] = loss.where(is_better, best_loss[rows]), ~success
    if search.early_stop or len(targets) * options.restarts > 1:
        was_adversarial = criterion.is_adversarial(clean_logits, batch.classes)
        return select_rows(has_survived & was_adversarial, batch.images, best)
    return best
