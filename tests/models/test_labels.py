"""Models that return class indices, and `output="labels"`."""

import numpy as np
import pytest
import torch
from torch import nn

from tests import toys
from thundernna_ext import Attack, adversarial_loss, attack, evaluate

INDEX_FORMATS = {
    "tensor": lambda z: z.argmax(1),
    "column": lambda z: z.argmax(1, keepdim=True).int(),
    "squeezed": lambda z: z.argmax(1).squeeze(),
    "array": lambda z: z.numpy().argmax(1).astype(np.uint8),
    "list": lambda z: z.argmax(1).tolist(),
    "nested_list": lambda z: z.argmax(1, keepdim=True).tolist(),
    "numpy_scalars": lambda z: list(z.numpy().argmax(1)),
    "tensor_list": lambda z: [row.argmax() for row in z],
}


@pytest.fixture
def model():
    return toys.create_linear_model(12)


@pytest.fixture
def batch(model):
    return toys.create_batch(model, (6, 12))


@pytest.mark.parametrize("output", ["auto", "labels"])
@pytest.mark.parametrize("name", INDEX_FORMATS)
def test_class_indices_are_read_in_every_container(model, batch, name, output):
    images, labels = batch
    wrapped = toys.WrappedModel(model, after=INDEX_FORMATS[name])
    for count in (1, 6):
        logits = Attack(wrapped, output=output).logits(images[:count])
        assert torch.equal(logits.softmax(1).max(1).values, torch.ones(count))
        assert torch.equal(logits.argmax(1), labels[:count])


@pytest.mark.parametrize(
    "head",
    [
        lambda z: z[:, 0],
        lambda z: z[:, :1].sigmoid(),
        lambda z: z[:, 0] > 0,
        lambda z: (z[:, 0] > 0).float(),
    ],
    ids=["logit", "probability", "bool", "whole_floats"],
)
def test_a_binary_output_keeps_its_threshold(model, head):
    images, _ = toys.create_batch(model, (40, 12))
    logits = Attack(toys.WrappedModel(model, after=head), output="labels").logits(images)
    assert torch.equal(logits.argmax(1), (model(images)[:, 0] > 0).long())
    assert len(logits.unique()) == 2


@pytest.mark.parametrize("engine", ["eager", "sequential", "fused"])
@pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")
def test_no_engine_reveals_scores(model, batch, engine):
    """Square would follow the scores, and so differ from its run on class indices."""
    options = {"method": "square", "steps": 30, "eps": 0.05, "seed": 0, "output": "labels"}
    result = Attack(model, engine=engine, **options).run(*batch)
    expected = Attack(toys.WrappedModel(model, after=INDEX_FORMATS["tensor"]), **options)
    assert result.engine.startswith(engine)
    assert torch.equal(result.adversarial, expected.run(*batch).adversarial)


@pytest.mark.parametrize("steps", [1, 10])
@pytest.mark.parametrize("returns_indices", [False, True])
def test_a_gradient_method_names_the_decision_method(model, batch, returns_indices, steps):
    model = toys.WrappedModel(model, after=INDEX_FORMATS["tensor"]) if returns_indices else model
    with pytest.raises(RuntimeError, match='method="decision"'):
        attack(model, *batch, eps=0.1, method="pgd", steps=steps, output="labels")


@pytest.mark.parametrize("offset", [-20, 2**30])
def test_an_index_out_of_range_is_an_error(model, batch, offset):
    with pytest.raises(ValueError, match="class index"):
        Attack(lambda x: model(x).argmax(1) + offset).logits(batch[0])


def test_large_class_indices_are_preserved(model, batch):
    images, labels = batch
    logits = Attack(lambda x: model(x).argmax(1) * 1000 + 9000).logits(images)
    assert torch.equal(logits.argmax(1), labels * 1000 + 9000)


def test_a_list_of_models_gives_the_top_class_of_their_mean(model, batch):
    other, images = nn.Linear(12, 10), batch[0]
    logits = Attack([model, other], output="labels").logits(images)
    assert torch.equal(logits.argmax(1), (model(images) + other(images)).argmax(1))
    assert len(logits.unique()) == 2


def test_labels_have_no_training_loss(model, batch):
    with pytest.raises(ValueError, match="requires its logits"):
        adversarial_loss(model, *batch, eps=0.1, method="decision", steps=3, output="labels")


def test_labels_require_classification(model):
    with pytest.raises(ValueError, match='requires task="classification"'):
        Attack(model, output="labels", task="multilabel")


@pytest.mark.filterwarnings("ignore::thundernna_ext.MaskedGradientWarning")
def test_evaluate_reports_the_clean_accuracy_of_class_indices(model, batch):
    images, labels = batch
    labels = torch.cat([labels[:4], (labels[4:] + 1) % 10])
    evaluation = evaluate(
        lambda x: model(x).argmax(1), [(images, labels)], budgets=[0.01], method="square", steps=5
    )
    assert evaluation.correct == 4
