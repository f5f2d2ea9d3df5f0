"""An evaluation's table in LaTeX."""

import math
import re
from collections.abc import Sequence

from ..core.threat_models import THREAT_MODELS
from .budgets import format_budget


def format_latex_budget(norm: str | None, eps: float) -> str:
    """Name a row by its norm, if that is known, and its budget."""
    budget = rf"$\varepsilon = {format_budget(eps) if eps < math.inf else r'\infty'}$"
    if norm is None:
        return budget
    title = re.sub(r"\bL(∞|\d+)", r"$\\ell_{\1}$", THREAT_MODELS[norm].title)
    return f"{title.replace('∞', r'\infty')}, {budget}"


def format_latex_table(rows: Sequence[Sequence[str]], names: Sequence[str]) -> str:
    """`rows` are those of `Evaluation.format_rows`, and `names` replace their budgets. A row beyond
    `names` follows a rule. The last column, which counts masked samples, needs one of them."""
    has_masked = any(row[-1] not in ("", "0") for row in rows[1:])
    headings, clean, *attacked = (
        [_format_cell(cell) for cell in (row if has_masked else row[:-1])] for row in rows
    )
    named = [[name, *row[1:]] for name, row in zip(names, attacked, strict=False)]
    sections = [["Threat", *headings[1:]]], [clean, *named], attacked[len(names) :]
    body = "\\midrule\n".join(
        "".join(f"{' & '.join(row)} \\\\\n" for row in section) for section in sections if section
    )
    return (
        f"\\begin{{tabular}}{{l{'r' * (len(headings) - 1)}}}\n"
        f"\\toprule\n{body}\\bottomrule\n\\end{{tabular}}"
    )


def _format_cell(text: str) -> str:
    text = text.capitalize() if text.islower() else text
    return text.replace("% - ", "--").replace("%", r"\%")
