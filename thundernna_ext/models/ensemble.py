"""Several models as one, whose output is the mean of theirs."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn


class ModelEnsemble(nn.Module):
    """`readers[i](x, **model_kwargs)` runs `models[i]` and returns its logits or features."""

    def __init__(self, models: Sequence[Any], readers: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        if not models:
            raise ValueError("model is an empty list: pass at least one model")
        self.members = nn.ModuleList(model for model in models if isinstance(model, nn.Module))
        self.readers = list(readers)

    def forward(self, x: Tensor, **model_kwargs: Any) -> Tensor:
        outputs = [read(x, **model_kwargs) for read in self.readers]
        shapes = [tuple(v.shape) if isinstance(v, Tensor) else type(v).__name__ for v in outputs]
        if len(set(shapes)) > 1 or not isinstance(outputs[0], Tensor):
            raise ValueError(
                f"The models in a list must return tensors of one shape, got {shapes}: "
                "pass models with the same classes"
            )
        return sum(outputs[1:], outputs[0]) / len(outputs)
