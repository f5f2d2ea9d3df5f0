"""The caller's model as a function from inputs to logits, for the length of one attack."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._native.private_api import pytree
from ..core.batch import concatenate, select_rows
from ..core.errors import call_foreign
from ..core.model_kwargs import ModelKwargs
from . import outputs
from .calibration import detect_activation, is_evidently_logits, validate_probabilities
from .detectors import run_detector
from .ensemble import ModelEnsemble
from .gradients import describe_missing_gradient, has_gradient, is_gradient_refusal
from .head import HeadRecorder
from .inventory import ModelInventory
from .item_selection import check_labels_fit, find_candidates, select_item_index
from .labels import encode_indices, encode_top_class, is_index_output, select_column_count
from .scope import ModelScope, is_autocast_enabled
from .session import ModelSession
from .spec import ModelSpec, OutputFormat
from .surrogate import SurrogateModel

Kwargs = ModelKwargs | dict[str, Any] | None  # A dict is passed on as it is.


class ModelAdapter:
    """Every pass calls the very object that the caller passed. `output` is the option of that name,
    and `kind` is what a call returns:

    - "logits": [N, C] in float32 or wider, with probabilities undone; one logit z becomes [0, z].
      They are one-hot if the model returns class indices, or if `output` is "labels".
    - "multilabel": [N, C] independent logits.
    - "dense": [N, C, ...] logits; one channel z becomes [0, z].
    - "features": [N, ...].
    - "detection": a `DetectorOutput`.
    - "raw": the model's output, untouched.
    """

    def __init__(
        self, model: Any, images: Tensor, output: Any = "auto", kind: str = "logits"
    ) -> None:
        self.session = session = model if isinstance(model, ModelSession) else ModelSession(model)
        if isinstance(session.model, list | tuple):
            if kind == "detection":
                raise TypeError("The outputs of several detectors have no mean: pass one detector")
            member_output = "auto" if output == "labels" else output
            members = [ModelAdapter(each, images, member_output, kind) for each in session.model]
            session.model = ModelEnsemble(
                session.model, [member._run_as_member for member in members]
            )
        if isinstance(session.model, ModelEnsemble) and output != "labels":
            output = "logits"
        if not callable(model := session.model):
            raise TypeError(f"model is a {type(model).__name__}: pass an nn.Module or a function")
        self.model, self.output, self.kind = model, output, kind
        self.inventory, self.spec = ModelInventory(model), ModelSpec()
        self.scope: ModelScope | None = None
        # A plain function is given the images where and as they are.
        weights = self.inventory.tensors if isinstance(model, nn.Module) else ()
        template = next(filter(Tensor.is_floating_point, weights), images)
        self.device, self.dtype = template.device, template.dtype
        if template is images and (
            self.dtype == torch.uint8 or (images.itemsize == 2 and is_autocast_enabled(self.device))
        ):
            self.dtype = torch.float32
        self.has_inference_tensors = any(map(Tensor.is_inference, weights))
        self._differentiable_model: Callable[..., Any] = model
        if self.has_inference_tensors:
            self.inventory.is_stock = self.inventory.is_builtin = False  # The scope finds the copy.
            with torch.inference_mode(False):  # Autograd can save copies of such weights.
                self._differentiable_model = copy.deepcopy(model)

    @property
    def is_plain(self) -> bool:
        """Whether the logits are the model's own output, with no activation to undo."""
        output_format = self.spec.output
        if output_format is None or callable(self.output):
            return False
        return output_format.activation == "none" and not output_format.is_label_only

    def open_scope(self, is_training: bool = False, compiles: bool = False) -> ModelScope:
        self.scope = ModelScope(self.inventory, self.device, is_training, compiles)
        return self.scope

    def adopt_spec(self, spec: ModelSpec) -> None:
        assert self.scope is not None
        self.spec = spec
        for module in spec.unregistered_modules:
            self.scope.prepare_module(module)

    def describe_missing_gradient(self) -> str:
        """The error message for a gradient method on a model that has no gradient."""
        return describe_missing_gradient(self.inventory, self.spec.is_label_only)

    def wrap_model(
        self, wrap: Callable[[Any], Any], is_differentiable: bool | None
    ) -> "ModelAdapter":
        """An adapter in the same scope, whose passes with gradients call `wrap(model)`."""
        adapter = copy.copy(self)
        adapter._differentiable_model = wrap(self._differentiable_model)
        if not self.spec.is_label_only:
            adapter.spec = replace(self.spec, is_differentiable=is_differentiable)
        return adapter

    def with_scores(self) -> "ModelAdapter":
        """The adapter that fast engines rewrite: it returns the scores that `output="labels"`
        hides, so that an engine can be compared with the model."""
        if not (output_format := self.spec.output) or not output_format.is_label_only:
            return self
        adapter = copy.copy(self)
        adapter.spec = replace(self.spec, output=output_format._replace(is_label_only=False))
        return adapter

    def with_surrogate_gradients(self) -> "ModelAdapter":
        """The same forward values, with straight-through gradients where the model has none."""
        return self.wrap_model(partial(SurrogateModel, inventory=self.inventory), None)

    def __call__(self, x: Tensor, kwargs: Kwargs = None, *, may_overwrite: bool = False) -> Any:
        spec, (min_size, max_size) = self.spec, self.inventory.batch_size_limits
        size = min(max(x.shape[0], min_size, spec.min_batch_size), max_size)
        if size != x.shape[0] > 0:
            return self._run_in_batches(self, x, kwargs, size)
        is_recording = x.requires_grad and torch.is_grad_enabled()
        if spec.output is None or (spec.is_differentiable is None and is_recording):
            return self._calibrate(x, kwargs, is_recording)
        if spec.is_differentiable is False and (x.requires_grad or torch.is_grad_enabled()):
            with torch.no_grad():  # Tensor.numpy() refuses a tensor that requires gradients.
                return self(x.detach(), kwargs, may_overwrite=may_overwrite)
        return self._read_logits(partial(self.run_model, x, kwargs, may_overwrite), x)[0]

    def run_model(self, x: Tensor, kwargs: Kwargs = None, may_overwrite: bool = False) -> Any:
        """The raw output. A model may write to its input, so it gets a copy of `x` unless
        `may_overwrite`. A verdict needs the copy if the model is not stock: its pass may repeat."""
        model = self._differentiable_model if torch.is_grad_enabled() else self.model
        arguments = kwargs.to_dict(x.device) if isinstance(kwargs, ModelKwargs) else kwargs or {}
        needs_copy = not may_overwrite or x.dtype != self.dtype

        def run_pass() -> Any:
            self.session.count_passes(x.shape[0])
            inputs = x.to(self.dtype, copy=True) if needs_copy else x
            run = partial(call_foreign, model, inputs, **arguments)
            return run_detector(run, x, self.output) if self.kind == "detection" else run()

        return run_pass() if self.scope is None else self.scope.run(run_pass, x.shape[0])

    def read_training_output(self, x: Tensor, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The logits and the raw output of a pass outside the scope, in the model's own mode."""
        if self.spec.is_label_only:
            raise ValueError("The model gives labels only, but a training loss requires its logits")
        read = self._read_logits
        if not self.is_plain and torch.compiler.is_compiling():  # A mode needs the real tensors.
            read = torch.compiler.disable(read)
        return read(lambda: self.model(x, **kwargs), x)

    @torch.no_grad()
    def check_labels(self, batches: Iterable[tuple[Tensor, Kwargs]], labels: Tensor) -> bool:
        """Whether most `labels` match the selected item of a tuple output. Raises if they fit only
        another item. `batches` are the inputs of the first samples."""
        assert self.spec.output is not None

        def read_candidates(x: Tensor, kwargs: Kwargs) -> dict[int, Tensor]:
            items = self._transform(self.run_model(x, kwargs), x)
            indices = find_candidates(items, self.kind, len(x))
            return {
                index: outputs.reshape_scores(items[index], self.kind, len(x)) for index in indices
            }

        min_size, max_size = self.inventory.batch_size_limits
        parts = [
            self._run_in_batches(
                read_candidates, x, kwargs, min(max(len(x), min_size, 2), max_size)
            )
            for x, kwargs in batches
        ]
        return check_labels_fit(concatenate(parts), self.spec.output.item_index, labels)

    def _run_as_member(self, x: Tensor, **kwargs: Any) -> Any:
        return self(x, kwargs)

    @staticmethod
    def _run_in_batches(run: Callable[..., Any], x: Tensor, kwargs: Kwargs, size: int) -> Any:
        """Pads the last batch with copies of the last sample."""
        indices = torch.arange(len(x) + -len(x) % size, device=x.device).clamp_max(len(x) - 1)
        parts = [
            run(x[rows], kwargs.select(rows) if isinstance(kwargs, ModelKwargs) else kwargs)
            for rows in indices.split(size)
        ]
        return select_rows(concatenate(parts), slice(len(x)))

    def _transform(self, raw: Any, x: Tensor) -> Any:
        if self.kind == "detection":
            return raw
        output = call_foreign(self.output, raw) if callable(self.output) else raw
        return output if self.kind == "raw" else outputs.convert_arrays(output, x.device)

    def _read_logits(self, run: Callable[[], Any], x: Tensor) -> tuple[Any, Any]:
        """The logits and the raw output of `run`, one pass on `x`."""
        output_format, kind = self.spec.output, self.kind
        assert output_format is not None
        if output_format.activation == "none":
            raw = run()
            return self._read_output(self._transform(raw, x), output_format, x), raw
        with HeadRecorder(output_format.column_count) as recorder:
            raw = run()
            item = outputs.select_item(self._transform(raw, x), kind, output_format.item_index)
        scores = outputs.reshape_scores(item, kind, x.shape[0])
        is_log, is_binary = (
            output_format.activation == "log_probability",
            outputs.is_binary_output(scores, kind),
        )
        logits = recorder.compute_logits(item, scores, is_log, is_binary)
        logits = outputs.expand_single_logit(logits, kind)
        return encode_top_class(logits) if output_format.is_label_only else logits, raw

    def _read_output(self, output: Any, output_format: OutputFormat, x: Tensor) -> Any:
        """The logits of an output that has no activation to undo."""
        if output_format.is_index:
            return encode_indices(output, x, output_format.column_count)
        logits = outputs.read_scores(output, self.kind, output_format.item_index, x.shape[0])
        return encode_top_class(logits) if output_format.is_label_only else logits

    def _calibrate(self, x: Tensor, kwargs: Kwargs, is_recording: bool) -> Any:
        """A pass that also learns how to read the output, and whether it has a gradient."""

        def run_copy(inputs: Tensor) -> Any:
            return self._transform(self.run_model(inputs.detach(), kwargs), x)

        model_input = x.to(self.dtype, copy=True)
        is_differentiable: bool | None = is_recording or None
        entry = model_input.grad_fn
        try:
            output = self._transform(
                self.run_model(model_input, kwargs, self.inventory.is_stock), x
            )
        except RuntimeError as error:
            if not (is_recording and is_gradient_refusal(error)):
                raise
            with torch.no_grad():
                output, is_differentiable = run_copy(x), False
        if self.scope is not None:
            self.scope.check_state()
        output_format = self.spec.output or self._detect_format(output, run_copy, x)
        item_index = output_format.item_index
        if output_format.is_label_only:
            is_differentiable = False
        elif is_differentiable and not self.inventory.is_builtin:  # Those layers never detach.
            is_raw = self.kind in outputs.NESTED_KINDS
            tensors = (
                pytree.tree_leaves(output)
                if is_raw
                else [outputs.select_item(output, self.kind, item_index)]
            )
            is_differentiable = has_gradient(tensors, entry)
        self.spec = replace(self.spec, output=output_format, is_differentiable=is_differentiable)
        if output_format.activation != "none":
            return self(x, kwargs)
        return self._read_output(output, output_format, x)

    def _detect_format(
        self, output: Any, run_copy: Callable[[Tensor], Any], x: Tensor
    ) -> OutputFormat:
        kind, sample_count, item_index, candidates = self.kind, x.shape[0], 0, []
        if kind in (*outputs.NESTED_KINDS, "features"):
            return OutputFormat()
        is_label_only = self.output == "labels"
        if kind == "logits" and is_index_output(output, sample_count, is_label_only):
            column_count = select_column_count(output, sample_count)
            return OutputFormat(column_count=column_count, is_index=True, is_label_only=True)
        if outputs.is_sequence_output(output, kind):
            candidates = find_candidates(output, kind, sample_count)
            item_index = select_item_index(partial(run_copy, x), output, candidates)

        def extract_scores(value: Any) -> Tensor:
            return outputs.reshape_scores(
                outputs.select_item(value, kind, item_index), kind, sample_count
            )

        scores = extract_scores(output)
        output_format = OutputFormat(item_index, len(candidates) > 1, "none", scores.shape[1])
        output_format = output_format._replace(is_label_only=is_label_only)
        is_binary = outputs.is_binary_output(scores, kind)
        if self.output == "probabilities":
            validate_probabilities(scores)
            return output_format._replace(activation="probability")
        is_activation_irrelevant = is_label_only and not is_binary
        if (
            self.output == "logits"
            or is_activation_irrelevant
            or is_evidently_logits(scores, is_binary)
        ):
            return output_format
        activation = detect_activation(scores, is_binary, lambda x: extract_scores(run_copy(x)), x)
        if activation is None and not callable(self.output):
            raise ValueError(
                "The model's output could be a logit or a probability on every input tried: pass "
                'output="probabilities" (threshold 0.5) or output="logits" (threshold 0)'
            )
        return output_format._replace(activation=activation or "none")
