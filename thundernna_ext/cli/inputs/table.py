"""Reads a label table as people and spreadsheets save it, one row at a time."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import charset_normalizer

DELIMITERS = ",;\t| "
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
SNIFFED_ROW_COUNT = 1000
# In order of precedence, without case, spaces or punctuation.
FILE_HEADINGS = (
    "file", "filename", "filepath", "path", "imagepath", "image", "imagename", "imageid", "img",
    "name", "id",
)  # fmt: skip
LABEL_HEADINGS = (
    "label", "labels", "truelabel", "labelid", "classid", "classindex", "class", "classname",
    "labelname", "category", "synset", "wnid", "target", "y",
)  # fmt: skip

Row = tuple[int, list[str]]  # line number and cells
Predicate = Callable[[str], bool]


@dataclass(frozen=True)
class Layout:
    file_column: int
    label_column: int
    first_line: int
    header: list[str] | None


def read_text(path: Path) -> str:
    matches = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=1)
    # The library ranks by natural-language statistics, which misjudge file names in valid UTF-8.
    match = next((each for each in matches if each.encoding == "utf_8"), matches.best())
    if match is None or "\0" in str(match):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return str(match)


def read_label_rows(
    path: Path, is_file: Predicate, is_label: Predicate
) -> Iterator[tuple[int, str, str]]:
    """Yield (line number, file, label). The predicates identify columns with unknown headings."""
    data = read_text(path).encode()  # StringIO would hold four bytes for each character
    heads = {delimiter: _read_head(data, delimiter) for delimiter in DELIMITERS}
    layouts = (
        (delimiter, layout)
        for find_layout in (_match_headings, _match_contents)
        for delimiter, rows in heads.items()
        if (layout := find_layout(rows, is_file, is_label))
    )
    for delimiter, layout in islice(layouts, 1):
        try:
            for line, cells in _iterate_rows(data, delimiter):
                if line >= layout.first_line and cells != layout.header:
                    file, label = layout.file_column, layout.label_column
                    yield line, _get_cell(cells, file), _get_cell(cells, label)
        except csv.Error as error:
            raise ValueError(f"{path} is not valid CSV: {error}") from None
        return
    raise ValueError(
        f"cannot identify the columns of {path}; give it the headings 'file' and 'label'"
    )


def _iterate_rows(data: bytes, delimiter: str) -> Iterator[Row]:
    lines = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _read_head(data: bytes, delimiter: str) -> list[Row]:
    try:
        return list(islice(_iterate_rows(data, delimiter), SNIFFED_ROW_COUNT))
    except csv.Error:  # with the wrong delimiter, a quote can stay open past the field size limit
        return []


def _match_headings(rows: list[Row], is_file: Predicate, is_label: Predicate) -> Layout | None:
    for line, cells in rows:
        file, label = find_column(cells, FILE_HEADINGS), find_column(cells, LABEL_HEADINGS)
        if file is not None and label is not None:
            return Layout(file, label, line + 1, cells)
    return None


def _match_contents(rows: list[Row], is_file: Predicate, is_label: Predicate) -> Layout | None:
    """The file column names the most images; the label column is headed so, or alone fits."""
    rows = [row for row in rows if len(row[1]) > 1]
    columns = range(max((len(cells) for _, cells in rows), default=0))
    files = [set(filter(is_file, {_get_cell(cells, c) for _, cells in rows})) for c in columns]
    if not any(files):
        return None
    file = max(columns, key=lambda column: len(files[column]))
    start = next(i for i, (_, cells) in enumerate(rows) if _get_cell(cells, file) in files[file])
    body = rows[start:]
    others = [c for c in columns if c != file and any(_get_cell(cells, c) for _, cells in body)]
    # Earlier rows that hold a label are data whose image is missing.
    while start and any(is_label(_get_cell(rows[start - 1][1], column)) for column in others):
        start -= 1
    header = rows[start - 1][1] if start else None
    label = find_column(header or [], LABEL_HEADINGS)
    if header and len(others) > 1 and not header[0]:  # pandas writes its index with no heading
        others = [column for column in others if column]
    if label not in others:
        if len(others) > 1:
            others = [c for c in others if all(is_label(_get_cell(row, c)) for _, row in body)]
        label = others[0] if len(others) == 1 else None
    return None if label is None else Layout(file, label, rows[start][0], header)


def find_column(cells: list[str], known_headings: tuple[str, ...]) -> int | None:
    headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    return next((headings.index(each) for each in known_headings if each in headings), None)


def _get_cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""
