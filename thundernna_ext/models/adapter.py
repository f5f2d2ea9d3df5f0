"""The caller's model as a function from inputs to logits, for the length of one call."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._native import private_api
from .batching import BatchResizer, ModelKwargs
from .ensemble import ModelEnsemble
from .gradients import describe_missing_gradient, has_gradient, is_gradient_refusal
from .inventory import ModelInventory, unwrap_model
from .item_selection import check_labels_fit
from .modes import EvalScope, is_autocast_enabled
from .outputs import OutputSpec, select_item
from .reader import OutputOption, OutputReader
from .surrogate import SurrogateModel


class ModelAdapter:
    """`output` is the user's option of that name. `output_kind` is what a call returns:

    - "logits": [N, C] in float32 or wider, with probabilities undone; one logit z becomes [0, z].
    - "multilabel": [N, C] independent logits.
    - "dense": [N, C, ...] logits; one channel z becomes [0, z].
    - "features": [N, ...].
    - "raw": the model's output, untouched.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        images: Tensor,
        output: OutputOption = "auto",
        output_kind: str = "logits",
    ) -> None:
        if isinstance(model, list | tuple):
            members = [ModelAdapter(member, images, output, output_kind) for member in model]
            model = ModelEnsemble([member.model for member in members], members)
            output = "logits" if output_kind in ("logits", "multilabel", "dense") else "auto"
        if not callable(model):
            raise TypeError(f"model is a {type(model).__name__}: pass an nn.Module or a function")
        self._reader = OutputReader(output, output_kind)
        self.model = unwrap_model(model)
        self.inventory = ModelInventory(self.model)
        is_module = isinstance(self.model, nn.Module)
        if is_module and any(map(Tensor.is_inference, self.inventory.tensors)):
            with torch.inference_mode(False):  # Autograd can save copies of such weights.
                self.model = copy.deepcopy(self.model)
            self.inventory = ModelInventory(self.model)
        # A plain function is given the images where and as they are.
        weights = self.inventory.tensors if is_module else ()
        template = next(filter(Tensor.is_floating_point, weights), images)
        self.device, self.dtype = template.device, template.dtype
        if template is images and (
            self.dtype == torch.uint8 or (images.itemsize == 2 and is_autocast_enabled(self.device))
        ):
            self.dtype = torch.float32
        self._batches = BatchResizer(self.inventory)
        self.output_spec: OutputSpec | None = None
        self._forward: Callable[..., Any] = self.model
        self._scope: EvalScope | None = None

    @property
    def fixed_batch_size(self) -> int | None:
        """The batch size of an exported model that accepts no other, or its largest."""
        return self._batches.max_size

    @property
    def is_calibrated(self) -> bool:
        return self.output_spec is not None

    @property
    def is_plain(self) -> bool:
        """Whether the logits are the model's own output, with no activation to undo."""
        spec = self.output_spec
        is_wrapped = self._reader.transform is not None or self._forward is not self.model
        return spec is not None and spec.activation == "none" and not is_wrapped

    @property
    def is_differentiable(self) -> bool | None:
        """None until a pass has run with gradients."""
        return None if self.output_spec is None else self.output_spec.is_differentiable

    def describe_missing_gradient(self) -> str:
        """The error message for a gradient method on a model that has no gradient."""
        return describe_missing_gradient(self.inventory)

    def enter_eval_mode(self) -> AbstractContextManager[None]:
        """Eval mode with gradients on. Modes, flags and buffers are restored on exit."""
        self._scope = EvalScope(self.inventory, self.device)
        return self._scope

    def with_surrogate_gradients(self) -> "ModelAdapter":
        """An adapter with the same forward values, in which flat operations and detached branches
        have a straight-through gradient. It runs within this adapter's eval mode."""
        surrogate = copy.copy(self)
        surrogate._forward = SurrogateModel(self.model, self.inventory)
        if self.output_spec is not None:
            surrogate.output_spec = self.output_spec._replace(is_differentiable=None)
        return surrogate

    def calibrate(self, x: Tensor, labels: Any = None, model_kwargs: ModelKwargs = None) -> None:
        """Decides how to read the output, so that later calls read no tensor value. `x` is the
        model's input for some samples, and `labels` are their class indices."""
        if self.is_differentiable is None:
            x = x.clone() if x.is_inference() else x.detach()
            with torch.enable_grad():
                self._calibrate(x.requires_grad_(), model_kwargs, is_exhaustive=True)
        if labels is not None:
            self.validate_item([(x, model_kwargs)], labels)

    @torch.no_grad()
    def validate_item(self, batches: Iterable[tuple[Tensor, ModelKwargs]], labels: Tensor) -> bool:
        """Whether most `labels` match the selected item of a tuple output. Raises if they fit only
        another item. `batches` are the inputs of the first samples, with their `model_kwargs`."""
        spec = self.output_spec
        if spec is None or not spec.has_alternatives or self._reader.kind != "logits":
            return True
        read = partial(self._reader.read_candidates, self._forward)
        parts = [self._batches.run(read, self._copy_input(x), kwargs) for x, kwargs in batches]
        indices = [index for index in parts[0] if all(index in part for part in parts)]
        scores = {index: torch.cat([part[index] for part in parts]) for index in indices}
        return check_labels_fit(scores, spec.item_index, labels)

    def __call__(
        self, x: Tensor, model_kwargs: ModelKwargs = None, *, may_overwrite: bool = False
    ) -> Any:
        """A model may write to its input, so it gets a copy of `x` unless `may_overwrite`."""
        spec = self.output_spec
        if spec is None or (spec.is_differentiable is None and _is_recording(x)):
            logits = self._calibrate(x, model_kwargs)
            return self(x, model_kwargs, may_overwrite=may_overwrite) if logits is None else logits
        if spec.is_differentiable is False and (x.requires_grad or torch.is_grad_enabled()):
            with torch.no_grad():  # Tensor.numpy() refuses a tensor that requires gradients.
                return self(x.detach(), model_kwargs, may_overwrite=may_overwrite)
        if not may_overwrite or x.dtype != self.dtype:
            x = self._copy_input(x)
        return self._read(self._forward, x, model_kwargs, spec)[0]

    def read_output(
        self, model: Callable[..., Any], x: Tensor, model_kwargs: ModelKwargs = None
    ) -> tuple[Any, Any]:
        """The logits and the raw output of `model`, the caller's own wrapper in its own mode."""
        if self.output_spec is None:
            with self.enter_eval_mode():
                self.calibrate(x, None, model_kwargs)
        assert self.output_spec is not None
        return self._read(model, x, model_kwargs, self.output_spec)

    def _copy_input(self, x: Tensor) -> Tensor:
        return x.clone() if x.dtype == self.dtype else x.to(self.dtype)

    def _read(
        self, model: Callable[..., Any], x: Tensor, model_kwargs: ModelKwargs, spec: OutputSpec
    ) -> tuple[Any, Any]:
        return self._batches.run(partial(self._reader.read, model, spec=spec), x, model_kwargs)

    def _calibrate(self, x: Tensor, model_kwargs: ModelKwargs, is_exhaustive: bool = False) -> Any:
        """Sets `output_spec`. Returns the logits of `x` if this pass gave them, and else None."""
        return self._batches.run_once(
            partial(self._calibrate_batch, is_exhaustive), x, model_kwargs
        )

    def _calibrate_batch(self, is_exhaustive: bool, x: Tensor, model_kwargs: ModelKwargs) -> Any:
        reader = self._reader
        is_differentiable = True if _is_recording(x) else None
        model_input = self._copy_input(x)
        # Layers of torch.nn never detach, so their graph needs no search.
        entry = None if self.inventory.is_builtin else model_input.grad_fn
        try:
            output, _ = reader.run_model(self._forward, model_input, model_kwargs)
        except RuntimeError as error:
            if not (is_differentiable and is_gradient_refusal(error)):
                raise
            is_differentiable, model_input = False, self._copy_input(x.detach())
            with torch.no_grad():
                output, _ = reader.run_model(self._forward, model_input, model_kwargs)
        if self._scope:
            self._scope.check_buffers()
        x = x if x.dtype == self.dtype else x.detach().to(self.dtype)
        item_index, activation, has_alternatives = reader.create_spec(
            self._forward, x, model_kwargs, output
        )
        if is_differentiable and entry is not None:
            is_raw = reader.kind == "raw"
            tensors = (
                private_api.get_tree_leaves(output)
                if is_raw
                else [select_item(output, reader.kind, item_index)]
            )
            # A raw output of an unknown class may hold tensors that are not visible here.
            is_opaque = not any(isinstance(tensor, Tensor) for tensor in tensors)
            is_differentiable = is_opaque or has_gradient(tensors, entry, is_exhaustive)
        self.output_spec = OutputSpec(item_index, activation, is_differentiable, has_alternatives)
        if activation != "none":
            return None
        return reader.read_plain(output, item_index, x.shape[0])


def _is_recording(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()
