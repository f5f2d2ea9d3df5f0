"""A model's classes: reading their names, and finding one by id, name or index."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from .discovery import normalize_name
from .table import LABEL_HEADINGS, find_column, read_text

_INDEX = r"""["']?(?P<index>\d+)(?:[.,]0+)?(?:[eE]\+00)?["']?"""
INDEXED_LINE_PATTERNS = (
    rf"\{{?{_INDEX}\s*(?:[,;:|\t=]|[.)]\s)\s*(?P<name>.+?)\}}?",
    rf"(?P<name>.+?)\s*[,;:|\t=]\s*{_INDEX}",
)
SPACE_INDEXED_LINE_PATTERN = rf"{_INDEX}\s+(?P<name>.+)"
SYNSET_LINE_PATTERN = r"(n\d{8})[\s,;:]+(.+)"


class ClassOrder(NamedTuple):
    """How the training script that wrote a checkpoint numbered the classes."""

    scheme: Literal["unknown", "lexicographic", "natural", "dataset", "class_map"] = "unknown"
    # Without --num-classes, timm trains only the first logits of the architecture's ImageNet head.
    has_default_head: bool = False


UNKNOWN_ORDER = ClassOrder()


class ClassIndex:
    """`names` may list synonyms, as in "tench, Tinca tinca"; `ids` are such as "n01440764".
    A class with an empty name is known by its index alone."""

    def __init__(self, count: int, names: Sequence[str] = (), ids: Sequence[str] = ()) -> None:
        if names and len(names) != count:
            raise ValueError(
                f"there are {len(names)} class names for the model's {count} classes; "
                "--classes needs one line for each logit"
            )
        self.count = count
        self.has_names = bool(names)
        padded_names = enumerate(names or [""] * count)
        self.names = [name.split(",")[0].strip() or str(index) for index, name in padded_names]
        # In order of precedence: one class's name can be another's synonym.
        spellings_by_tier = [
            [[name] for name in ids],
            [[name] for name in names],
            [name.split(",")[:1] for name in names],
            [name.split(",") for name in names],
        ]
        self._tiers: list[dict[str, set[int]]] = []
        for spellings_by_class in spellings_by_tier:
            self._tiers.append(defaultdict(set))
            for index, spellings in enumerate(spellings_by_class):
                for spelling in filter(None, spellings):
                    self._tiers[-1][_create_key(spelling)].add(index)

    def has_name(self, text: str) -> bool:
        """Whether `text` is a class's name or id, as opposed to its index."""
        return any(_create_key(text) in tier for tier in self._tiers)

    def find_class(self, text: str) -> int | None:
        """Return the class that `text` denotes, if any. Raise ValueError if it is ambiguous."""
        key = _create_key(text)
        matches = [tier[key] for tier in self._tiers if key in tier]
        if matches:
            # "maillot" could also be "maillot, tank suit"; only case tells Cardigan from cardigan.
            indices = sorted(matches[0] | self._tiers[2].get(key, set()))
            exact = [index for index in indices if self.names[index] == text.strip()]
            if len(indices) > 1 and len(exact) != 1:
                raise ValueError(f"{text!r} names the classes {indices}; use the class index")
            return (exact or indices)[0]
        number = parse_integer(text)
        if number and re.fullmatch(r"\d+[.,]000", text.strip()) and 1000 * number <= self.count:
            raise ValueError(f"{text!r} could be {number} or {1000 * number}; write an integer")
        return number if number is not None and 0 <= number < self.count else None

    def resolve_class(self, text: str) -> int:
        """Like `find_class`, but raise ValueError with a remedy if there is no such class."""
        index = self.find_class(text)
        if index is not None:
            return index
        if parse_integer(text) == self.count:
            remedy = "the labels look 1-based, so subtract 1 from each"
        else:
            remedy = f"use an index from 0 to {self.count - 1} or a class name"
            remedy += "" if self.has_names else " with --classes FILE"
        raise ValueError(f"the label {text!r} is not one of the {self.count} classes; {remedy}")


def parse_integer(text: str) -> int | None:
    """Parse an integer, also as a spreadsheet writes it: 305, 305.000000, 305,00 or 3.05E+02."""
    if not re.fullmatch(r"[+-]?\d+([.,]0*|([.,]\d+)?[eE][+-]?\d{1,2})?", text.strip()):
        return None
    value = float(text.replace(",", "."))
    return int(value) if value.is_integer() else None


def read_class_file(
    path: Path, class_count: int, is_upper_bound: bool = False
) -> tuple[list[str], list[str]]:
    """Return the names and the ids. A line may hold an index or a synset id beside the name.

    With `is_upper_bound` the file may list fewer classes, and the rest have empty names.
    An index in such a file is the class's own, since the count cannot show that it is 1-based.
    """
    lines = [line.strip(" \t,;") for line in re.split(r"[\r\n]+", read_text(path))]
    lines = [line for line in lines if line.strip("{}[]").strip()]
    if not lines:
        raise ValueError(f"--classes {path} is empty; list one class name on each line")
    has_heading = find_column(lines[:1], (*LABEL_HEADINGS, "name")) == 0
    if is_upper_bound and 0 < (listed_count := len(lines) - has_heading) < class_count:
        indexed = _parse_sparse_lines(lines[has_heading:])
        indices = list(indexed or range(listed_count))
        if max(indices) >= class_count:
            raise ValueError(
                f"--classes {path} has the index {max(indices)}; the maximum is {class_count - 1}"
            )
        columns = (
            _split_ids(list(indexed.values())) if indexed else read_class_file(path, listed_count)
        )
        listed_names, ids = (_pad_column(indices, each, class_count) for each in columns)
        return listed_names, ids
    header, body = lines[:-class_count], lines[-class_count:]
    names = _parse_indexed_lines(body)
    if names is None or any(_parse_indexed_line(line) for line in header):
        if 2 * sum(bool(re.fullmatch(INDEXED_LINE_PATTERNS[0], x)) for x in lines) > len(lines):
            raise ValueError(
                f"--classes {path} has numbered lines, but not one for each of the model's "
                f"{class_count} classes; number them from 0 to {class_count - 1}"
            )
        names = body if has_heading and len(header) == 1 else lines
    return _split_ids(names)


def _pad_column(indices: list[int], values: list[str], class_count: int) -> list[str]:
    """Return `values` at `indices` and "" elsewhere, or nothing if `values` is empty."""
    listed = dict(zip(indices, values, strict=False))
    return [listed.get(index, "") for index in range(class_count)] if values else []


def _match_names(pattern: str, lines: list[str]) -> dict[int, str]:
    """Return the names by index, of the lines that match `pattern`."""
    matches = filter(None, (re.fullmatch(pattern, line) for line in lines))
    return {int(match["index"]): match["name"] for match in matches}


def _parse_sparse_lines(lines: list[str]) -> dict[int, str]:
    """Return the names by index, if every line has a separator and a distinct index."""
    for pattern in INDEXED_LINE_PATTERNS:
        names = _match_names(pattern, lines)
        if len(names) == len(lines):
            return names
    return {}


def _split_ids(names: list[str]) -> tuple[list[str], list[str]]:
    names = [_unquote(name) for name in names]
    synsets = [match for name in names if (match := re.fullmatch(SYNSET_LINE_PATTERN, name))]
    if len(synsets) == len(names):
        return [_unquote(match[2]) for match in synsets], [match[1] for match in synsets]
    return names, []


def _parse_indexed_line(line: str) -> re.Match[str] | None:
    patterns = (*INDEXED_LINE_PATTERNS, SPACE_INDEXED_LINE_PATTERN)
    return next(filter(None, (re.fullmatch(pattern, line) for pattern in patterns)), None)


def _parse_indexed_lines(lines: list[str]) -> list[str] | None:
    """Return the names in index order, if the lines are numbered consecutively from 0 or 1."""
    for pattern in (*INDEXED_LINE_PATTERNS, SPACE_INDEXED_LINE_PATTERN):
        names = _match_names(pattern, lines)
        # "1 star", "2 stars" are names, not numbered lines.
        for first in (0,) if pattern == SPACE_INDEXED_LINE_PATTERN else (0, 1):
            if sorted(names) == list(range(first, first + len(lines))):
                return [names[index] for index in sorted(names)]
    return None


def _unquote(text: str) -> str:
    match = re.fullmatch(r"""(["'])(.*)\1""", text.strip())
    return (match[2].replace('""', '"') if match else text).strip()


def _create_key(name: str) -> str:
    return " ".join(re.sub(r"_|(?<=\w)-", " ", normalize_name(name)).split())
