"""Tuples, dicts and output kinds."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import toys
from tests.toys import WrappedModel
from thundernna_ext import Attack
from thundernna_ext.models import ModelAdapter


class FeatureModel(nn.Module):
    def __init__(self, pack):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.pack = nn.Linear(20, 32), nn.Linear(32, 10), pack

    def forward(self, x):
        features = self.body(x - 0.5) * 20
        return self.pack(features, self.head(features))


@pytest.mark.parametrize(
    "pack",
    [
        lambda h, z: (h, z),
        lambda h, z: [h.detach().clone(), z],
        lambda h, z: (h.view(-1, 2, 4, 4), z),
        lambda h, z: (h, z.softmax(1)),
        lambda h, z: (h, z, z.softmax(1)),
        lambda h, z: (functional.normalize(h), z),
        lambda h, z: [z.numpy(force=True)],
        lambda h, z: (z, h),
        lambda h, z: (z, None),
        lambda h, z: (z.sum(), z),
        lambda h, z: (z, z.softmax(1).amax(1), z.argmax(1)),
        lambda h, z: (z, z.topk(3).values),
        lambda h, z: {"hidden": h, "logits": z},
        lambda h, z: {"out": z},
        lambda h, z: SimpleNamespace(logits=z),
        lambda h, z: z[:, :, None, None],
        lambda h, z: z.squeeze(),
    ],
)
def test_logits_are_found(pack):
    for x in (torch.rand(6, 20), torch.rand(1, 20)):
        model = FeatureModel(pack)
        assert torch.equal(ModelAdapter(model, x)(x), FeatureModel(lambda h, z: z)(x))


@pytest.mark.parametrize(
    "pack", [lambda h, z: z.long(), lambda h, z: {"a": z, "b": z}, lambda h, z: z.view(-1, 2, 5)]
)
def test_unreadable_output_names_the_option(pack):
    x = torch.rand(6, 20)
    with pytest.raises((TypeError, ValueError), match=r"output=.* returns.* logits"):
        ModelAdapter(FeatureModel(pack), x)(x)


@pytest.mark.parametrize(
    "sibling", [lambda h, width=width: h @ torch.eye(32, width) for width in (32, 2, 10)]
)
def test_labels_that_fit_another_item_name_the_option(sibling):
    model, x = FeatureModel(lambda h, z: (sibling(h), z)), torch.rand(32, 20)
    labels = model(x)[1].argmax(1)
    with pytest.raises(ValueError, match=r"output=lambda items: items\[1\]"):
        Attack(model).logits(x, labels=labels)
    assert torch.equal(ModelAdapter(model, x, lambda items: items[1])(x), model(x)[1])
    assert torch.equal(Attack(model).logits(x, labels=model(x)[0].argmax(1)), model(x)[0])


def test_output_kinds():
    x = torch.randn(3, 2, 4, 4) * 30

    def read(model, kind):
        return ModelAdapter(model, x, kind=kind)(x)

    assert torch.equal(read(lambda x: {"out": x.softmax(1), "aux": x}, "dense"), x)
    assert torch.equal(read(lambda x: x[:, :1].sigmoid(), "dense").argmax(1), (x[:, 0] > 0).long())
    assert torch.equal(read(lambda x: x.flatten(1).sigmoid(), "multilabel"), x.flatten(1))
    assert torch.equal(read(lambda x: x.sigmoid(), "features"), x.sigmoid())
    assert read(lambda x: {"a": x, "b": 1}, "raw").keys() == {"a", "b"}
    with pytest.raises(ValueError, match=r"\[N, C, \.\.\.\]"):
        read(lambda x: x.flatten(1), "dense")


def test_ordinary_logits_cost_one_pass():
    passes = []
    model = WrappedModel(toys.create_linear_model(20), before=lambda x: passes.append(len(x)) or x)
    x = torch.rand(4, 20)
    adapter = ModelAdapter(model, x)
    adapter(x)
    assert passes == [4] and adapter.is_plain


@pytest.mark.parametrize("head", [nn.Identity(), lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2])
def test_calibrated_call_reads_no_value(head):
    model, x = WrappedModel(toys.create_linear_model(20), after=head), torch.rand(4, 20)
    adapter = ModelAdapter(model, x)
    adapter(x.requires_grad_())
    on_meta = ModelAdapter(model.to("meta"), x)
    on_meta.spec = adapter.spec
    assert on_meta(x.to("meta").requires_grad_()).shape == (4, 10)
