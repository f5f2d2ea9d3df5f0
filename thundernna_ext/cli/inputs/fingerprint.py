"""Identifies a model, so that a run never resumes with a different one."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .classifier import Classifier


class _ArgumentRecorder(TorchFunctionMode):
    """Keeps every tensor that is passed to a torch function, in order of first use."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for item in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(item, Tensor):
                    self.tensors[id(item)] = item
        return function(*args, **(kwargs or {}))


def hash_weights(classifier: Classifier, image: Tensor) -> str:
    """Return the SHA-256 of a module's state, or of the tensors that a function reads."""
    values: Iterable[Any]
    if isinstance(classifier.network, nn.Module):
        values = classifier.network.state_dict().values()
    else:
        recorders = [_ArgumentRecorder(), _ArgumentRecorder()]
        for recorder in recorders:
            images = image[None].clone()
            with recorder:
                classifier.compute_logits(images)
        # Activations are new objects in each pass, and weights are not.
        first, second = (recorder.tensors for recorder in recorders)
        values = [tensor for key, tensor in second.items() if key in first]
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            dense = value.dequantize() if value.is_quantized else value.detach()
            # `contiguous` keeps the stride 0 of a single expanded element, which `view` refuses.
            flat = dense.cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def compute_probe_logits(classifier: Classifier, image: Tensor) -> list[float] | None:
    """Return the logits of a fixed batch, which reveal changes to code as well as to weights.

    The result is None if seeding torch does not make the model repeatable.
    """
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0)).to(image.device)
    passes = []
    for _ in range(2):
        with torch.random.fork_rng([image.device] if image.is_cuda else []):
            torch.manual_seed(0)
            passes.append(classifier.compute_logits(torch.stack([image, noise])).flatten())
    first, second = (logits.nan_to_num(0, 0, 0) for logits in passes)
    return first.tolist() if torch.allclose(first, second, rtol=1e-5, atol=1e-6) else None
