"""A call leaves no tensor, model or weight storage alive."""

import gc
import weakref

import pytest
import torch

from tests import assets, toys
from tests.models.heads import MULTICLASS_HEADS
from tests.models.interfaces import INTERFACES, each_interface, get_brief_options
from tests.toys import WrappedModel
from thundernna_ext import Attack, attack


@pytest.fixture
def count_new_tensors():
    """Older objects are neither counted nor searched."""
    gc.freeze()
    yield lambda: sum(type(value) is torch.Tensor for value in gc.get_objects())
    gc.enable()
    gc.unfreeze()


@pytest.mark.parametrize("engine", ["auto", "fused"])
def test_memory_stays_flat(case, device, engine, count_new_tensors):
    model, images, labels = case

    def measure_after_calls():
        for count in [*range(1, 9)] * 5:
            attack(model, images[:count], labels[:count], eps=0.01, engine=engine)
        gc.collect()
        return count_new_tensors(), torch.cuda.memory_allocated() if device == "cuda" else 0

    measure_after_calls()
    assert measure_after_calls() == measure_after_calls()


def write_through_view(x):  # The fused engine falls back here.
    with torch.no_grad():
        minimum = x.min()
    return x - 0 * minimum


WRAPPERS = {
    "plain": lambda model: model,
    "fallback": lambda model: WrappedModel(model, write_through_view),
    "probabilities": lambda model: WrappedModel(model, after=MULTICLASS_HEADS["ensemble"]),
    "rounding": lambda model: WrappedModel(model, lambda x: (x + (x * 8).long() / 8) / 2),
}


@pytest.mark.parametrize(
    ("interface", "method", "engine", "wrapper"),
    [
        ("run", "thundernna", "eager", "plain"),
        ("run", "pgd", "fused", "fallback"),
        ("run", "apgd_targeted", "fused", "probabilities"),
        ("run", "second_order", "eager", "probabilities"),
        ("run", "square", "fused", "plain"),
        ("evaluate", "apgd", "fused", "fallback"),
        ("evaluate", "cascade", "auto", "rounding"),
        ("adversarial_loss", "fgsm", "fused", "fallback"),
        ("adversarial_loss", "pgd", "eager", "probabilities"),
    ],
)
@pytest.mark.filterwarnings("ignore:engine=")
def test_no_tensor_waits_for_the_garbage_collector(
    case, count_new_tensors, interface, method, engine, wrapper
):
    model, images, labels = case
    options = get_brief_options(method, eps=0.02, engine=engine)
    INTERFACES[interface](WRAPPERS[wrapper](model), images, labels, **options)
    gc.collect()
    gc.disable()
    INTERFACES[interface](WRAPPERS[wrapper](model), images, labels, **options)
    tensor_count = count_new_tensors()
    gc.collect()
    assert count_new_tensors() == tensor_count


@pytest.mark.parametrize("engine", ["auto", "fused"])
def test_model_is_not_kept_alive(device, engine, count_new_tensors):
    model = assets.create_small_cnn().to(device)
    attack(model, *toys.create_batch(model, device=device), eps=0.01, steps=20, engine=engine)
    weight, model = weakref.ref(model[0].weight), None
    gc.collect()
    assert weight() is None


@each_interface
@pytest.mark.parametrize("engine", ["auto", "fused"])
def test_old_weight_storage_is_freed(case, call, engine):
    model, images, labels = case
    kept_attack = Attack(model, eps=0.01, steps=20, engine=engine)
    kept_attack.run(images, labels)
    call(model, images, labels, eps=0.01, method="pgd", steps=20, engine=engine)
    storages = [
        weakref.ref(tensor.untyped_storage())
        for tensor in model.state_dict().values()
        if tensor.is_floating_point()
    ]
    model.half()
    assert not any(storage() is not None for storage in storages)
