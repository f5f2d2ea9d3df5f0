"""Evaluates the traced head of a model, after its last affine layer, in interval arithmetic."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import intervals
from .intervals import BoundedValue
from .tracing import AFFINE_LAYERS, CLAMPS, COPIES, RESHAPES, SELECTIONS, Node

_MAX_DEPTH = 200


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def get_wide_input(node: Node) -> Tensor | None:
    source = node.get_input()
    return source.float() if source is not None and source.itemsize < 4 else source


def skip_copies(node: Node) -> Node:
    """The node whose elements `node` holds in the same order."""
    while (node.name in COPIES or node.name in RESHAPES) and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def _is_same_expression(first: Any, second: Any, depth: int = 4) -> bool:
    if not (isinstance(first, Node) and isinstance(second, Node)):
        return _is_number(first) and _is_number(second) and first == second
    return first is second or (
        depth > 0
        and first.name == second.name
        and len(first.args) == len(second.args) > 0
        and not (first.kwargs or second.kwargs)
        and all(
            _is_same_expression(a, b, depth - 1)
            for a, b in zip(first.args, second.args, strict=True)
        )
    )


def _get_constant(node: Any) -> Tensor | None:
    """The value of `node`, if it is computed from parameters, buffers and literals alone."""
    if not isinstance(node, Node) or node.constant is None:
        return None
    ancestors = node.iterate_ancestors(lambda item: item.name.startswith("new_"))
    is_variable = any(item.name in AFFINE_LAYERS or item.name == "input" for item in ancestors)
    return None if is_variable else node.constant


def _get_reduced_dims(node: Node) -> list[int]:
    rank = len(node.args[0].shape)
    dims = node.get_argument(1, "dim", node.kwargs.get("axis"))
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))]


def _get_clamp_bounds(node: Node) -> tuple[Any, Any]:
    match node.name:
        case "relu":
            return 0, math.inf
        case "relu6":
            return 0, 6
        case "hardsigmoid":
            return -3, 3
        case "hardtanh":
            return node.get_argument(1, "min_val", -1), node.get_argument(2, "max_val", 1)
        case "clamp_max":
            return -math.inf, node.get_argument(1, "max")
    low, high = node.get_argument(1, "min"), node.get_argument(2, "max")
    return -math.inf if low is None else low, math.inf if high is None else high


class HeadEvaluator:
    """Each method returns None where it cannot bound the value. No tensor value is read."""

    def __init__(self) -> None:
        self._values: dict[Node, BoundedValue | None] = {}
        self._depth = 0

    def evaluate(self, node: Any) -> BoundedValue | None:
        if not isinstance(node, Node) or not node.args or self._depth > _MAX_DEPTH:
            return None
        if node not in self._values:
            self._depth += 1
            self._values[node] = self._evaluate_operation(node)
            self._depth -= 1
        return self._values[node]

    def evaluate_exponential(self, node: Any) -> BoundedValue | None:
        """exp(node), where `node` is the logarithm of a bounded value."""
        if not isinstance(node, Node) or not node.args:
            return None
        if node.name == "log":
            return self.evaluate(node.args[0])
        if node.name in ("log_softmax", "log_sigmoid"):
            return self._evaluate_activation(node, node.name.removeprefix("log_"))
        return self._evaluate_selection(node, self.evaluate_exponential)

    def _evaluate_operation(self, node: Node) -> BoundedValue | None:
        match node.name:
            case "exp" if value := self.evaluate_exponential(node.args[0]):
                return value
            case "exp" | "sigmoid" | "softmax" | "tanh" | "erf" | "ndtr":
                return self._evaluate_activation(node, node.name)
            case name if name in CLAMPS:
                return self._evaluate_clamp(node)
            case "add" | "sub" | "rsub":
                return self._evaluate_sum(node)
            case "mul" | "div" | "rdiv" if not node.kwargs.get("rounding_mode"):
                return self._evaluate_product(node)
            case "cat" | "stack" | "hstack" | "column_stack":
                return self._evaluate_concatenation(node)
            case "neg" | "reciprocal" | "sqrt" | "square" | "pow" | "sum" | "mean":
                value = self.evaluate(node.args[0])
                return value and _apply_unary_operation(node, value)
        return self._evaluate_selection(node, self.evaluate)

    def _evaluate_activation(self, node: Node, name: str) -> BoundedValue | None:
        z = get_wide_input(node)
        if z is None:
            return None
        if name == "exp":
            return BoundedValue(0.0, math.inf, z, None)
        if name == "softmax":
            dim = node.get_argument(1, "dim", node.kwargs.get("axis"))
            implicit_dim = 0 if z.dim() in (0, 1, 3) else 1
            return intervals.create_softmax(z, implicit_dim if dim is None else dim)
        if name in ("sigmoid", "ndtr"):
            return (intervals.create_sigmoid if name == "sigmoid" else intervals.create_normal_cdf)(
                z
            )
        is_tanh = name == "tanh"
        unit = (
            intervals.create_sigmoid(2 * z) if is_tanh else intervals.create_normal_cdf(2**0.5 * z)
        )
        doubled = unit.scale(2)
        return doubled and doubled.shift(-1)

    def _evaluate_selection(
        self, node: Node, evaluate: Callable[[Any], BoundedValue | None]
    ) -> BoundedValue | None:
        is_reshape = node.name in COPIES or node.name in RESHAPES
        has_operands = any(isinstance(arg, Node) for arg in (*node.args[1:], *node.kwargs.values()))
        if not is_reshape and (node.name not in SELECTIONS or has_operands):
            return None

        def select(tensor: Tensor) -> Tensor:
            if is_reshape:
                return tensor.reshape(node.shape)
            result = node.function(tensor, *node.args[1:], **node.kwargs)
            return result if node.output_index is None else result[node.output_index]

        value = evaluate(node.args[0])
        return value and value.select(select)

    def _evaluate_clamp(self, node: Node) -> BoundedValue | None:
        low, high = _get_clamp_bounds(node)
        if not (_is_number(low) and _is_number(high)):
            return None
        is_hardsigmoid = node.name == "hardsigmoid"
        while not is_hardsigmoid and getattr(node.args[0], "name", "") in CLAMPS - {"hardsigmoid"}:
            inner_low, inner_high = _get_clamp_bounds(node.args[0])
            if not (_is_number(inner_low) and _is_number(inner_high)):
                break
            node, low, high = node.args[0], max(low, inner_low), min(high, inner_high)
        inner = self.evaluate(node.args[0])
        if not is_hardsigmoid and inner and 0 <= inner.low < inner.high <= 1 and low < 0.5 < high:
            return inner  # The clamp only keeps a probability away from 0 and 1.
        z = get_wide_input(node)
        if z is None or not -math.inf < low < high:
            return None
        if is_hardsigmoid:
            return intervals.create_clamp(z / 6 + 0.5, 0.0, 1.0)
        return intervals.create_clamp(z, low, high)

    def _evaluate_sum(self, node: Node) -> BoundedValue | None:
        operands = [node.args[0], node.get_argument(1, "other")]
        if node.name == "rsub":
            operands.reverse()
        alpha = node.get_argument(2, "alpha", 1)
        offset, terms = 0.0, []
        for operand, factor in zip(
            operands, (1, alpha if node.name == "add" else -alpha), strict=True
        ):
            if _is_number(operand):
                offset += factor * operand
                continue
            value = self.evaluate(operand)
            value = value and value.scale(factor)
            if value is None:
                return None
            terms.append(value)
        return (
            (terms[0].add(terms[1]) if len(terms) == 2 else terms[0]).shift(offset)
            if terms
            else None
        )

    def _evaluate_product(self, node: Node) -> BoundedValue | None:
        left, right = node.args[0], node.get_argument(1, "other")
        if node.name == "rdiv":
            left, right = right, left
        is_division = node.name != "mul"
        if _is_number(right):
            value = self.evaluate(left)
            return value.scale(1 / right if is_division else right) if value and right else None
        for operand, other in ((left, right),) if is_division else ((left, right), (right, left)):
            weights = _get_constant(other)
            if weights is not None and (value := self.evaluate(operand)):
                return value.weight(1 / weights if is_division else weights)
        if is_division and (ratio := self._evaluate_normalization(left, right)):
            return ratio
        factor = self.evaluate(right)
        factor = factor and (factor.invert() if is_division else factor)
        if factor is None or _is_number(left):
            return factor and factor.scale(left)
        value = self.evaluate(left)
        return value and value.multiply(factor)

    def _evaluate_normalization(self, numerator: Any, denominator: Any) -> BoundedValue | None:
        """a / a.sum(dim) and a / (a + b), whose bound of 1 plain interval arithmetic loses."""
        value = self.evaluate(numerator)
        if value is None or value.low < 0 or not isinstance(denominator, Node):
            return None
        total = skip_copies(denominator)
        while total.name == "getitem" and total.shape.numel() == total.parents[0].shape.numel():
            total = total.parents[0]
        if total.name == "sum" and _is_same_expression(total.args[0], numerator):
            dims, shape = _get_reduced_dims(total), list(numerator.shape)
            shape[dims[0]] = 1
            if len(dims) == 1 and list(denominator.shape) == shape:
                return intervals.create_softmax(value.compute_log(), dims[0])
        if denominator.name == "add" and len(denominator.args) == 2 and not denominator.kwargs:
            for term, rest in (denominator.args, denominator.args[::-1]):
                if _is_same_expression(term, numerator):
                    if _is_number(rest) and rest > 0:
                        return intervals.create_sigmoid(value.compute_log() - math.log(rest))
                    if (other := self.evaluate(rest)) and other.low >= 0:
                        return intervals.create_sigmoid(value.compute_log() - other.compute_log())
        return None

    def _evaluate_concatenation(self, node: Node) -> BoundedValue | None:
        values = [value for value in map(self.evaluate, node.args[0]) if value]
        if len(values) != len(node.args[0]) or "out" in node.kwargs:
            return None
        return intervals.concatenate_values(
            values, lambda tensors: node.function(tensors, *node.args[1:], **node.kwargs)
        )


def _apply_unary_operation(node: Node, value: BoundedValue) -> BoundedValue | None:
    if node.name == "neg":
        return value.scale(-1)
    if node.name in ("sum", "mean"):
        if not node.args[0].shape:
            return value
        total = value.sum(_get_reduced_dims(node), node.shape)
        share = node.shape.numel() / max(node.args[0].shape.numel(), 1)
        return total.scale(share) if node.name == "mean" else total
    exponents = {"reciprocal": -1, "sqrt": 0.5, "square": 2}
    exponent = exponents.get(node.name, node.get_argument(1, "exponent"))
    return value.raise_to(exponent) if _is_number(exponent) else None
