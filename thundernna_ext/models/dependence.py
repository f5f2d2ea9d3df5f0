"""Tracks which tensors of a forward pass depend on the input, and where the gradient is lost."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._native import private_api
from .inventory import ModelInventory
from .operations import TensorTable, get_operation_name, iterate_tensors
from .spec import Obstacle

COMPARISONS = frozenset(
    {"eq", "ne", "ge", "gt", "le", "lt", "greater", "greater_equal", "less", "less_equal"}
)
ROUNDINGS = frozenset(
    {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside", "bernoulli"}
)
REMAINDERS = frozenset({"remainder", "mod", "fmod", "frac"})  # x - x % step is flat.
_HOST_TRANSFERS = frozenset({"numpy", "array", "tolist", "dlpack"})
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})
_METADATA_ONLY = frozenset({"type_as", "to", "view_as", "expand_as", "reshape_as"})
_AUTOGRAD_FUNCTIONS = torch.autograd.grad, torch.autograd.backward, Tensor.backward


class Dependence(NamedTuple):
    """How one tensor depends on the input."""

    obstacles: frozenset[Obstacle] = frozenset()  # Those upstream.
    disconnected_by: Obstacle | None = None  # None while autograd connects it to the input.
    source: Tensor | None = None  # The last connected tensor that it was computed from.
    requires_grad: bool = True


def is_flat_operation(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a call is piecewise constant although its result can be floating-point."""
    is_integer_division = name == "floor_divide" or bool(kwargs.get("rounding_mode"))
    return is_integer_division or name in ROUNDINGS or name in REMAINDERS or name in COMPARISONS


class DependenceTracker(TorchFunctionMode):
    """For one pass on `x`, which requires gradients. It changes no value and no gradient."""

    def __init__(self, inventory: ModelInventory, x: Tensor) -> None:
        super().__init__()
        self.x, self.calls_autograd = x, False
        self._inventory = inventory
        self._table: TensorTable[Dependence | bool] = TensorTable()  # False: a constant.
        self._host_dependence: Dependence | None = None
        self._constant_ids: set[int] = set()

    def run[T](self, function: Callable[[Tensor], Any], finish: Callable[[Any], T]) -> T:
        """`finish(function(x))`. Only `finish` can still call `get_dependence` on the output."""
        x = self.x.clone()
        self._table.set(x, Dependence())
        try:
            with self:
                output = function(x)
            return finish(output)
        finally:
            self._table.clear()

    def get_dependence(self, tensor: Tensor) -> Dependence | None:
        entry = self._table.get(tensor)
        if entry is None:
            if tensor.grad_fn is not None:  # From compiled code or a custom autograd function.
                return Dependence()
            # torch.from_numpy is not intercepted, so any new tensor may come from the host.
            return None if id(tensor) in self._constant_ids else self._host_dependence
        if not isinstance(entry, Dependence):
            return None
        if entry.disconnected_by and not entry.requires_grad and tensor.grad_fn is not None:
            return Dependence(entry.obstacles)  # A custom autograd function returned it.
        return entry

    def get_obstacles(self, tensor: Tensor) -> frozenset[Obstacle]:
        """What lies between the input and a consumer of `tensor`."""
        dependence = self.get_dependence(tensor)
        if dependence is None:
            return frozenset()
        cause = dependence.disconnected_by
        return dependence.obstacles | {cause} if cause else dependence.obstacles

    def is_connected(self, tensor: Tensor) -> bool:
        dependence = self.get_dependence(tensor)
        return dependence is not None and dependence.disconnected_by is None

    def set_dependence(self, tensor: Tensor, dependence: Dependence | None) -> None:
        self._table.set(tensor, dependence or False)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.calls_autograd |= func in _AUTOGRAD_FUNCTIONS
        name, is_in_place = get_operation_name(func, kwargs)
        if name in _HOST_TRANSFERS:
            self._record_host_transfer(name, args[0])
            return func(args[0].detach(), *args[1:], **kwargs)
        return self.call_operation(func, name, is_in_place, args, kwargs)

    def call_operation(
        self, func: Any, name: str, is_in_place: bool, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        operands = list(iterate_tensors((*args, *kwargs.values())))
        if name.endswith("_like") or name.startswith("new_"):
            operands = operands[1:]
        elif name in _METADATA_ONLY:
            operands = operands[:1]
        inputs = [(t, d) for t in operands if (d := self.get_dependence(t)) is not None]
        is_recording = torch.is_grad_enabled()
        obstacles = frozenset[Obstacle]().union(*(d.obstacles for _, d in inputs))
        for tensor, dependence in inputs if is_recording else ():
            cause = dependence.disconnected_by
            # One detached number is a stabilizer, such as the maximum in a softmax.
            if cause and (cause.is_flat or tensor.numel() > len(self.x)):
                obstacles |= {cause}
        if inputs and is_recording and is_flat_operation(name, kwargs):
            obstacles |= {Obstacle(name, True)}
        result = func(*args, **kwargs)
        outputs = list(iterate_tensors([args[0] if is_in_place and args else result]))
        if is_in_place and inputs and (base := private_api.get_view_base(outputs[0])) is not None:
            outputs.append(base)
        for output in outputs:
            if not inputs:
                if self._table.get(output) is None:
                    is_from_host = name in _CONSTRUCTORS and self._may_be_host_data(args)
                    self.set_dependence(output, self._host_dependence if is_from_host else None)
            elif is_in_place or not any(output is tensor for tensor, _ in inputs):
                self.set_dependence(output, _derive_dependence(name, output, inputs, obstacles))
        return result

    def _may_be_host_data(self, args: Any) -> bool:
        """A list of numbers is a constant, unless the input has been converted to one."""
        cause = self._host_dependence and self._host_dependence.disconnected_by
        is_literal = bool(args) and isinstance(args[0], list | tuple | int | float)
        return bool(cause and (cause.name == "tolist" or not is_literal))

    def _record_host_transfer(self, name: str, tensor: Tensor) -> None:
        dependence = self.get_dependence(tensor)
        if dependence is None:
            return
        source = dependence.source if dependence.disconnected_by else tensor
        if self._host_dependence is None:
            self._constant_ids = set(map(id, self._inventory.attribute_values))
            self._constant_ids.update(map(id, self._inventory.tensors))
        else:  # With several transfers, it is unknown which one a new tensor comes from.
            source = None
        cause = Obstacle("numpy" if name == "array" else name, False)
        self._host_dependence = Dependence(frozenset(), cause, source, False)


def _derive_dependence(
    name: str,
    output: Tensor,
    inputs: list[tuple[Tensor, Dependence]],
    obstacles: frozenset[Obstacle],
) -> Dependence:
    connected = [tensor for tensor, dependence in inputs if dependence.disconnected_by is None]
    if connected and output.grad_fn is not None:
        return Dependence(obstacles)
    if not connected:
        return inputs[0][1]._replace(obstacles=obstacles, requires_grad=output.requires_grad)
    if not torch.is_grad_enabled():
        cause = Obstacle("no_grad", False)
    else:
        cause = Obstacle(name, not (output.is_floating_point() or output.is_complex()))
    return Dependence(obstacles, cause, connected[0], output.requires_grad)
