"""An attack works in the caller's modes, and leaves the model and global flags as they were."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import distributed, nn

from tests import toys
from tests.models.interfaces import (
    count_successes,
    each_interface,
    each_method,
    get_brief_options,
    run_attack,
)
from tests.models.test_model_state import Holder, get_state
from tests.toys import WrappedModel
from thundernna_ext import adversarial_loss, attack


@pytest.mark.parametrize("method", ["thundernna", "apgd", "second_order", "square"])
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "autocast"])
def test_callers_modes(case, device, method, mode):
    model, images, labels = case
    options = get_brief_options(method, eps=torch.full((8,), 0.004))
    expected = attack(*case, **options)
    with torch.autocast(device) if mode == "autocast" else getattr(torch, mode)():
        created_in_mode = copy.deepcopy(model), images.clone(), labels.clone()
        assert torch.equal(attack(model, *created_in_mode[1:], **options), expected)
        assert torch.is_grad_enabled() == (mode == "autocast")
    assert torch.equal(attack(*created_in_mode, **options), expected)


@each_method
def test_callers_state_is_unchanged(case, method):
    model, images, labels = case
    options = get_brief_options(method, eps=0.02)
    expected = attack(*case, **options, engine="eager")
    model.train()[1].eval()
    model[0].weight.requires_grad_(False)
    model[4].weight.grad = torch.ones_like(model[4].weight)

    def get_callers_state():
        tensors = [*model.state_dict().values(), model[4].weight.grad, images, labels]
        tensors += [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
        flags = [(p.requires_grad, p.grad is None, p.stride()) for p in model.parameters()]
        flags += [module.training for module in model.modules()]
        flags += [torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()]
        return [tensor.tolist() for tensor in tensors], flags, torch.get_num_threads()

    before = get_callers_state()
    attack(model, images, labels, **options)
    assert torch.equal(
        attack(lambda x: model(x.mul_(1)), images, labels, **options, engine="eager"), expected
    )
    with pytest.raises(ZeroDivisionError):
        attack(WrappedModel(model, after=lambda z: 1 / 0), images, labels, **options)
    assert get_callers_state() == before


def test_unseeded_start_follows_the_global_generator(case):
    results = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(attack(*case, eps=0.01, method="pgd", steps=1))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


class CachedBias(nn.Module):
    """Caches a function of its weights in eval mode until train() is called, as LeViT does."""

    def __init__(self):
        super().__init__()
        self.bias, self.cache = nn.Parameter(torch.zeros(10)), {}

    def train(self, mode=True):
        if mode:
            self.cache = {}
        return super().train(mode)

    def forward(self, x):
        return x + (
            self.bias * 2 if self.training else self.cache.setdefault("bias", self.bias * 2)
        )


def test_overridden_train_keeps_its_cache_valid_in_training():
    model = nn.Sequential(toys.create_linear_model(20), CachedBias()).train()
    images, labels = toys.create_batch(model, (6, 20))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(5):
        optimizer.zero_grad()
        adversarial_loss(model, images, labels, eps=0.05).backward()
        optimizer.step()
    reloaded = nn.Sequential(toys.create_linear_model(20), CachedBias())
    reloaded.load_state_dict(model.state_dict())
    assert torch.equal(model.eval()(images), reloaded.eval()(images))


@each_interface
def test_unregistered_and_exported_batch_norm_statistics(call):
    inner = nn.Sequential(nn.BatchNorm1d(20), toys.create_linear_model(20))
    images, labels = toys.create_batch(toys.create_linear_model(20), (6, 20))
    exported = torch.export.export(copy.deepcopy(inner), (images,)).module()
    state = get_state(inner)
    with pytest.raises(ValueError, match="running_mean"):
        call(exported, images, labels, eps=0.01)
    assert get_state(exported) == state
    is_training = isinstance(
        call(Holder([inner], lambda c: c[0]), images, labels, eps=0.01), torch.Tensor
    )
    is_training &= call.__name__ == "call_adversarial_loss"  # Its last pass is in train mode.
    assert inner.training and inner[0].num_batches_tracked == is_training


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_wrapped_models(case, device, process_group):
    model, images, labels = case
    options = get_brief_options("pgd", eps=0.004, engine="eager")
    expected = attack(*case, **options)
    wrappers = [nn.parallel.DistributedDataParallel, torch.compile, lambda m: m.forward]
    if device == "cuda" or not torch.cuda.is_available():  # Else it would move the model.
        wrappers.append(nn.DataParallel)
    for wrap in wrappers:
        assert torch.equal(attack(wrap(model), images, labels, **options), expected)


@pytest.mark.parametrize("engine", ["auto", "fused"])
@pytest.mark.filterwarnings("ignore:engine=")
def test_compiled_module_inside_a_model(case, engine):
    model = WrappedModel(torch.compile(case[0], backend="eager"))
    assert count_successes(model, *case[1:], "thundernna", eps=0.05, engine=engine) == 8


@pytest.mark.parametrize(
    ("method", "engine"),
    [("thundernna", "auto"), ("apgd", "fused"), ("second_order", "auto"), ("square", "auto")],
)
def test_threads_share_a_model_in_train_mode(case, device, method, engine):
    model, images, labels = case

    def attack_in_stream(index):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            result = run_attack(
                model, images, labels, method, eps=0.002 * (index + 1), engine=engine
            )
            return result.adversarial.cpu()

    expected, state = [attack_in_stream(index) for index in range(6)], get_state(model)
    model.train()
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(attack_in_stream, range(6)), expected))
    assert get_state(model) == state and all(module.training for module in model.modules())
    assert torch.backends.cuda.flash_sdp_enabled()


@each_interface
@pytest.mark.parametrize("flag", ["fp32_precision", "conv", "allow_tf32"])
def test_old_and_new_precision_flags(case, call, flag):
    backends = torch.backends
    owners = backends, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
    saved = [owner.fp32_precision for owner in owners]
    try:
        if flag == "allow_tf32":
            backends.cudnn.allow_tf32 = True
        elif flag == "conv":
            backends.cudnn.conv.fp32_precision = "tf32"
        else:
            backends.fp32_precision = "ieee"
        before = [owner.fp32_precision for owner in owners]
        call(*case, eps=0.05, method="pgd", steps=3, engine="fused")
        assert [owner.fp32_precision for owner in owners] == before
    finally:
        backends.cudnn.allow_tf32 = False
        for owner, precision in zip(owners, saved, strict=True):
            owner.fp32_precision = precision
