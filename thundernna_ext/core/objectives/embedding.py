"""Feature vectors. Labels are reference embeddings, and targets are embeddings to approach."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .custom import LossOnlyObjective
from .labels import convert_to_tensor

# Both losses are stationary where the embedding equals the reference. A term of this relative size
# gives that point a gradient, and is negligible elsewhere.
_TIE_BREAK_WEIGHT = 1e-6


class EmbeddingObjective(LossOnlyObjective):
    output_kind = "features"
    loss_names = ("l2", "cosine")
    default_loss = "l2"
    prefers_random_start = is_warp_invariant = True

    def prepare_labels(self, name: str, labels: Any, sample_count: int) -> Tensor:
        values = convert_to_tensor(name, labels)
        if not values.is_floating_point() or not values.isfinite().all():
            raise ValueError(
                f'task="embedding" requires {name} to be finite floating-point embeddings, got '
                f"{values.dtype}; leave out labels to use the clean embeddings"
            )
        if name == "targets" and values.dim():  # One target may serve all samples.
            has_rows = values.dim() > 1 and len(values) in (1, sample_count)
            values = values if has_rows else values[None]
            values = values.expand(sample_count, *values.shape[1:])
        if values.dim() < 2 or len(values) != sample_count:
            raise ValueError(
                f'task="embedding" requires {name} of shape [{sample_count}, features], got '
                f"{tuple(values.shape)}"
            )
        return values

    def validate_labels(self, labels: Tensor, output: Tensor, name: str = "labels") -> None:
        if labels.shape[1:] != output.shape[1:]:
            raise ValueError(
                f"{name} have shape {tuple(labels.shape[1:])} for each sample but the model's "
                f"embedding has {tuple(output.shape[1:])}: select another tensor with output="
            )

    def compute_loss(self, output: Tensor, labels: Tensor) -> Tensor:
        embeddings, references = output.flatten(1), labels.flatten(1).to(output.dtype)
        if self.loss == "cosine":  # Half the squared distance of unit vectors is 1 - cosine.
            embeddings, references = (
                functional.normalize(vectors) * 0.5**0.5 for vectors in (embeddings, references)
            )
        offsets = embeddings - references
        distance = offsets.square().sum(1)
        if self.targeted:
            return -distance
        tie_break = (offsets * torch.roll(references, 1, 1)).sum(1)
        return distance + _TIE_BREAK_WEIGHT * tie_break
