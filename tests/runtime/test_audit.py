"""The audit inside one call, and its choice of samples."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import assets
from tests.models.conftest import shorten_cascade  # noqa: F401
from tests.models.linear import EPS as LINEAR_EPS
from tests.models.linear import count_exactly, create_linear_case
from tests.runtime.cliff import EPS, create_cliff_model, create_samples
from thundernna_ext import Attack, attack
from thundernna_ext.runtime import pools
from thundernna_ext.runtime.audit import draw_survivors
from thundernna_ext.runtime.suites import Cascade, base

CASCADE = {"eps": EPS, "method": "cascade", "seed": 0}


def test_the_shortcut_alone_misses_the_cliff(monkeypatch):
    monkeypatch.setattr(Cascade, "is_audited", False)
    images, labels, _ = create_samples(12)
    assert not Attack(create_cliff_model(), **CASCADE).run(images, labels).success.any()


def test_one_success_escalates_every_survivor(device, monkeypatch):
    model, (images, labels, is_vulnerable) = create_cliff_model().to(device), create_samples(60)
    monkeypatch.setitem(pools._POOL_ELEMENT_COUNT, device, 1)
    result = Attack(model, batch_size=25, steps=10, **CASCADE).run(images, labels)
    assert torch.equal(result.success, is_vulnerable)
    assert torch.equal(model(result.adversarial.to(device)).argmax(1).cpu(), 9 * is_vulnerable)
    assert result.distance[is_vulnerable].min() > 0 and result.distance.max() <= EPS
    assert set(result.attacks) == {None, "audit apgd"}
    first = result.audit.rounds[0]
    assert result.audit.escalated and (first.sample_count, first.escalated_count) == (32, 28)
    assert first.success_count + first.escalated_success_count == 20


def test_targets_that_share_a_batch_find_the_same_points(monkeypatch):
    cliff, (images, labels, is_vulnerable) = create_cliff_model(), create_samples(40, slice(4))
    eps, sizes = EPS * (torch.arange(40) < 8), []

    def model(x, offsets):
        sizes.append(len(x))
        return cliff(x) + torch.tensor(offsets)[:, None]

    def run():
        sizes.clear()
        attack = Attack(model, steps=10, model_kwargs={"offsets": [*range(40)]}, **CASCADE)
        return attack.run(images, labels, eps=eps), len(sizes), max(sizes)

    shared, shared_call_count, max_size = run()
    monkeypatch.setattr(base, "_MAX_SHARED_ROW_COUNT", 0)
    sequential, call_count, _ = run()
    assert torch.equal(shared.success, is_vulnerable) and shared.audit == sequential.audit
    assert torch.equal(shared.adversarial, sequential.adversarial)
    assert shared_call_count < call_count - 100 and max_size == len(images)


def test_attack_returns_what_the_audit_found():
    model, (images, labels, is_vulnerable) = create_cliff_model(), create_samples(9)
    adversarial = attack(model, images, labels, steps=10, **CASCADE)
    assert torch.equal(model(adversarial).argmax(1) != 0, is_vulnerable)


def test_the_audit_reports_only_what_a_model_that_mixes_samples_confirms():
    cliff, (images, labels, _) = create_cliff_model(), create_samples(4)

    def model(x):
        return cliff(torch.cat([x[:, :1].mean(0, keepdim=True).expand_as(x[:, :1]), x[:, 1:]], 1))

    result = Attack(model, **CASCADE).run(images, labels)
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != 0)
    assert result.audit.escalated == result.success.any()


def test_the_audit_keeps_no_success_that_costs_its_batch_more():
    cliff, (images, labels, _) = create_cliff_model(), create_samples(4, slice(1))

    def model(x):
        """The other samples are misclassified for as long as the first is not."""
        logits = cliff(x)
        shift = (torch.arange(len(x)) > 0) * (-1e4 * logits[0, 9]).clamp(0, 10)
        return logits + shift[:, None] * (torch.arange(10) == 1)

    result = Attack(model, **CASCADE).run(images, labels)
    assert result.success.tolist() == [False, True, True, True]
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != 0)


def test_a_sound_model_is_not_escalated():
    model, images, labels = create_linear_case(200)
    result = Attack(model, **CASCADE | {"eps": LINEAR_EPS}).run(images, labels)
    assert (~result.success).sum() == count_exactly(model, images, labels)[1] > 32
    audit = result.audit
    assert (audit.sample_count, audit.success_count, audit.escalated) == (32, 0, False)
    assert Attack(model, eps=EPS, method="pgd").run(images, labels).audit is None


def test_restarts_never_find_less(robust_cnn):
    images, labels = assets.load_mnist(24)
    options = CASCADE | {"eps": 0.35, "steps": 10}
    once, twice = (
        Attack(robust_cnn, restarts=count, **options).run(images, labels) for count in (1, 2)
    )
    assert (twice.success >= once.success).all() and once.audit == twice.audit
    assert torch.equal(twice.adversarial[once.success], once.adversarial[once.success])
    assert (twice.gradient_passes > once.gradient_passes)[~once.success].all()


@given(st.sets(st.integers(0, 10**9), max_size=80), st.integers(-(2**63), 2**64), st.randoms())
def test_the_draw_depends_only_on_the_seed_and_the_indices(indices, seed, random):
    ordered = np.array(sorted(indices), dtype=np.int64)
    shuffled = np.array(random.sample(sorted(indices), len(indices)), dtype=np.int64)
    drawn = draw_survivors(ordered, seed, 32).tolist()
    assert drawn == draw_survivors(shuffled, seed, 32).tolist()
    assert len(set(drawn)) == min(len(indices), 32) and set(drawn) <= indices
