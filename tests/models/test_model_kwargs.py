"""An argument is sliced with the images only if the model uses it that way."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.models.interfaces import each_method, run_attack
from tests.models.linear import EPS, count_by_evaluation, count_exactly, create_linear_case
from thundernna_ext import evaluate

SHARED = {
    "embeddings": (lambda z, text: z @ text.T, torch.eye(10).roll(1, 0) + 0.2),
    "bias": (lambda z, bias: z + bias, torch.linspace(-2, 2, 10)),
    "constant": (lambda z, scale: z * scale, torch.ones(10)),
    "order": (lambda z, order: z[:, order], [3, 1, 2, 0, 4, 5, 9, 7, 8, 6]),
    "statistic": (lambda z, bank: z + bank.amax(0), torch.eye(10) * torch.arange(10) / 4),
}
SAMPLE_COUNT = 14
OFFSETS = torch.randn(SAMPLE_COUNT, 10, generator=torch.Generator().manual_seed(1))
PER_SAMPLE = {
    "tensor": (lambda z, offsets: z + offsets, OFFSETS),
    "array": (lambda z, offsets: z + torch.from_numpy(offsets), OFFSETS.numpy()),
    "list": (
        lambda z, rows: torch.stack([a + b for a, b in zip(z, rows, strict=False)]),
        list(OFFSETS),
    ),
    "names": (
        lambda z, names: z + OFFSETS[[int(n) for n in names[: len(z)]]],
        tuple(map(str, range(SAMPLE_COUNT))),
    ),
    "nested": (lambda z, data: z + data["pair"][0] * data["pair"][1], {"pair": (OFFSETS, 2.0)}),
}


def create_case(name):
    head, argument = (SHARED | PER_SAMPLE)[name]
    inner, images, _ = create_linear_case(10 if name in SHARED else SAMPLE_COUNT)

    def model(x, argument):
        return head(inner(x), argument)

    return model, images, model(images, argument).argmax(1), argument


@pytest.mark.parametrize("name", SHARED | PER_SAMPLE)
@pytest.mark.parametrize("batch_size", [None, 3])
def test_evaluation_is_exact(name, batch_size):
    model, images, labels, argument = create_case(name)
    expected = count_exactly(lambda x: model(x, argument), images, labels)
    assert 0 < expected[1] < expected[0]
    options = {"model_kwargs": {"argument": argument}, "batch_size": batch_size}
    assert count_by_evaluation(model, images, labels, **options) == expected
    loader = DataLoader(TensorDataset(images, labels), 4, shuffle=True)
    assert evaluate(model, loader, budgets=EPS, **options).robust[EPS] == expected[1]


@each_method
@pytest.mark.parametrize("name", ["embeddings", "list"])
def test_successes_hold_for_the_callers_own_call(name, method):
    model, images, labels, argument = create_case(name)
    options = {
        "eps": EPS,
        "early_stop": method != "cascade",
        "model_kwargs": {"argument": argument},
    }
    result = run_attack(model, images, labels, method, **options)
    assert torch.equal(result.predictions, model(result.adversarial, argument).argmax(1))
    assert 0 < result.success.sum() < len(images)


def test_shared_and_per_sample_arguments_of_one_length():
    inner, images, _ = create_linear_case(10)
    arguments = {"text": SHARED["embeddings"][1], "offsets": OFFSETS[:10], "mean": np.ones(10)}

    def model(x, text, offsets, mean):
        return inner(x) @ text.T + offsets + torch.from_numpy(mean).float()

    labels = model(images, **arguments).argmax(1)
    expected = count_exactly(lambda x: model(x, **arguments), images, labels)
    assert count_by_evaluation(model, images, labels, model_kwargs=arguments) == expected


def test_list_of_strings_follows_its_samples_from_dict_batches():
    model, images, labels, names = create_case("names")
    items = [
        {"image": x, "label": y, "argument": n}
        for x, y, n in zip(images, labels, names, strict=True)
    ]
    evaluation = evaluate(model, DataLoader(items, 7), budgets=EPS, model_kwargs=["argument"])
    assert evaluation.robust[EPS] == count_exactly(lambda x: model(x, names), images, labels)[1]
