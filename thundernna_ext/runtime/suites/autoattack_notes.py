"""The conditions under which AutoAttack's published implementation warns, as notes.

A note holds no count, and it applies to a batch if it applies to any sample of it. So the notes of
an evaluation do not depend on its batch size.
"""

from collections.abc import Iterator

from torch import Tensor

from ...models import ModelSpec

TARGET_COUNT = 9
_PROBABILITY_TOLERANCE = 1e-5

ZERO_GRADIENT = (
    "The DLR gradient is zero at the start for some samples, so APGD could not move them. Remove "
    "saturating layers after the logits, wrap flat operations in thundernna_ext.straight_through, "
    'or use method="cascade".'
)
SQUARE_SUCCESS = (
    "Square fooled samples that survived every gradient attack. If they are over 0.2% of the data "
    'set, suspect masked gradients: use method="cascade", or method="square" with more steps and '
    "restarts."
)
CRITERION = (
    "FAB-T steers toward the nearest misclassification, so it meets is_adversarial only by chance. "
    'Use method="cascade" to aim at the criterion.'
)


def describe_model(spec: ModelSpec, logits: Tensor) -> Iterator[str]:
    """The notes that follow from the probe and from the clean `logits` [N, C]."""
    defenses = spec.describe_defenses()
    if spec.is_randomized:
        action = (
            "AutoAttack's rand version ran, so cite that version. If the model is meant to be "
            "deterministic, disable its dropout or noise."
        )
        yield " ".join([*defenses, action])
    elif defenses:
        yield " ".join([*defenses, 'AutoAttack does not adapt to that; method="cascade" does.'])
    if spec.output is not None and spec.output.activation == "probability":
        yield (
            "The model returns probabilities, which were converted to logits. Return the logits "
            "themselves to compare with another implementation of AutoAttack."
        )
    elif _is_distribution(logits).any():
        yield (
            "The outputs lie in 0..1 and sum to 1, but were read as logits, which weakens every "
            'loss. Return the logits, or pass output="probabilities".'
        )
    if spec.calls_autograd:
        yield (
            "The model's forward pass calls autograd, as a test-time defense does, and AutoAttack "
            "may overstate its robustness. Attack the model without that defense too, and test "
            "those examples on this one."
        )
    class_count = logits.shape[1]
    if class_count < (3 if spec.is_randomized else 4):
        yield (
            f"{class_count} classes are too few for DLR, so APGD maximized the margin instead. "
            "State that with the result."
        )
    if class_count <= TARGET_COUNT and not spec.is_randomized:
        yield (
            f"{class_count} classes allow only {class_count - 1} of AutoAttack's {TARGET_COUNT} "
            "targets. State that with the result."
        )


def _is_distribution(scores: Tensor) -> Tensor:
    is_normalized = (scores.sum(1) - 1).abs() < _PROBABILITY_TOLERANCE
    return is_normalized & (scores.amin(1) > -_PROBABILITY_TOLERANCE)
