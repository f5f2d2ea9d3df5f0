"""Parsing and formatting of perturbation budgets."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any


def parse_budgets(budgets: Any, name: str = "budgets") -> tuple[float, ...]:
    """Return the distinct budgets in ascending order."""
    values = budgets.tolist() if hasattr(budgets, "tolist") else budgets
    values = [values] if isinstance(values, Real) else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be numbers, such as [1 / 255, 4 / 255], got {budgets!r}")
    ordered = tuple(sorted({float(eps) for eps in values}))
    if not ordered or not all(0 <= eps < math.inf for eps in ordered):
        raise ValueError(f"{name} must be one or more finite numbers >= 0, got {list(ordered)}")
    return ordered


def format_budget(eps: float) -> str:
    """Format a budget in its conventional notation: 0.3, or 4/255."""
    if eps == round(eps, 4) or abs(eps * 255 - round(eps * 255, 3)) > 1e-6:
        return f"{eps:g}"
    return f"{eps * 255:g}/255"


def format_threat(norm: str, eps: float) -> str:
    """Format a norm and its budget as `--threat` takes them: linf:8/255."""
    return f"{norm}:{format_budget(eps)}"
