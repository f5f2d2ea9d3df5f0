"""`Evaluator` with a target class, as `thundernna attack --target` calls it."""

import pytest
import torch

from tests import toys
from thundernna_ext import attack, evaluate
from thundernna_ext.evaluation import Evaluator, Verdict

EPS, OPTIONS = 0.03, {"method": "pgd", "seed": 0}


def test_results_match_a_targeted_attack():
    model = toys.create_linear_model(48, classes=4)
    images, clean = toys.create_batch(model, (40, 3, 4, 4))
    labels, target = torch.cat([(clean[:8] + 1) % 4, clean[8:]]), 2
    evaluator = Evaluator(model, EPS, **OPTIONS)
    results = evaluator.evaluate_batch(images, labels, torch.arange(40), target=target)

    is_attacked = (labels != target) & (clean != target)
    expected = attack(model, images, eps=EPS, targets=target, **OPTIONS)
    expected[~is_attacked] = images[~is_attacked]
    predictions = model(expected).argmax(1)
    verdicts = torch.where(predictions == labels, Verdict.ROBUST, Verdict.FOOLED)
    verdicts[:8] = Verdict.WRONG
    assert torch.equal(results.adversarial, expected)
    assert torch.equal(results.predictions[:, 0], predictions)
    assert torch.equal(results.verdicts[:, 0], verdicts) and len(verdicts.unique()) == 3
    assert results.attacks == ["pgd" if each == Verdict.FOOLED else None for each in verdicts]
    with pytest.raises(TypeError, match="untargeted"):
        evaluate(model, [(images, labels)], budgets=EPS, targets=target)
