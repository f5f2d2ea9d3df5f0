"""Names of torch calls, for the modes that observe a forward pass."""

import weakref
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor

AFFINE_LAYERS = {"linear", "bilinear", "addmm", "conv1d", "conv2d", "conv3d", "convolution"}
AFFINE_LAYERS |= {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
PRODUCTS = {"matmul", "rmatmul", "mm", "bmm", "mv", "einsum", "tensordot", "cdist"}
COPIES = {"alias", "clone", "contiguous", "cpu", "cuda", "data", "detach", "to", "to_copy", "type"}
COPIES |= {"double", "float", "half", "bfloat16", "type_as"}
_SYNONYMS = {
    "divide": "div",
    "expit": "sigmoid",
    "floordiv": "floor_divide",
    "multiply": "mul",
    "rmul": "mul",
}
_IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"}
_IN_PLACE_OPERATORS |= {"iand", "ior", "ixor"}


def get_operation_name(function: Any, kwargs: dict[str, Any]) -> tuple[str, bool]:
    """One name for an operation's function, method, operator, in-place and ATen forms, and whether
    this call writes to its first argument."""
    full_name = getattr(function, "__name__", "").partition(".")[0]
    if full_name == "__get__":  # A property, such as Tensor.T.
        full_name = getattr(function.__self__, "__name__", "")
    name, is_in_place = _parse_operation_name(full_name)
    return name, is_in_place or kwargs.get("inplace") is True


@cache
def _parse_operation_name(full_name: str) -> tuple[str, bool]:
    name = full_name.strip("_").removeprefix("special_")
    is_in_place = full_name[-1:] == "_" and full_name[-2:] != "__"
    if name in _IN_PLACE_OPERATORS:
        name, is_in_place = name[1:], True
    return _SYNONYMS.get(name, name), is_in_place or name == "setitem"


def iterate_tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from iterate_tensors(value)


class TensorTable[T]:
    """Maps tensors to values by identity, without keeping the tensors alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def get(self, tensor: Tensor) -> T | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def set(self, tensor: Tensor, value: T) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), value

    def clear(self) -> None:
        self._entries.clear()
