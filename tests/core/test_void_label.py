"""The default void label, 255, must not hide the foreground of a segmentation mask."""

import pytest
import torch
from torch import nn

from thundernna_ext import adversarial_loss, attack, evaluate

OPTIONS = {"task": "segmentation", "method": "pgd", "steps": 2}


def create_problem(class_count):
    """A model that predicts class 1 above 0.5, and masks of 0 and 1 whose threshold is 0.4."""
    model = nn.Conv2d(1, class_count, 1).requires_grad_(False)
    model.weight.zero_()
    model.bias.fill_(-9)
    foreground = min(class_count - 1, 1)
    model.bias[0], model.weight[foreground], model.bias[foreground] = 0, 10, -5
    images = torch.rand(6, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    images[0] *= 0.3  # Background only.
    return model, images, (images[:, 0] > 0.4).long()


@pytest.fixture(params=[1, 6], ids=["single", "whole"])
def run_evaluation(request, monkeypatch):
    """Evaluates in batches that are not pooled."""
    monkeypatch.setattr(
        "thundernna_ext.evaluation.run.pool_batches", lambda batches, *_, **__: batches
    )

    def run(model, images, masks, **options):
        loader = list(zip(images.split(request.param), masks.split(request.param), strict=True))
        return evaluate(model, loader, budgets=0.01, **OPTIONS, **options)

    return run


@pytest.mark.parametrize("class_count", [1, 2, 5])
def test_evaluate_refuses_masks_of_0_and_255(run_evaluation, class_count):
    model, images, masks = create_problem(class_count)
    with pytest.raises(ValueError, match="ignore_index=255"):
        run_evaluation(model, images, masks * 255)
    expected = ((images[:, 0] > 0.5) == masks).double().mean().item()
    assert run_evaluation(model, images, masks).clean_accuracy == expected < 1
    assert run_evaluation(model, images, masks * 255, ignore_index=255).clean_accuracy == 1


@pytest.mark.parametrize("function", [attack, adversarial_loss])
def test_binary_model_refuses_one_such_mask_in_any_batch(function):
    model, images, masks = create_problem(2)
    masks[3] *= 255
    for rows in slice(None), slice(3, 4):
        with pytest.raises(ValueError, match="ignore_index=255"):
            function(model, images[rows], masks[rows], eps=0.01, **OPTIONS)


@pytest.mark.parametrize(("class_count", "rows"), [(2, slice(1, None)), (5, slice(None))])
def test_255_stays_void_beside_a_foreground_class(run_evaluation, class_count, rows):
    model, images, masks = create_problem(class_count)
    masks[rows, 0] = 255
    expected = ((images[:, 0] > 0.5) == masks)[masks != 255].double().mean().item()
    assert run_evaluation(model, images, masks).clean_accuracy == expected
