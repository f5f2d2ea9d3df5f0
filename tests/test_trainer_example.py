"""The `Trainer` example of docs/training.md, run as it stands."""

import re
from pathlib import Path

import pytest
import torch

import thundernna_ext

pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

PAGE = Path(__file__).parents[1] / "docs/training.md"


def load_trainer_class():
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    (source,) = (block for block in blocks if "class AdversarialTrainer" in block)
    namespace = {"thundernna_ext": thundernna_ext}
    exec(source, namespace)
    return namespace["AdversarialTrainer"]


def train_one_step(output_directory, accumulation_steps):
    """Return the logged loss and the weight update of one SGD step on eight samples."""
    torch.manual_seed(0)
    sizes = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.ViTForImageClassification(config)
    dataset = [{"pixel_values": torch.rand(3, 8, 8) * 2 - 1, "labels": 1} for _ in range(8)]
    initial_weight = model.classifier.weight.detach().clone()
    arguments = transformers.TrainingArguments(
        output_directory,
        per_device_train_batch_size=8 // accumulation_steps,
        gradient_accumulation_steps=accumulation_steps,
        max_steps=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
    )
    loss = load_trainer_class()(model, arguments, train_dataset=dataset).train().training_loss
    return loss, model.classifier.weight.detach() - initial_weight


@pytest.mark.parametrize("accumulation_steps", [2, 4])
def test_accumulated_step_equals_the_full_batch_step(tmp_path, accumulation_steps):
    expected_loss, expected_update = train_one_step(tmp_path, 1)
    loss, update = train_one_step(tmp_path, accumulation_steps)
    # The attack's random start differs with the batch size.
    assert loss == pytest.approx(expected_loss, rel=0.01)
    assert (update - expected_update).norm() < 0.03 * expected_update.norm()
