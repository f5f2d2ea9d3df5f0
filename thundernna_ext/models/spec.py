"""What is known about the caller's model during one call."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import nn

Activation = Literal["none", "probability", "log_probability"]


class OutputFormat(NamedTuple):
    """How to read logits from a model's output."""

    item_index: int = 0  # Into a tuple or list.
    has_alternatives: bool = False  # Another item has the shape of logits too.
    activation: Activation = "none"
    column_count: int = 0
    is_index: bool = False  # The output holds class indices; `column_count` is an upper bound.
    is_label_only: bool = False  # The logits are one-hot; see models/labels.py.


class Obstacle(NamedTuple):
    """An operation through which no useful gradient passes."""

    name: str
    is_flat: bool  # Otherwise it is outside autograd.


@dataclass(frozen=True)
class ModelSpec:
    """The first pass gives `output`, and the probe the rest. The defaults assume nothing."""

    output: OutputFormat | None = None
    is_differentiable: bool | None = None  # None until a pass has run with gradients.
    is_independent: bool = False  # A sample's output does not depend on the rest of its batch.
    is_randomized: bool = False
    may_have_state: bool = False  # Its output varies, though no global generator advances.
    training_layers: tuple[str, ...] = ()  # The types of those that the caller keeps in train mode.
    min_batch_size: int = 1
    calls_autograd: bool = False  # In its forward pass. It is probed along with `obstacles`.
    obstacles: frozenset[Obstacle] = frozenset()
    unregistered_modules: tuple[nn.Module, ...] = ()

    @property
    def is_label_only(self) -> bool:
        """Whether only the predicted class is known. Such a model is never differentiable."""
        return self.output is not None and self.output.is_label_only

    @property
    def has_missing_gradient(self) -> bool:
        """Whether all or part of the output is computed outside autograd."""
        return self.is_differentiable is False or not all(o.is_flat for o in self.obstacles)

    def describe_defenses(self) -> list[str]:
        """One sentence for each property that makes plain gradient attacks too weak."""
        flat, detached = (
            ", ".join(sorted(each.name for each in self.obstacles if each.is_flat == is_flat))
            for is_flat in (True, False)
        )
        notes = ["The model is randomized."] if self.is_randomized else []
        if self.is_randomized and self.training_layers:
            notes.append(f"It has layers in train mode ({', '.join(self.training_layers)}).")
        if self.may_have_state:
            notes.append("If instead it keeps state between passes, reset that in every pass.")
        if flat:
            notes.append(f"The model has operations whose gradient is zero ({flat}).")
        if self.is_label_only:
            notes.append("The model gives labels only.")
        elif self.is_differentiable is False:
            notes.append(f"The model has no gradient ({detached or flat or 'detached output'}).")
        elif detached:
            notes.append(f"Part of the model is computed outside autograd ({detached}).")
        return notes
