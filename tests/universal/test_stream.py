"""Loaders: every sample once an epoch, shuffled, in flat memory."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests import assets, toys
from thundernna_ext import evaluate, fit_universal
from thundernna_ext.evaluation import batches
from thundernna_ext.universal.fitting import Fitter
from thundernna_ext.universal.schedule import Schedule

SAMPLE_COUNT = 22
IMAGES = torch.rand(SAMPLE_COUNT, 6, generator=torch.Generator().manual_seed(0))
IMAGES[:, 0] = torch.arange(SAMPLE_COUNT) / 32  # It identifies the row.
LABELS = torch.arange(SAMPLE_COUNT) // 3
BATCHES = list(zip(IMAGES.split(4), LABELS.split(4), strict=True))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(BATCHES)


LOADERS = {
    "list": BATCHES,
    "tuple": tuple(BATCHES),
    "dataset": TensorDataset(IMAGES, LABELS),
    "data_loader": DataLoader(TensorDataset(IMAGES, LABELS), 4, drop_last=True),
    "batch_sampler": DataLoader(
        TensorDataset(IMAGES, LABELS), batch_sampler=[range(10), range(10, SAMPLE_COUNT)]
    ),
    "stream": Stream(),
}


@pytest.fixture
def fitted_rows(monkeypatch):
    """The rows of `IMAGES` in the order of their gradients."""
    rows = []

    def record_rows(self, context, samples, original=Fitter._compute_gradient):
        indices = (samples.images[:, 0] * 32).long()
        assert torch.equal(samples.labels, LABELS[indices])
        rows.extend(indices.tolist())
        return original(self, context, samples)

    monkeypatch.setattr(Fitter, "_compute_gradient", record_rows)
    return rows


def fit_linear(loader, **options):
    return fit_universal(toys.create_linear_model(6), loader, eps=0.1, seed=0, **options)


@pytest.mark.parametrize("name", LOADERS)
def test_each_epoch_takes_every_sample_in_a_new_order(fitted_rows, name):
    fit_linear(LOADERS[name], epochs=2)
    first, second = fitted_rows[:SAMPLE_COUNT], fitted_rows[SAMPLE_COUNT:]
    assert sorted(first) == sorted(second) == list(range(SAMPLE_COUNT))
    assert first != second and first != sorted(first)


@pytest.mark.parametrize("name", ["dataset", "data_loader"])
def test_a_sorted_data_set_is_shuffled_across_pools(fitted_rows, monkeypatch, name):
    monkeypatch.setattr(batches, "POOL_SAMPLES", 2)
    fit_linear(LOADERS[name], epochs=1)
    assert max(fitted_rows[:8]) >= 8


@pytest.mark.parametrize("name", ["list", "stream"])
def test_the_default_epochs_reach_the_default_gradient_count(fitted_rows, monkeypatch, name):
    monkeypatch.setattr("thundernna_ext.universal.schedule.DEFAULT_GRADIENT_COUNT", 50)
    fit_linear(LOADERS[name])
    assert len(fitted_rows) == 3 * SAMPLE_COUNT


class AugmentedImages(TensorDataset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image * torch.rand(6), label


@pytest.mark.parametrize("worker_count", [0, 1])
def test_the_seed_decides_the_random_augmentation_too(worker_count):
    dataset, results = AugmentedImages(IMAGES, LABELS), []
    loader = DataLoader(
        dataset,
        4,
        num_workers=worker_count,
        multiprocessing_context=("fork" if worker_count else None),
    )
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        results.append(fit_linear(loader, norm="l2", epochs=2).values)
    assert torch.equal(*results)


def test_the_generator_of_a_sampler_is_left_as_it_was():
    state = (generator := torch.Generator().manual_seed(0)).get_state()
    loader = DataLoader(TensorDataset(IMAGES, LABELS), 4, shuffle=True, generator=generator)
    fit_linear(loader, epochs=2)
    evaluate(toys.create_linear_model(6), loader, budgets=0.1, method="fgsm")
    assert torch.equal(generator.get_state(), state)


def test_a_stream_uses_few_minibatch_sizes():
    """oneDNN keeps memory for each batch shape."""
    schedule, sizes = Schedule(1), set()
    for schedule.stepped_count in range(0, 200_000, 50):
        sizes.add(schedule.minibatch_size)
    assert sorted(sizes) == [4, 8, 16, 32, 65, 131, 256]


def test_a_generator_gets_one_epoch(fitted_rows):
    loader = (batch for batch in BATCHES)
    with pytest.raises(ValueError, match="only once"):
        fit_linear(loader, epochs=2)
    with warnings.catch_warnings(action="error"):
        assert fit_linear(loader, epochs=1).values.any()
    assert len(fitted_rows) == SAMPLE_COUNT
    with pytest.raises(ValueError, match="no samples"):
        fit_linear(loader)
    with pytest.warns(UserWarning, match="exhausted after 1 of 100 epochs"):
        assert fit_linear(iter(BATCHES)).values.any()


def test_a_stream_is_read_at_most_one_pool_ahead(fitted_rows, monkeypatch):
    monkeypatch.setattr(batches, "POOL_SAMPLES", 2)
    backlogs = []

    def generate_batches():
        for index in range(30):
            backlogs.append(4 * index - len(fitted_rows))
            yield BATCHES[0]

    fit_linear(generate_batches(), epochs=1)
    assert len(fitted_rows) == 120 and max(backlogs) <= batches.get_pool_size(6)


def test_images_of_several_sizes_share_a_patch_but_no_addend():
    model = assets.create_small_cnn()
    loader = [toys.create_batch(model, (3, 3, *size)) for size in ((16, 16), (12, 20))]
    patch = fit_universal(model, loader, eps=6, norm="patch", epochs=2, seed=0)
    assert patch.values.shape == (3, 6, 6) and patch.values.std() > 0.05
    with pytest.raises(ValueError, match=r"\(3, 16, 16\) and \(3, 12, 20\)"):
        fit_universal(model, iter(loader), eps=0.1, epochs=1)
    model.register_forward_pre_hook(lambda *_: pytest.fail("a list is validated before any pass"))
    with pytest.raises(ValueError, match="larger than the 12x20"):
        fit_universal(model, loader, eps=14, norm="patch")


@pytest.mark.parametrize("loader", [IMAGES, (IMAGES, LABELS)])
def test_bare_tensors_are_refused(loader):
    with pytest.raises(TypeError, match=r"\[\(images, labels\)\]"):
        fit_linear(loader)
